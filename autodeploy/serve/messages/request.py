"""A request to `/v1/messages`, and the chat that it stands for."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from autodeploy.serve.conversation import unreadable
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Fields, Json, Many, log_ignored
from autodeploy.serve.protocol import BOOKKEEPING, MAX_MESSAGES, AgentRequest, as_parts

# Claude Code starts its system prompt with a block that differs in every request, and would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_RUN_BY_THE_CLIENT = "bash_", "text_editor_", "computer_", "memory_"
_EFFORT_FROM_BUDGET = {16384: "high", 4096: "medium", 0: "low"}


class _Block(Fields):
    HARMLESS = "cache_control", "citations", "caller", "signature", "parsed_output"


class _Text(_Block):
    type: Literal["text"]
    text: str

    def as_part(self) -> Json:
        return {"type": "text", "text": self.text}


class _ImageSource(Fields):
    type: Literal["base64", "url"]
    media_type: str = ""
    data: str = ""
    url: str = ""


class _Image(_Block):
    type: Literal["image"]
    source: _ImageSource

    def as_part(self) -> Json:
        source = self.source
        url = source.url if source.type == "url" else f"data:{source.media_type};base64,{source.data}"
        return {"type": "image_url", "image_url": {"url": url}}


class _DocumentSource(Fields):
    HARMLESS = "media_type", "url", "file_id", "content"

    type: str
    data: str = ""


class _Document(_Block):
    type: Literal["document"]
    source: _DocumentSource
    title: str = ""
    context: str = ""

    def as_part(self) -> Json:
        if self.source.type != "text":
            return unreadable("document")
        return {"type": "text", "text": "\n".join(filter(None, (self.title, self.context, self.source.data)))}


class _ToolReference(_Block):
    """What a search for tools returns. Every tool is in the prompt from the start."""

    type: Literal["tool_reference"]
    tool_name: str

    def as_part(self) -> Json:
        return {"type": "text", "text": f"The tool {self.tool_name} is available."}


_Shown = _Text | _Image | _Document | _ToolReference


def _chat_content(blocks: list[_Shown]) -> str | list[Json]:
    if not any(isinstance(block, _Image) for block in blocks):
        return "\n".join(block.as_part()["text"] for block in blocks)
    return [block.as_part() for block in blocks]


class _Thinking(_Block):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    data: str = ""  # Only Anthropic can read it.


class _ToolUse(_Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json

    def as_chat_call(self) -> Json:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.input}}


class _ToolResult(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Many[Annotated[_Shown, Field(discriminator="type")]], BeforeValidator(as_parts)] = Field(
        default_factory=list
    )
    is_error: bool = False

    def as_message(self) -> Json:
        notice = [_Text(type="text", text="The call failed.")] if self.is_error else []
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": _chat_content([*notice, *self.content])}


class _Message(_Block):
    role: Literal["system", "user", "assistant"]
    content: Annotated[
        Many[Annotated[_Shown | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]],
        BeforeValidator(as_parts),
    ]

    def as_messages(self) -> list[Json]:
        """Each result is a message of its own, before the rest of the user's turn."""
        shown = [block for block in self.content if isinstance(block, _Shown)]
        if any(isinstance(block, _Document) and block.source.type != "text" for block in shown):
            raise ApiError(400, "messages: a document must be plain text", param="messages")
        results = [block.as_message() for block in self.content if isinstance(block, _ToolResult)]
        calls = [block.as_chat_call() for block in self.content if isinstance(block, _ToolUse)]
        thinking = "\n".join(
            block.thinking for block in self.content if isinstance(block, _Thinking) and block.thinking
        )
        if (results and self.role != "user") or ((calls or thinking) and self.role != "assistant"):
            message = "messages: tool_result belongs in a user's turn, and tool_use and thinking in an assistant's"
            raise ApiError(400, message, param="messages")
        turn = {"role": self.role, "content": _chat_content(shown), "tool_calls": calls}
        return results if results and not shown else [*results, turn | {"reasoning_content": thinking or None}]


class _Tool(Fields):
    HARMLESS = "cache_control", "defer_loading", "eager_input_streaming", "allowed_callers"

    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    def as_chat_tool(self) -> Json:
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        return {"type": "function", "function": {key: value for key, value in function.items() if value}}


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def as_chat_choice(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class _ThinkingOptions(Fields):
    HARMLESS = ("display",)

    type: str  # Any but "disabled" asks for it.
    budget_tokens: int | None = Field(default=None, ge=0)


class _Format(Fields):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputOptions(Fields):
    effort: str | None = None
    format: _Format | None = None


class MessagesRequest(AgentRequest):
    HARMLESS = *BOOKKEEPING, "cache_control", "context_management", "inference_geo", "speed", "betas"
    UNSUPPORTED: ClassVar = {**AgentRequest.UNSUPPORTED, "container": [], "mcp_servers": [[]]}
    ADVICE: ClassVar = {"stop": "Use stop_sequences.", "response_format": "Use output_config.format."}

    messages: Annotated[Many[_Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Annotated[Many[_Text], BeforeValidator(as_parts)] = Field(default_factory=list)
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Many[str] | None = None
    tools: Many[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingOptions = _ThinkingOptions(type="disabled")
    output_config: _OutputOptions = _OutputOptions()
    output_format: _Format | None = None

    def chat_fields(self) -> Json:
        texts = [block.text for block in self.system]
        system = "\n\n".join(texts[1:] if texts and texts[0].startswith(_BILLING_HEADER) else texts)
        messages = [message for turn in self.messages for message in turn.as_messages()]
        for tool in (tool for tool in self.tools if tool.type != "custom"):
            if tool.type.startswith(_RUN_BY_THE_CLIENT):
                raise ApiError(
                    400, f"tools: {tool.type!r:.80} has no schema here; give it as a custom tool", param="tools"
                )
            log_ignored("hosted tool", tool.type)
        form = self.output_config.format or self.output_format
        last = messages[-1]
        return {
            "messages": [{"role": "system", "content": system}, *messages] if system else messages,
            "continue_final_message": last["role"] == "assistant" and bool(last["content"]) and not last["tool_calls"],
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [tool.as_chat_tool() for tool in self.tools if tool.type == "custom"],
            "tool_choice": self.tool_choice.as_chat_choice(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": self._effort(),
            "include_reasoning": self.thinking.type != "disabled",
            "response_format": form and {"type": "json_schema", "json_schema": {"schema": form.definition}},
        }

    def _effort(self) -> str:
        if self.thinking.type == "disabled":
            return "none"
        if self.output_config.effort or (budget := self.thinking.budget_tokens) is None:
            return self.output_config.effort or "medium"
        return next(effort for least, effort in _EFFORT_FROM_BUDGET.items() if budget >= least)
