"""The input items of `/v1/responses`, and their content parts."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from autodeploy.serve.agents import custom_tools
from autodeploy.serve.agents.attachments import file_part, image_part, left_out, text_part
from autodeploy.serve.agents.notes import as_text, note, readable_fields
from autodeploy.serve.errors import ApiError, check_limit
from autodeploy.serve.fields import Fields, Json, Many
from autodeploy.serve.protocol import MAX_MESSAGES, Reasoning, Schema, as_parts
from autodeploy.serve.responses.tools import SEARCH, flat_name

STATELESS = "This server stores nothing, so send the whole conversation as input."
_REFUSED = {"item_reference": STATELESS, "compaction_trigger": "Ask the model for a summary in a message."}
_CALLS = "function_call", "custom_tool_call"
_OUTPUTS = "function_call_output", "custom_tool_call_output", "tool_search_output"
# Other items that become notes, with the role of whoever made them.
_NOTED = {
    **dict.fromkeys(("mcp_list_tools", "mcp_approval_request"), "assistant"),
    **dict.fromkeys(("mcp_approval_response", "current_time_reminder", "reasoning_deadline"), "user"),
}


class _Part(Fields):
    HARMLESS: ClassVar[Collection[str]] = (
        "annotations",
        "logprobs",
        "parsed",
        "detail",
        "prompt_cache_breakpoint",
        "file_id",
        "file_url",
    )

    def as_part(self) -> Json:
        raise NotImplementedError


class _Text(_Part):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def as_part(self) -> Json:
        return text_part(self.text)


class _Refusal(_Part):
    type: Literal["refusal"]
    refusal: str

    def as_part(self) -> Json:
        return text_part(self.refusal)


class _Image(_Part):
    type: Literal["input_image"]
    image_url: str | None = None

    def as_part(self) -> Json:
        return file_part() if self.image_url is None else image_part(self.image_url)


class _File(_Part):
    type: Literal["input_file"]
    file_data: str | None = None
    filename: str | None = None

    def as_part(self) -> Json:
        return file_part(self.file_data, self.filename)


class _Recording(_Part):
    HARMLESS = *_Part.HARMLESS, "audio_url", "input_audio", "format", "execution", "video_id"

    type: Literal["input_audio", "input_video_reference"]

    def as_part(self) -> Json:
        return {"type": "input_audio" if self.type == "input_audio" else "video_url"}


_AnyPart = Annotated[_Text | _Refusal | _Image | _File | _Recording, Field(discriminator="type")]
Content = Annotated[Many[_AnyPart], BeforeValidator(as_parts)]


def chat_content(content: Content) -> str | list[Json]:
    parts = [part.as_part() for part in content]
    is_one_text = len(parts) < 2 and all(part["type"] == "text" for part in parts)
    return "".join(part["text"] for part in parts) if is_one_text else parts


class Item(Fields):
    HARMLESS: ClassVar[Collection[str]] = (
        *("id", "status", "phase", "encrypted_content", "parsed_arguments", "name", "namespace"),
        *("async", "caller", "created_by"),
    )


class Message(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    is_note: bool = False  # It stands for a hosted tool's item.


class Call(Item):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""

    def as_chat_call(self) -> Json:
        arguments = self.arguments if self.type == "function_call" else custom_tools.as_arguments(self.input)
        function = {"name": flat_name(self.name, self.namespace), "arguments": arguments}
        return {"id": self.call_id, "type": "function", "function": function}


class Output(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    output: Content

    def as_message(self) -> Json:
        """One that answers no call is news from a tool, which templates take only from a user."""
        if self.call_id is not None:
            return {"role": "tool", "tool_call_id": self.call_id, "content": chat_content(self.output)}
        heading = _Text(type="text", text=f"[Output of {self.name or 'a tool'}]")
        return {"role": "user", "content": chat_content([heading, *self.output])}


class Thought(Item):
    type: Literal["reasoning"]
    content: Many[_Text] = Field(default_factory=list)
    summary: Many[_Text] = Field(default_factory=list)


class MoreTools(Item):
    HARMLESS = *Item.HARMLESS, "role"

    type: Literal["additional_tools", "tool_search_output"]
    tools: Many[Json]
    call_id: str | None = None
    execution: str = "client"


class Format(Fields):
    HARMLESS = Schema.HARMLESS

    type: Literal["text", "json_object", "json_schema"]
    definition: Json | None = Field(None, alias="schema")


class TextOptions(Fields):
    HARMLESS = ("verbosity",)  # A hint, which only OpenAI's own models have been trained to read.

    format: Format | None = None


class Reference(Fields):
    HARMLESS = ("server_label",)

    type: str
    name: str = ""
    namespace: str | None = None


class _ToolEntry(Fields):
    definition: Json | None = None
    reference: Reference | None = None


class ToolUpdate(Fields):
    add: Many[_ToolEntry] = Field(default_factory=list)
    remove: Many[Reference] = Field(default_factory=list)
    replace: Many[_ToolEntry] | None = None

    @property
    def entries(self) -> list[_ToolEntry]:
        return [*(self.replace or ()), *self.add]


class Update(Item):
    type: Literal["configuration_update"]
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    tools: ToolUpdate = ToolUpdate()


def _said(role: str, text: str) -> Json:
    return {"type": "message", "role": role, "content": text}


def _as_function_call(item: Json) -> Json:
    """A call of a built-in tool, such as `shell_call`, from a conversation that began elsewhere."""
    name = item["type"].removesuffix("_call")
    fields = {key: value for key, value in readable_fields(item).items() if key not in ("status", "execution")}
    arguments = item.get("arguments", {}) if name == SEARCH else fields
    return {"type": "function_call", "call_id": item["call_id"], "name": name, "arguments": as_text(arguments)}


def _as_function_output(item: Json) -> Json:
    call_id = item.get("call_id") or item.get("id")  # That of `local_shell_call_output` is its id.
    return {"type": "function_call_output", "call_id": call_id, "output": as_text(readable_fields(item))}


def _plain_item(item: Any) -> Any:
    """The history of other kinds of tool is told in messages, and in functions' calls and outputs."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
    if not isinstance(kind, str) or kind in (*_CALLS, *_OUTPUTS):
        return item
    if kind in _REFUSED:
        raise ApiError(400, f"An item of the type {kind} is not supported. {_REFUSED[kind]}", param="input")
    if kind == "compaction":
        return _said("user", left_out("encrypted summary")["text"])
    if kind.endswith("_output"):
        return _as_function_output(item)
    is_call = kind.endswith("_call") or kind == "program"
    if is_call and item.get("call_id") and (kind, item.get("execution")) != ("tool_search_call", "server"):
        return _as_function_call(item)
    if is_call or kind in _NOTED:
        return _said(_NOTED.get(kind, "assistant"), note(item)) | {"is_note": True}
    return item | {"type": kind}


def _plain_items(given: Any) -> Any:
    """A string is a user's message, and a message may leave out its type."""
    if not isinstance(given, list):
        return [_said("user", given)] if isinstance(given, str) else given
    check_limit("input", len(given), MAX_MESSAGES, " items")
    return list(map(_plain_item, given))


_AnyItem = Annotated[Message | Call | Output | Thought | MoreTools | Update, Field(discriminator="type")]
Items = Annotated[Many[_AnyItem], BeforeValidator(_plain_items)]
