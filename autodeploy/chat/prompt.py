"""Turns a conversation into its prompt's text, and the plan for constraining and reading the answer."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from autodeploy.base.allowance import metered
from autodeploy.base.validation import check_choice, check_flags
from autodeploy.chat import history, repairs, shielding
from autodeploy.chat.answer_grammar import AnswerGrammar
from autodeploy.chat.format import ChatFormat
from autodeploy.chat.messages import INSTRUCTIONS, Json, Message, check_arguments
from autodeploy.chat.parser import AnswerParser
from autodeploy.chat.preambles import Preambles
from autodeploy.chat.rendering import render
from autodeploy.chat.shield import Shield
from autodeploy.chat.syntax import ReasoningSpan
from autodeploy.chat.tools import Tools

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
# For a template that prints the effort, and does not name this one.
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_SWITCHES = "enable_thinking", "thinking"


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """`LLM.chat`'s options; docs/guide/tools.md describes them."""

    chat_template: str | None = None
    response_template: Json | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    sanitize_control_tokens: bool = False
    pins_instructions: bool = False  # A later system message stays in its place, whatever the template does with one.
    has_format: bool = False  # A grammar of the request's own will hold the content.
    has_thinking_budget: bool = False  # The request's own, which asks for reasoning before such content.
    variables: Mapping[str, Any] = field(default_factory=dict)  # The template's own.

    def __post_init__(self) -> None:
        check_choice("reasoning_effort", self.reasoning_effort, (*EFFORTS, None))
        check_flags(self, "sanitize_control_tokens")
        for name in self.variables.keys() & {
            "tools",
            "chat_template",
            "add_generation_prompt",
            "continue_final_message",
        }:
            raise ValueError(f"chat_template_kwargs may not set {name!r}, which is an argument of its own")

    @functools.cached_property
    def checked_tools(self) -> Tools:
        return Tools.checked(self.tools, self.tool_choice, self.parallel_tool_calls)

    @property
    def wants_reasoning(self) -> bool | None:
        """`None` leaves it to the template."""
        switches = [bool(self.variables[name]) for name in _SWITCHES if name in self.variables]
        return next(iter(switches), None if self.reasoning_effort is None else self.reasoning_effort != "none")


@dataclass(frozen=True, kw_only=True)
class AnswerPlan:
    form: ChatFormat
    tools: Tools
    opening: str  # The part of the answer that the prompt holds.
    is_reasoning: bool  # Whether that ends within the reasoning.
    lacks_header: bool  # The prompt leaves it to the model to start its first message.
    may_reason: bool
    wants_reasoning: bool
    unread_calls: str | None  # Why calls will be left in the content, although there are tools.

    def is_format_alone(self, *, has_format: bool) -> bool:
        """A request for formatted content gets that from its first token, unless it asks for reasoning or has tools."""
        reasons = self.wants_reasoning and self.form.syntax.reasoning is not None
        return has_format and not (self.tools.offered or reasons)

    def reasoning(self, *, has_format: bool) -> ReasoningSpan | None:
        """`None` if this answer can have none."""
        markers = self.form.reasoning
        if not markers or self.is_format_alone(has_format=has_format):
            return None
        if self.opening.strip() and not (self.is_reasoning or self.form.template.repeats_reasoning):
            return None
        ids = {text: token for text, token in self.form.control_ids.items() if text in "\n".join(markers)}
        repeats, ends_line = self.form.template.repeats_reasoning, self.form.reasoning_ends_line
        return ReasoningSpan(*markers, self.is_reasoning, ids, repeats, ends_line)

    def grammar(self, content_grammar: str | None, stop_tokens: Collection[int]) -> str | None:
        """The grammar of the whole answer, if it needs more than the content's."""
        has_format = content_grammar is not None
        if self.is_format_alone(has_format=has_format) or not (has_format or self.tools.needs_grammar):
            return None
        if self.tools.offered and not self.form.can_enforce:
            raise ValueError("tools cannot be combined with structured output, since no grammar for them is known")
        ids = self.form.grammar_ids
        return AnswerGrammar(
            syntax=self.form.syntax,
            tools=self.tools,
            control_ids=ids,
            stops={text for text, token in ids.items() if token in stop_tokens},
            is_reasoning=self.is_reasoning,
            may_reason=self.may_reason,
            lacks_header=self.lacks_header,
        ).compiled(content_grammar)

    def needs_parser(self, *, has_format: bool) -> bool:
        has_more_than_content = (
            bool(self.tools.allowed)
            or self.form.template.has_regions
            or bool(self.form.syntax.content_close or self.form.syntax.content_open)
        )
        return has_more_than_content and not self.is_format_alone(has_format=has_format)

    def new_parser(self, hidden: Collection[int]) -> AnswerParser:
        """`hidden` are the tokens that the answer's text leaves out."""
        markers = self.form.markers
        unshown = [text for token, text in markers.items() if token in hidden]
        # A forced call is read by the syntax that its grammar comes from.
        template = self.form.derived_template if self.tools.is_forced else self.form.template
        return AnswerParser(template, self.tools, list(markers.values()), unshown, self.opening)


class ChatPrompt(NamedTuple):
    text: str
    marked_text: str | None  # What to encode in its place, if control tokens in it are to stay text.
    plan: AnswerPlan


def _variables(source: str, options: ChatOptions) -> Json:
    """The template's variables, with those that `reasoning_effort` sets."""
    if (effort := options.reasoning_effort) is None:
        return dict(options.variables)
    is_named = re.search(f"[\"']{effort}[\"']", source)
    implied: Json = {"reasoning_effort": effort if is_named else _NEAREST_EFFORT.get(effort, effort)}
    return implied | dict.fromkeys(_SWITCHES, options.wants_reasoning) | dict(options.variables)


def _plan(form: ChatFormat, shield: Shield, text: str, last: Message, options: ChatOptions) -> AnswerPlan:
    markers = form.reasoning
    if options.continue_final_message:
        opening = shield.restored(form.template.answer_so_far(text, last.text))
        is_reasoning = bool(markers and opening.lstrip().startswith(markers.open) and markers.close not in opening)
        is_past_reasoning = bool(opening.strip())
    else:
        opening = form.template.open_reasoning(text)
        is_reasoning = bool(opening)
        is_past_reasoning = bool(markers and not form.syntax.header and text.rstrip().endswith(markers.close))
    # A model whose reasoning is a message like any other has no switch for it.
    is_allowed = options.wants_reasoning is not False or bool(form.syntax.header)
    tools = options.checked_tools
    unread_calls = form.unread_calls if tools.allowed else None
    if tools.needs_grammar and not form.can_enforce:
        reason = unread_calls or "the response template describes other calls than the chat template shows"
        raise ValueError(f"tool_choice and strict tools cannot be enforced: {reason}")
    return AnswerPlan(
        form=form,
        tools=Tools() if unread_calls else tools,
        unread_calls=unread_calls,
        opening=opening,
        is_reasoning=is_reasoning,
        lacks_header=not opening and not text.endswith(form.syntax.header),
        may_reason=is_allowed and not is_past_reasoning,
        wants_reasoning=options.has_thinking_budget if options.wants_reasoning is None else options.wants_reasoning,
    )


def _shielded_text(form: ChatFormat, shield: Shield, messages: Sequence[Message], options: ChatOptions) -> str:
    listed = [tool for tool in options.checked_tools.offered if not tool.is_deferred]
    tools = [tool.given if form.shows_bare_tools else tool.complete for tool in listed]
    tools += options.checked_tools.built_in
    variables = _variables(form.source, options)
    sanitizes = options.sanitize_control_tokens
    check_arguments(messages)
    try:
        messages = shielding.hidden(
            form, shield, messages, sanitizes=sanitizes, continues=options.continue_final_message
        )
        tags = form.controls.names if sanitizes else ()
        tools = shield.hide_keys(tools, tags, hides_names=form.drops_keyword_parameters)
        if sanitizes:
            tools, variables = shield.hide(tools, form.controls), shield.hide(variables, form.controls)
    except RecursionError as error:
        raise ValueError("messages, tools or chat_template_kwargs are nested too deeply") from error
    template = functools.partial(
        form.apply,
        add_generation_prompt=options.add_generation_prompt,
        continue_final_message=options.continue_final_message,
        tools=tools if tools and form.takes_tools else None,
        **variables,
    )
    if options.pins_instructions and any(message.role in INSTRUCTIONS for message in messages[1:]):
        messages = repairs.with_pinned_instructions(messages, form.moved_roles)
    preambles = Preambles(form.syntax)
    arranged = history.arranged(form, preambles.taken_from(messages) if form.lacks_preambles else messages, tools)
    text = preambles.put_into(render(template, arranged, prefers_parts=form.prefers_parts))
    if options.reasoning_effort == "none" and form.syntax.reasoning and form.template.open_reasoning(text):
        text += form.syntax.reasoning.close * (not options.wants_reasoning)  # This template has no switch.
    return text


def chat_prompt(form: ChatFormat, messages: Sequence[Message], options: ChatOptions) -> ChatPrompt:
    shield = Shield()

    def texts() -> tuple[str, str | None]:
        text = _shielded_text(form, shield, messages, options)
        return text, shield.with_marks(text, form.control_pattern) if options.sanitize_control_tokens else None

    text, marked_text = metered(texts)
    plan = _plan(form, shield, text, messages[-1], options)
    is_unasked = options.wants_reasoning is None and not options.continue_final_message
    if is_unasked and plan.is_reasoning and plan.is_format_alone(has_format=options.has_format):
        # Or the content would stand within the reasoning that the template has opened.
        return chat_prompt(form, messages, replace(options, reasoning_effort="none"))
    return ChatPrompt(shield.restored(text), marked_text, plan)
