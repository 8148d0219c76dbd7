"""Turns a body into prompts and `SamplingParams`, within the server's limits."""

import inspect
import json
import re
from typing import Any

from autodeploy.core.errors import PromptTooLongError
from autodeploy.core.prompts import Encoded, PromptEncoder, split_prompts
from autodeploy.core.sampling import MAX_PREDICTION_LENGTH, SamplingParams
from autodeploy.core.serving import ServerConfig
from autodeploy.serve.errors import ApiError
from autodeploy.serve.protocol import Body, ChatBody, CompletionBody, Sampling

_ROLES = "system", "developer", "user", "assistant", "tool"
_MESSAGE_FIELDS = "role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content"
_MAX_LISTED_IDS = 1024
_MAX_LOGPROBS = 2**19


def refusal(error: ValueError, body: Body) -> ApiError:
    """Turns an engine error into a 400. Most such errors start with their argument's name, which gives `param`."""
    prompt = "messages" if isinstance(body, ChatBody) else "prompt"
    first_word = re.split(r"\W", str(error))[0]
    if isinstance(error, PromptTooLongError):
        return ApiError(400, str(error), param=prompt, code="context_length_exceeded")
    if first_word == "json_schema" and body.response_format:
        first_word = "response_format"
    return ApiError(400, str(error), param=first_word if first_word in type(body).model_fields else None)


def _limit(name: str, size: int | None, limit: int, unit: str = "") -> None:
    if size is not None and size > limit:
        raise ApiError(400, f"{name} is over this server's limit of {limit:,}{unit}", param=name)


def sample_count(body: Body, config: ServerConfig) -> int:
    _limit("n", body.n, config.max_n)
    prompts = len(split_prompts(body.prompt)) if isinstance(body, CompletionBody) else 1
    if not prompts:
        raise ApiError(400, "prompt is an empty list", param="prompt")
    return prompts * body.n


def _schema(body: Body, config: ServerConfig) -> Any:
    name = "json_schema"
    schema = body.json_schema
    if (wanted := body.response_format) and (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise ApiError(400, "response_format has a json_schema exactly when that is its type", param="response_format")
    if wanted and wanted.type != "text":
        if schema is not None or body.regex is not None:
            raise ApiError(400, "response_format excludes json_schema and regex", param="response_format")
        name = "response_format"
        schema = wanted.json_schema.definition if wanted.json_schema else {"type": "object"}
    text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
    _limit(name, None if schema is None else len(text.encode()), config.max_schema_bytes, " bytes")
    _limit("regex", len((body.regex or "").encode()), config.max_schema_bytes, " bytes")
    return schema


def _logprobs(body: Body, config: ServerConfig) -> int | None:
    _limit("prompt_logprobs", body.prompt_logprobs, config.max_logprobs)
    if isinstance(body, CompletionBody):
        _limit("logprobs", body.logprobs, config.max_logprobs)
        return body.logprobs
    assert isinstance(body, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
    _limit("top_logprobs", body.top_logprobs, config.max_logprobs)
    return body.top_logprobs or 0 if body.logprobs else None


def wanted_tokens(body: Body) -> int | None:
    lengths = {body.max_tokens, getattr(body, "max_completion_tokens", None)} - {None}
    if len(lengths) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens disagree: give only one", param="max_tokens")
    return next(iter(lengths), None)


def sampling_params(body: Body, config: ServerConfig) -> SamplingParams:
    if body.stream_options and not body.stream:
        raise ApiError(400, "stream_options needs stream to be true", param="stream_options")
    for name in ("logit_bias", "stop_token_ids"):
        _limit(name, len(getattr(body, name) or ()), _MAX_LISTED_IDS, " tokens")
    fields = {name: getattr(body, name) for name in Sampling.model_fields}
    wanted = wanted_tokens(body)
    fields |= {"json_schema": _schema(body, config), "logprobs": _logprobs(body, config)}
    fields["prediction"] = body.prediction.text if body.prediction else None
    if getattr(body, "echo", False) and fields["logprobs"] is not None:
        fields["prompt_logprobs"] = max(fields["logprobs"], body.prompt_logprobs or 0)
    if wanted == 0 and getattr(body, "echo", False):  # The prompt is only to be scored, so its one token is left out.
        wanted = 1
    return SamplingParams(max_tokens=body.DEFAULT_MAX_TOKENS if wanted is None else wanted, **fields)


def check_sizes(body: Body, params: SamplingParams, lengths: list[int], max_seq_len: int) -> None:
    """Checks the context length, and the sizes that grow with the number of prompts. `lengths` are the prompts'."""
    _limit(
        "prediction", len(params.prediction or "") * len(lengths), MAX_PREDICTION_LENGTH, " characters in all prompts"
    )
    if (wanted := wanted_tokens(body)) and max(lengths) + wanted > max_seq_len:
        message = f"The prompt has {max(lengths)} tokens and max_tokens is {wanted}, but the context holds only "
        raise ApiError(400, message + str(max_seq_len), param="max_tokens", code="context_length_exceeded")
    answer, prompt = (0 if count is None else count + 1 for count in (params.logprobs, params.prompt_logprobs))
    entries = params.n * sum(
        length * prompt + (params.max_tokens or max_seq_len - length) * answer for length in lengths
    )
    if entries > _MAX_LOGPROBS:
        message = f"The request could return {entries:,} logprobs, and the limit is {_MAX_LOGPROBS:,}: "
        raise ApiError(400, message + "ask for fewer, or lower n or max_tokens", param="logprobs")


def _checked_message(message: dict[str, Any]) -> dict[str, Any]:
    if message.get("role") not in _ROLES:
        raise ApiError(400, f"A message's role must be one of {', '.join(_ROLES)}", param="messages")
    for name in (name for name, value in message.items() if name not in _MESSAGE_FIELDS and value not in (None, [])):
        raise ApiError(400, f"A message's field {name!r:.80} is not supported", param="messages")
    return {name: value for name, value in message.items() if value not in (None, [])}


def encode(body: Body, encoder: PromptEncoder, tokenizer: Any, config: ServerConfig) -> list[Encoded]:
    if isinstance(body, CompletionBody):
        return [encoder.encode(prompt) for prompt in split_prompts(body.prompt)]
    assert isinstance(body, ChatBody)
    # Only the template's own variables: an argument of transformers could name a template, which is a program.
    reserved = {"self", "messages", *(inspect.signature(tokenizer.apply_chat_template).parameters if tokenizer else ())}
    for name in reserved & body.chat_template_kwargs.keys():
        raise ApiError(400, f"chat_template_kwargs may not set {name!r}", param="chat_template_kwargs")
    template = str(config.chat_template or encoder.chat_templates())
    for name in (name for name in body.chat_template_kwargs if not name or name not in template):
        raise ApiError(400, f"The chat template has no variable {name!r:.80}", param="chat_template_kwargs")
    is_opened = not body.continue_final_message if body.add_generation_prompt is None else body.add_generation_prompt
    options = {"add_generation_prompt": is_opened, "continue_final_message": body.continue_final_message}
    messages = list(map(_checked_message, body.messages))
    return [encoder.encode_chat(messages, chat_template=config.chat_template, **options, **body.chat_template_kwargs)]
