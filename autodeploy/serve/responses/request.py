"""A request to `/v1/responses`, and the chat that it stands for."""

import functools
import itertools
import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from autodeploy.serve.errors import ApiError, check_limit
from autodeploy.serve.fields import Fields, Json, Many, log_ignored
from autodeploy.serve.protocol import BOOKKEEPING, MAX_MESSAGES, AgentRequest, Reasoning, Schema, as_parts
from autodeploy.serve.responses.tools import CUSTOM_ARGUMENT, OfferedTool, chat_choice, flat_name, offered_tools

_STATELESS = "This server stores nothing, so send the whole conversation as input."
_HOSTED_ITEMS = "web_search_call", "file_search_call", "tool_search_call", "tool_search_output"


class _Text(Fields):
    HARMLESS = "annotations", "logprobs", "parsed"

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def as_part(self) -> Json:
        return {"type": "text", "text": self.text}


class _Refusal(Fields):
    type: Literal["refusal"]
    refusal: str

    def as_part(self) -> Json:
        return {"type": "text", "text": self.refusal}


class _Image(Fields):
    HARMLESS = ("detail",)
    UNSUPPORTED: ClassVar = {"file_id": []}

    type: Literal["input_image"]
    image_url: str

    def as_part(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.image_url}}


_Content = Annotated[Many[Annotated[_Text | _Refusal | _Image, Field(discriminator="type")]], BeforeValidator(as_parts)]


def _chat_content(content: _Content) -> str | list[Json]:
    parts = [part.as_part() for part in content]
    return "".join(part["text"] for part in parts) if len(parts) < 2 and _Image not in map(type, content) else parts


class _Item(Fields):
    HARMLESS = "id", "status", "phase", "encrypted_content", "parsed_arguments", "name"


class _Message(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Call(_Item):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""

    def as_chat_call(self) -> Json:
        arguments = self.arguments if self.type == "function_call" else json.dumps({CUSTOM_ARGUMENT: self.input})
        function = {"name": flat_name(self.name, self.namespace), "arguments": arguments}
        return {"id": self.call_id, "type": "function", "function": function}


class _Output(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Content


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: Many[_Text] = Field(default_factory=list)
    summary: Many[_Text] = Field(default_factory=list)


class _MoreTools(_Item):
    type: Literal["additional_tools"]
    role: str | None = None
    tools: Many[Json]


def _is_hosted(item: Any) -> bool:
    """A hosted tool's call, from a conversation that began elsewhere. It is skipped, as the tool is."""
    is_hosted = isinstance(item, dict) and item.get("type") in _HOSTED_ITEMS
    if is_hosted:
        log_ignored("hosted tool's item", item["type"])
    return is_hosted


def _typed_items(given: Any) -> Any:
    """A string is a user's message, and a message may leave out its type."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list):
        return given
    check_limit("input", len(given), MAX_MESSAGES, " items")
    for item in given:
        if isinstance(item, dict) and item.get("type") == "item_reference":
            raise ApiError(400, f"An item_reference is not supported. {_STATELESS}", param="input")
    given = [item for item in given if not _is_hosted(item)]
    return [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in given]


class _Format(Fields):
    HARMLESS = Schema.HARMLESS

    type: Literal["text", "json_object", "json_schema"]
    definition: Json | None = Field(None, alias="schema")


class _TextOptions(Fields):
    HARMLESS = ("verbosity",)  # A hint, which only OpenAI's own models have been trained to read.

    format: _Format | None = None


class ResponsesRequest(AgentRequest):
    HARMLESS = *BOOKKEEPING, "client_metadata", "stream_options", "max_tool_calls"
    UNSUPPORTED: ClassVar = {
        **AgentRequest.UNSUPPORTED,
        **{name: [] for name in ("previous_response_id", "conversation", "prompt")},
        "background": [False],
        "context_management": [[]],
        "top_logprobs": [0],
        "truncation": ["disabled"],
    }
    ADVICE: ClassVar = {
        **dict.fromkeys(("previous_response_id", "conversation"), _STATELESS),
        "max_tokens": "Use max_output_tokens.",
        "messages": "Use input.",
        "response_format": "Use text.format.",
    }

    input: Annotated[
        Many[Annotated[_Message | _Call | _Output | _Reasoning | _MoreTools, Field(discriminator="type")]],
        BeforeValidator(_typed_items),
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Many[Json] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning | None = None
    text: _TextOptions | None = None
    include: Many[str] = Field(default_factory=list)
    metadata: Json = Field(default_factory=dict)

    @functools.cached_property
    def offered(self) -> list[OfferedTool]:
        more = (tool for item in self.input if isinstance(item, _MoreTools) for tool in item.tools)
        return list(offered_tools([*self.tools, *more]))

    def chat_fields(self) -> Json:
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "include cannot ask for logprobs here: use /v1/chat/completions", param="include")
        if not (messages := self._messages()):
            raise ApiError(400, "input has no message", param="input")
        return {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "tools": [{"type": "function", "function": tool.function} for tool in self.offered],
            "tool_choice": chat_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "response_format": self._response_format(),
        }

    def _response_format(self) -> Json | None:
        if not (form := self.text and self.text.format):
            return None
        if (form.type == "json_schema") != (form.definition is not None):
            raise ApiError(400, "text.format has a schema exactly when its type is json_schema", param="text")
        return {"type": form.type, "json_schema": None if form.definition is None else {"schema": form.definition}}

    def _messages(self) -> list[Json]:
        """The assistant's neighbouring items are one turn."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        spoken = (item for item in self.input if not isinstance(item, _MoreTools))
        for is_turn, group in itertools.groupby(spoken, _is_the_assistants):
            items = list(group)
            messages += [_as_turn(items)] if is_turn else map(_as_message, items)
        return messages


def _is_the_assistants(item: _Item) -> bool:
    return isinstance(item, _Call | _Reasoning) or (isinstance(item, _Message) and item.role == "assistant")


def _as_message(item: _Item) -> Json:
    if isinstance(item, _Output):
        return {"role": "tool", "tool_call_id": item.call_id, "content": _chat_content(item.output)}
    assert isinstance(item, _Message)
    return {"role": item.role, "content": _chat_content(item.content)}


def _lines(parts: Sequence[_Text | _Refusal | _Image]) -> str:
    if _Image in map(type, parts):
        raise ApiError(400, "input: an assistant's message cannot hold an image", param="input")
    return "\n".join(filter(None, (part.as_part()["text"] for part in parts)))


def _as_turn(items: Sequence[_Item]) -> Json:
    said = [part for item in items if isinstance(item, _Message) for part in item.content]
    thought = [part for item in items if isinstance(item, _Reasoning) for part in item.content or item.summary]
    calls = [item.as_chat_call() for item in items if isinstance(item, _Call)]
    return {
        "role": "assistant",
        "content": _lines(said),
        "reasoning_content": _lines(thought) or None,
        "tool_calls": calls,
    }
