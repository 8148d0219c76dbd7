"""A request to `/v1/messages`, and the chat that it stands for."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from autodeploy.chat.messages import QUOTES_OTHERS
from autodeploy.serve.agents.toolset import Toolset, add_notice, named
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Fields, Json, Many
from autodeploy.serve.messages import blocks
from autodeploy.serve.protocol import BOOKKEEPING, MAX_MESSAGES, AgentRequest, as_parts

# Claude Code starts its system prompt with a block that differs in every request, and would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_EFFORT_FROM_BUDGET = {16384: "high", 4096: "medium", 0: "low"}
_STATELESS = "This server stores nothing, so send the whole conversation as messages."


class _TurnOptions(Fields):
    effort: str | None = None


class _Message(Fields):
    HARMLESS = ("cache_control",)

    role: Literal["system", "user", "assistant"]
    content: blocks.Blocks
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: _TurnOptions = _TurnOptions()

    @model_validator(mode="before")
    @classmethod
    def _options_alone(cls, given: Any) -> Any:
        """A system turn that sets options needs no content."""
        is_bare = isinstance(given, dict) and given.get("output_config") and given.get("content") is None
        return given | {"content": []} if is_bare else given

    def add_to(self, messages: list[Json], toolset: Toolset, *, is_past: bool) -> None:
        """Each result is a message of its own, before the rest of the user's turn. `is_past` if a user's follows."""
        results = [block for block in self.content if isinstance(block, blocks.ToolResult)]
        calls = [block.as_chat_call() for block in self.content if isinstance(block, blocks.ToolUse)]
        thoughts = [block.text for block in self.content if isinstance(block, blocks.Thinking)]
        thinking = "\n".join(filter(None, thoughts))
        if (results and self.role != "user") or ((calls or thinking) and self.role != "assistant"):
            message = "messages: tool_result belongs in a user's turn, and tool_use and thinking in an assistant's"
            raise ApiError(400, message, param="messages")
        messages += [result.as_message(toolset) for result in results]
        changes = [block for block in self.content if isinstance(block, blocks.ToolChange)]
        for change in changes:
            add_notice(messages, change.applied(toolset))
        is_cleared = is_past and self.clear_at == "next_user_message"
        shown = [block for block in self.content if isinstance(block, blocks.Shown) and not is_cleared]
        if shown or calls or thinking or not (results or changes or self.role == "system"):
            content = blocks.chat_content(blocks.parts_of(shown, toolset))
            turn = {
                "role": self.role,
                "content": content,
                "tool_calls": calls,
                "reasoning_content": thinking or None,
            }
            quotes_others = any(not isinstance(block, blocks.Text) or block.is_note for block in shown)
            messages.append(turn | {QUOTES_OTHERS: True} if quotes_others else turn)


def _since_the_summary(turns: Sequence[_Message]) -> list[_Message]:
    """The last compaction's summary, as a user's turn, and what follows it."""
    kept: list[_Message] = []
    for turn in turns:
        start = 0
        for after, block in enumerate(turn.content, 1):
            if isinstance(block, blocks.Compaction) and block.content:
                summary = blocks.Text(type="text", text=block.content)
                kept = [_Message.model_construct(role="user", content=[*block.tool_changes, summary])]
                start = after
        if not start or turn.content[start:]:
            kept.append(turn.model_copy(update={"content": turn.content[start:]}) if start else turn)
    return kept


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def as_chat_choice(self) -> str | Json:
        if self.type == "tool":
            return named(self.name)
        return "required" if self.type == "any" else self.type


class _ThinkingOptions(Fields):
    HARMLESS = ("block_binding",)

    type: str  # Any but "disabled" asks for it.
    display: str | None = None
    budget_tokens: int | None = Field(default=None, ge=0)


class _Format(Fields):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputOptions(_TurnOptions):
    HARMLESS = ("task_budget",)  # A hint, which only Anthropic's own models have been trained to read.

    format: _Format | None = None


class MessagesRequest(AgentRequest):
    HARMLESS = (
        *(*BOOKKEEPING, "cache_control", "context_management", "inference_geo", "speed", "betas", "billing_policy"),
        *("diagnostics", "fallbacks", "fallback_credit_token", "server_timeout_minutes"),
        *("user_profile_id", "workspace_id"),
    )
    UNSUPPORTED: ClassVar = {
        **AgentRequest.UNSUPPORTED,
        "compaction": [],
        "container": [],
        "mcp_servers": [[]],
        "resumption": [{"type": "disabled"}, {"type": "enabled"}],
        "thread": [{"type": "create"}],
    }
    ADVICE: ClassVar = {
        **dict.fromkeys(("resumption", "thread"), _STATELESS),
        "compaction": "Ask the model for a summary in a message.",
        "stop": "Use stop_sequences.",
        "response_format": "Use output_config.format.",
    }

    messages: Annotated[Many[_Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Annotated[Many[blocks.Text], BeforeValidator(as_parts)] = Field(default_factory=list)
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: Many[str] | None = None
    tools: Many[blocks.AnyTool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingOptions = _ThinkingOptions(type="disabled")
    output_config: _OutputOptions = _OutputOptions()
    output_format: _Format | None = None

    def chat_fields(self) -> Json:
        toolset = Toolset(
            [chat_tool for tool in self.tools for chat_tool in tool.as_chat_tools()],
            has_hosted_search=any(tool.type.startswith("tool_search_") for tool in self.tools),
        )
        messages = self._messages(toolset)
        form = self.output_config.format or self.output_format
        last = messages[-1]
        return {
            **toolset.chat_fields(self.tool_choice.as_chat_choice()),
            "messages": messages,
            "continue_final_message": last["role"] == "assistant" and bool(last["content"]) and not last["tool_calls"],
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": self._effort(),
            "thinking_token_budget": self._budget(),
            "include_reasoning": self.thinking.type != "disabled",
            "response_format": form and {"type": "json_schema", "json_schema": {"schema": form.definition}},
        }

    def _messages(self, toolset: Toolset) -> list[Json]:
        texts = [block.text for block in self.system]
        system = "\n\n".join(texts[1:] if texts and texts[0].startswith(_BILLING_HEADER) else texts)
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        turns = _since_the_summary(self.messages)
        last_question = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
        for at, turn in enumerate(turns):
            turn.add_to(messages, toolset, is_past=at < last_question)
        if not messages:
            raise ApiError(400, "messages has no content", param="messages")
        return messages

    def _budget(self) -> int | None:
        budgets = {self.thinking.budget_tokens, self.thinking_token_budget} - {None}
        if len(budgets) > 1:
            raise ApiError(400, "budget_tokens and thinking_token_budget disagree: give only one", param="thinking")
        return next(iter(budgets), None)

    def _effort(self) -> str:
        if self.thinking.type == "disabled":
            return "none"
        options = [*(turn.output_config for turn in reversed(self.messages)), self.output_config]
        if effort := next(filter(None, (given.effort for given in options)), None):
            return effort
        if (budget := self.thinking.budget_tokens) is None:
            return "medium"
        return next(effort for least, effort in _EFFORT_FROM_BUDGET.items() if budget >= least)
