"""Hands a chat request's messages and options to the prompt encoder."""

import inspect
from typing import Any

from autodeploy.chat.messages import QUOTES_OTHERS
from autodeploy.serve.agents import custom_tools
from autodeploy.serve.agents.attachments import with_readable_parts
from autodeploy.serve.agents.toolset import undeferred
from autodeploy.serve.config import ServerConfig
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Json, log_ignored
from autodeploy.serve.protocol import ChatBody, ConvertedBody
from autodeploy.text.prompts import Encoded, PromptEncoder

_ROLES = "system", "developer", "user", "assistant", "tool"
_FIELDS = "role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "reasoning", QUOTES_OTHERS
_UNSUPPORTED = "audio", "function_call", "images"
_HARMLESS = "parsed", "refusal", "annotations", "cache_control"  # A client may send back all of an answer's message.
_EFFORT_VARIABLES = "enable_thinking", "thinking", "reasoning_effort"


def _checked_message(message: Json) -> Json:
    if message.get("role") not in _ROLES:
        raise ApiError(400, f"A message's role must be one of {', '.join(_ROLES)}", param="messages")
    given = {name: value for name, value in message.items() if value not in (None, [])}
    for name in given.keys() - {*_FIELDS, *_HARMLESS}:
        if name in _UNSUPPORTED:
            raise ApiError(400, f"A message's field {name!r} is not supported", param="messages")
        log_ignored("unknown message field", name)
    if isinstance(calls := given.get("tool_calls"), list):
        given["tool_calls"] = list(map(custom_tools.function_call, calls))
    if not given.get("content") and isinstance(given.get("refusal"), str):
        given["content"] = given["refusal"]
    return {name: value for name, value in given.items() if name in _FIELDS}


def _checked_tools(body: ChatBody) -> list[Json]:
    """Nothing in a plain chat can load a deferred tool, so there it is shown from the start."""
    tools = list(map(custom_tools.function_tool, body.tools))
    for tool in (tool for tool in tools if tool.get("type", "function") != "function"):
        message = f"tools can only be functions or custom tools here; got the type {tool['type']!r:.80}"
        raise ApiError(400, message, param="tools")
    return tools if isinstance(body, ConvertedBody) else list(map(undeferred, tools))


def _variables(body: ChatBody, effort: str | None, config: ServerConfig) -> Json:
    """A template's variable overrides an effort, so the server's defaults for those give way to the request's."""
    defaults = config.default_chat_template_kwargs or {}
    if effort is not None or body.chat_template_kwargs.keys() & set(_EFFORT_VARIABLES):
        defaults = {name: value for name, value in defaults.items() if name not in _EFFORT_VARIABLES}
    return defaults | body.chat_template_kwargs


def _check_variables(variables: Json, tokenizer: Any) -> None:
    """Only the template's own: an argument of transformers could name a template, which is a program."""
    arguments = inspect.signature(tokenizer.apply_chat_template).parameters if tokenizer and variables else ()
    for name in {"self", "messages", "conversations", *arguments} & variables.keys():
        raise ApiError(400, f"chat_template_kwargs may not set {name!r}", param="chat_template_kwargs")


def encode_conversation(
    body: ChatBody, encoder: PromptEncoder, tokenizer: Any, config: ServerConfig, **options: Any
) -> Encoded:
    _check_variables(body.chat_template_kwargs, tokenizer)
    effort = body.reasoning_effort or (body.reasoning.effort if body.reasoning else None)
    messages = list(map(_checked_message, body.messages))
    is_opened = not body.continue_final_message if body.add_generation_prompt is None else body.add_generation_prompt
    prompt = encoder.encode_chat(
        with_readable_parts(messages, takes_images=encoder.takes_images),
        chat_template=config.chat_template,
        response_template=config.response_template,
        sanitize_control_tokens=config.sanitize_control_tokens,
        add_generation_prompt=is_opened,
        continue_final_message=body.continue_final_message,
        tools=_checked_tools(body),
        tool_choice=custom_tools.function_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=effort,
        variables=_variables(body, effort, config),
        pins_instructions=isinstance(body, ConvertedBody),
        has_format=body.has_format,
        has_thinking_budget=(body.thinking_token_budget or 0) > 0,
        **options,
    )
    assert prompt.plan
    if prompt.plan.unread_calls:
        raise ApiError(400, f"tools cannot be used, since {prompt.plan.unread_calls}", param="tools")
    for name in (name for name in body.chat_template_kwargs if name not in prompt.plan.form.source):
        log_ignored("chat_template_kwargs variable, unknown to the template,", name)
    return prompt
