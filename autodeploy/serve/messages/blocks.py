"""The content blocks of `/v1/messages`, and what a chat's message holds in their place."""

from collections.abc import Collection, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from autodeploy.serve.agents.attachments import file_part, image_part, text_part
from autodeploy.serve.agents.notes import as_text, note
from autodeploy.serve.agents.toolset import DEFERRED, Toolset
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Fields, Json, Many, log_ignored
from autodeploy.serve.messages.signatures import thinking_in
from autodeploy.serve.protocol import as_parts

_RUN_BY_THE_CLIENT = "bash_", "text_editor_", "computer_", "memory_", "browser_", "wait_"
# The history of what Anthropic ran. Each new hosted tool brings a type that ends as the first two do.
_NOTED = "_tool_use", "_tool_result", "mcp_tool_listing", "container_upload", "browser_state"
_IN_A_RESULT = "text", "image", "document", "search_result", "tool_reference"


class Tool(Fields):
    HARMLESS = "cache_control", "eager_input_streaming", "allowed_callers"

    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    input_examples: Many[Json] | None = None
    strict: bool | None = None
    defer_loading: bool = False

    def as_chat_tools(self) -> list[Json]:
        """None for a hosted tool."""
        if self.type.startswith(_RUN_BY_THE_CLIENT):
            raise ApiError(400, f"tools: {self.type!r:.80} has no schema here; give it as a custom tool", param="tools")
        if self.type != "custom":
            log_ignored("hosted tool", self.type)
            return []
        examples = f"Examples of its input: {as_text(self.input_examples)}" if self.input_examples else None
        description = "\n".join(filter(None, (self.description, examples)))
        details = {"description": description, "parameters": self.input_schema, "strict": self.strict}
        function = {"name": self.name} | {key: value for key, value in details.items() if value}
        return [{"type": "function", "function": function, DEFERRED: self.defer_loading}]


def _only_the_type_if_hosted(tool: Any) -> Any:
    """Its options are skipped with it."""
    return {"type": tool["type"]} if isinstance(tool, dict) and tool.get("type") not in (None, "custom") else tool


AnyTool = Annotated[Tool, BeforeValidator(_only_the_type_if_hosted)]


class _Block(Fields):
    HARMLESS: ClassVar[Collection[str]] = "cache_control", "citations", "caller", "parsed_output", "toolset_name"


class Shown(_Block):
    """A block that becomes a part of a message's content."""

    def as_parts(self, toolset: Toolset) -> list[Json]:
        raise NotImplementedError


class Text(Shown):
    type: Literal["text"]
    text: str
    is_note: bool = False  # It stands for a hosted tool's block.

    def as_parts(self, toolset: Toolset) -> list[Json]:
        return [text_part(self.text)]


class _ImageSource(Fields):
    HARMLESS = ("file_id",)

    type: Literal["base64", "url", "file"]
    media_type: str = ""
    data: str = ""
    url: str = ""


class _Image(Shown):
    UNSUPPORTED: ClassVar = {"transformations": [{}, {"oversized_image": "downsize"}]}
    ADVICE: ClassVar = {"transformations": "The model's processor scales every image."}

    type: Literal["image"]
    source: _ImageSource

    def as_parts(self, toolset: Toolset) -> list[Json]:
        source = self.source
        if source.type == "file":
            return [file_part()]
        return [image_part(source.url if source.type == "url" else f"data:{source.media_type};base64,{source.data}")]


class _DocumentSource(Fields):
    HARMLESS = "media_type", "url", "file_id"

    type: str
    data: str = ""
    content: Annotated[Many[Annotated[Text | _Image, Field(discriminator="type")]], BeforeValidator(as_parts)] = Field(
        default_factory=list
    )


class _Document(Shown):
    type: Literal["document"]
    source: _DocumentSource
    title: str = ""
    context: str = ""

    def as_parts(self, toolset: Toolset) -> list[Json]:
        heading = [text_part(text) for text in (self.title, self.context) if text]
        if self.source.type == "content":
            return heading + parts_of(self.source.content, toolset)
        return [*heading, text_part(self.source.data) if self.source.type == "text" else file_part()]


class _SearchResult(Shown):
    type: Literal["search_result"]
    source: str
    title: str
    content: Many[Text]

    def as_parts(self, toolset: Toolset) -> list[Json]:
        return [text_part(f"{self.title} ({self.source})"), *parts_of(self.content, toolset)]


class _ToolReference(Shown):
    """What a search for tools returns."""

    type: Literal["tool_reference"]
    tool_name: str

    def as_parts(self, toolset: Toolset) -> list[Json]:
        return [text_part(toolset.load([self.tool_name]))]


def parts_of(blocks: Sequence[Shown], toolset: Toolset) -> list[Json]:
    return [part for block in blocks for part in block.as_parts(toolset)]


def chat_content(parts: list[Json]) -> str | list[Json]:
    return "\n".join(part["text"] for part in parts) if all(part["type"] == "text" for part in parts) else parts


def _type_of(block: Any) -> str:
    return block["type"] if isinstance(block, dict) and isinstance(block.get("type"), str) else ""


def _result_blocks(given: Any) -> Any:
    """A result stays in an agent's history, so whatever else it holds becomes a note."""
    if not isinstance(given, list):
        return as_parts(given)
    return [block if _type_of(block) in ("", *_IN_A_RESULT) else text_part(note(block)) for block in given]


def _turn_blocks(given: Any) -> Any:
    """A `fallback` marks where Anthropic changed models, and is not shown to them either."""
    if not isinstance(given, list):
        return as_parts(given)
    kept = (block for block in given if _type_of(block) != "fallback")
    return [text_part(note(block)) | {"is_note": True} if _type_of(block).endswith(_NOTED) else block for block in kept]


_AnyShown = Text | _Image | _Document | _SearchResult | _ToolReference


class Thinking(_Block):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""
    data: str = ""  # Only Anthropic can read it.

    @property
    def text(self) -> str:
        return self.thinking or thinking_in(self.signature)


class ToolUse(_Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json

    def as_chat_call(self) -> Json:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.input}}


class ToolResult(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Many[Annotated[_AnyShown, Field(discriminator="type")]], BeforeValidator(_result_blocks)] = (
        Field(default_factory=list)
    )
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"

    def as_message(self, toolset: Toolset) -> Json:
        notices = {"failed": [text_part("The call failed.")], "running": [text_part("The call is still running.")]}
        parts = notices.get("failed" if self.is_error else self.status, []) + parts_of(self.content, toolset)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": chat_content(parts)}


class _ChangedTool(Fields):
    HARMLESS = ("server_name",)

    type: Literal["tool_reference", "tool_definition", "mcp_tool_reference", "mcp_toolset_reference"]
    name: str = ""
    definition: AnyTool | None = None


class ToolChange(_Block):
    type: Literal["tool_addition", "tool_removal"]
    tool: _ChangedTool

    def applied(self, toolset: Toolset) -> str:
        """Returns what the model is to be told."""
        names = [self.tool.name]
        if self.tool.definition:
            names = toolset.define(self.tool.definition.as_chat_tools())
        elif self.tool.type.startswith("mcp_"):
            log_ignored("hosted tool", self.tool.type)
            return ""
        elif not self.tool.name:
            raise ApiError(400, f"messages: a {self.type} needs a tool's name or definition", param="messages")
        return toolset.load(names) if self.type == "tool_addition" else toolset.remove(names)


class Compaction(_Block):
    """A summary of all that came before it. One without content failed, and stands for nothing."""

    HARMLESS = "cache_control", "encrypted_content", "signature"

    type: Literal["compaction"]
    content: str = ""
    tool_changes: Many[ToolChange] = Field(default_factory=list)


Block = _AnyShown | Thinking | ToolUse | ToolResult | ToolChange | Compaction
Blocks = Annotated[Many[Annotated[Block, Field(discriminator="type")]], BeforeValidator(_turn_blocks)]
