"""Hands a chat request's messages and options to the prompt encoder."""

import inspect
from typing import Any

from autodeploy.serve.config import ServerConfig
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Json, log_ignored
from autodeploy.serve.protocol import ChatBody, is_image
from autodeploy.text.prompts import Encoded, PromptEncoder

_ROLES = "system", "developer", "user", "assistant", "tool"
_FIELDS = "role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "reasoning"
_UNSUPPORTED = "audio", "function_call", "images"
_HARMLESS = "parsed", "refusal", "annotations", "cache_control"  # A client may send back all of an answer's message.


def _checked_message(message: Json) -> Json:
    if message.get("role") not in _ROLES:
        raise ApiError(400, f"A message's role must be one of {', '.join(_ROLES)}", param="messages")
    given = {name: value for name, value in message.items() if value not in (None, [])}
    for name in given.keys() - {*_FIELDS, *_HARMLESS}:
        if name in _UNSUPPORTED:
            raise ApiError(400, f"A message's field {name!r} is not supported", param="messages")
        log_ignored("unknown message field", name)
    return {name: value for name, value in given.items() if name in _FIELDS}


def _without_result_images(message: Json) -> Json:
    """A result stays in an agent's history, so refusing it would end the session. The model is told instead."""
    if message["role"] != "tool" or not isinstance(message.get("content"), list):
        return message
    return message | {"content": [unreadable("image") if is_image(part) else part for part in message["content"]]}


def unreadable(kind: str) -> Json:
    log_ignored("tool result of the kind", kind)
    return {"type": "text", "text": f"[Left out: this model cannot read this {kind}.]"}


def _check_variables(variables: Json, tokenizer: Any) -> None:
    """Only the template's own: an argument of transformers could name a template, which is a program."""
    arguments = inspect.signature(tokenizer.apply_chat_template).parameters if tokenizer else ()
    for name in {"self", "messages", "conversations", *arguments} & variables.keys():
        raise ApiError(400, f"chat_template_kwargs may not set {name!r}", param="chat_template_kwargs")


def encode_conversation(
    body: ChatBody, encoder: PromptEncoder, tokenizer: Any, config: ServerConfig, **options: Any
) -> Encoded:
    _check_variables(body.chat_template_kwargs, tokenizer)
    for tool in (tool for tool in body.tools if tool.get("type", "function") != "function"):
        raise ApiError(400, f"tools can only be functions here; got the type {tool['type']!r:.80}", param="tools")
    messages = list(map(_checked_message, body.messages))
    is_opened = not body.continue_final_message if body.add_generation_prompt is None else body.add_generation_prompt
    prompt = encoder.encode_chat(
        messages if encoder.takes_images else list(map(_without_result_images, messages)),
        chat_template=config.chat_template,
        response_template=config.response_template,
        sanitize_control_tokens=config.sanitize_control_tokens,
        add_generation_prompt=is_opened,
        continue_final_message=body.continue_final_message,
        tools=body.tools,
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning_effort or (body.reasoning.effort if body.reasoning else None),
        variables=body.chat_template_kwargs,
        **options,
    )
    assert prompt.plan
    if prompt.plan.unread_calls:
        raise ApiError(400, f"tools cannot be used, since {prompt.plan.unread_calls}", param="tools")
    for name in (name for name in body.chat_template_kwargs if name not in prompt.plan.form.source):
        log_ignored("chat_template_kwargs variable, unknown to the template,", name)
    return prompt
