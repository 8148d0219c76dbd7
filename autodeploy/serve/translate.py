"""Turns a body into prompts and `SamplingParams`, within the server's limits."""

import dataclasses
import json
import re
from typing import Any

from autodeploy.base.allowance import until_revoked
from autodeploy.base.errors import PromptTooLongError
from autodeploy.core.generation_config import GenerationConfig
from autodeploy.core.sampling import MAX_PREDICTION_LENGTH, SamplingParams
from autodeploy.serve.config import ServerConfig
from autodeploy.serve.conversation import encode_conversation
from autodeploy.serve.errors import ApiError, ContextOverflowError, check_limit
from autodeploy.serve.protocol import Body, ChatBody, CompletionBody, Sampling
from autodeploy.text.prompts import Encoded, PromptEncoder, split_prompts

_MAX_LISTED_IDS = 1024
_MAX_LOGPROBS = 2**19


def refusal(error: ValueError, body: Body, max_seq_len: int) -> ApiError:
    """Turns an engine error into a 400. Most such errors start with their argument's name, which gives `param`."""
    if isinstance(error, PromptTooLongError):
        prompt = "messages" if isinstance(body, ChatBody) else "prompt"
        return ContextOverflowError(str(error), prompt, error.num_tokens, max_seq_len - 1)
    first_word = re.split(r"\W", str(error))[0]
    if first_word == "json_schema" and body.response_format:
        first_word = "response_format"
    return ApiError(400, str(error), param=first_word if first_word in type(body).model_fields else None)


def _json_bytes(value: Any) -> int:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return 0 if value is None else len(text.encode())


def sample_count(body: Body, config: ServerConfig) -> int:
    check_limit("n", body.n, config.max_n)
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
        if any(form is not None for form in (schema, body.regex, body.structured_outputs)):
            raise ApiError(
                400, "response_format excludes json_schema, regex and structured_outputs", param="response_format"
            )
        name = "response_format"
        schema = wanted.json_schema.definition if wanted.json_schema else {"type": "object"}
    for field, form in {name: schema, "regex": body.regex, "structured_outputs": body.structured_outputs}.items():
        check_limit(field, _json_bytes(form), config.max_schema_bytes, " bytes")
    return schema


def _logprobs(body: Body, config: ServerConfig) -> int | None:
    check_limit("prompt_logprobs", body.prompt_logprobs, config.max_logprobs)
    if isinstance(body, CompletionBody):
        check_limit("logprobs", body.logprobs, config.max_logprobs)
        return body.logprobs
    assert isinstance(body, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
    check_limit("top_logprobs", body.top_logprobs, config.max_logprobs)
    return body.top_logprobs or 0 if body.logprobs else None


def wanted_tokens(body: Body) -> int | None:
    lengths = {body.max_tokens, getattr(body, "max_completion_tokens", None)} - {None}
    if len(lengths) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens disagree: give only one", param="max_tokens")
    return next(iter(lengths), None)


def with_defaults(body: Body, generation: GenerationConfig) -> Body:
    """With the sampling fields that it leaves out, and with no more tokens than the server's limit."""
    changes = {"temperature": 1.0} if body.temperature is None else {}
    changes |= generation.defaults(vars(body))
    if (limit := generation.token_limit) and (wanted := wanted_tokens(body)) and wanted > limit:
        changes |= {name: limit for name in ("max_tokens", "max_completion_tokens") if getattr(body, name, None)}
    return body.model_copy(update=changes)


def _default_max_tokens(body: Body, generation: GenerationConfig) -> int | None:
    """As in vLLM, a completion's own default comes before the checkpoint's."""
    length = body.DEFAULT_MAX_TOKENS or (generation.max_tokens and max(generation.max_tokens, body.min_tokens or 0))
    return min(filter(None, (length, generation.token_limit)), default=None)


def sampling_params(body: Body, config: ServerConfig, generation: GenerationConfig) -> SamplingParams:
    for name in ("logit_bias", "stop_token_ids"):
        check_limit(name, len(getattr(body, name) or ()), _MAX_LISTED_IDS, " tokens")
    fields = {name: getattr(body, name) for name in Sampling.model_fields}
    wanted = wanted_tokens(body)
    fields |= {"json_schema": _schema(body, config), "logprobs": _logprobs(body, config)}
    fields["prediction"] = body.prediction.text if body.prediction else None
    if getattr(body, "echo", False) and fields["logprobs"] is not None:
        fields["prompt_logprobs"] = max(fields["logprobs"], body.prompt_logprobs or 0)
    if isinstance(body, ChatBody) and body.thinking_token_budget is None:
        fields["thinking_token_budget"] = config.default_thinking_token_budget
    if body.only_reads_prompt:
        wanted = 1
    return SamplingParams(max_tokens=_default_max_tokens(body, generation) if wanted is None else wanted, **fields)


def fitted(body: Body, params: SamplingParams, lengths: list[int], max_seq_len: int) -> SamplingParams:
    """Checks the context length, and the sizes that grow with the number of prompts. `lengths` are the prompts'.

    An answer with logprobs and no `max_tokens` may go on until it has the most logprobs that a request can have.
    """
    check_limit(
        "prediction", len(params.prediction or "") * len(lengths), MAX_PREDICTION_LENGTH, " characters in all prompts"
    )
    wanted = wanted_tokens(body)
    if wanted and max(lengths) + wanted > max_seq_len:
        if not body.CLAMPS_MAX_TOKENS:
            message = f"The prompt has {max(lengths)} tokens and max_tokens is {wanted}, but the context holds only "
            raise ApiError(400, message + str(max_seq_len), param="max_tokens", code="context_length_exceeded")
        params = dataclasses.replace(params, max_tokens=max(max_seq_len - max(lengths), params.min_tokens or 1))
    answer, prompt = (0 if count is None else count + 1 for count in (params.logprobs, params.prompt_logprobs))
    for_prompts = params.n * sum(lengths) * prompt
    per_token = params.n * len(lengths) * answer
    if wanted is None and body.DEFAULT_MAX_TOKENS is None and per_token:
        bounds = (
            (_MAX_LOGPROBS - for_prompts) // per_token,
            max_seq_len - min(lengths),
            params.max_tokens or max_seq_len,
        )
        params = dataclasses.replace(params, max_tokens=max(min(bounds), params.min_tokens or 1))
    if (entries := for_prompts + per_token * (params.max_tokens or 0)) > _MAX_LOGPROBS:
        message = f"The request could return {entries:,} logprobs, and the limit is {_MAX_LOGPROBS:,}: "
        raise ApiError(400, message + "ask for fewer, or lower n or max_tokens", param="logprobs")
    return params


def encode(body: Body, encoder: PromptEncoder, config: ServerConfig, max_seq_len: int) -> list[Encoded]:
    keep = body.truncate_prompt_tokens
    if keep == -1:  # As many as leave room for the answer.
        keep = max(max_seq_len - max(wanted_tokens(body) or body.DEFAULT_MAX_TOKENS or 1, 1), 1)
    how: Any = {"add_special_tokens": body.add_special_tokens, "truncate_prompt_tokens": keep}
    if isinstance(body, CompletionBody):
        prompts = [encoder.encode(prompt, **how) for prompt in until_revoked(split_prompts(body.prompt))]
    else:
        assert isinstance(body, ChatBody)
        prompts = [encode_conversation(body, encoder, encoder.tokenizer, config, **how)]
    for tool in prompts[0].plan.tools.enforced if prompts[0].plan else ():
        check_limit(
            "tools", _json_bytes(tool.parameters), config.max_schema_bytes, " bytes in a schema that is enforced"
        )
    return prompts
