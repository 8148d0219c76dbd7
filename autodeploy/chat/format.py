"""All that is learnt from one chat template, once: what it renders, and how its model's answers are read."""

import dataclasses
import functools
import itertools
import json
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from autodeploy.chat import known, repairs
from autodeploy.chat.control_tokens import control_tokens, pattern_of
from autodeploy.chat.derivation import PROBE_TOOLS, TYPED_CALL, Prober, calling
from autodeploy.chat.messages import INSTRUCTIONS, Json, Message
from autodeploy.chat.parser import AnswerParser
from autodeploy.chat.rendering import knows_role, render, render_as_is
from autodeploy.chat.response_template import ResponseTemplate, check_template, template_for
from autodeploy.chat.shield import Markers
from autodeploy.chat.syntax import PROBE_ID, TAG, CallSyntax, Reasoning, Syntax
from autodeploy.chat.tools import Tools


def _parts(template: ResponseTemplate, text: str) -> list[Json | None]:
    """The calls that are read from a text, with `None` for any other part."""
    parser = AnswerParser(template, Tools.checked(PROBE_TOOLS, None, None), (), (), "")
    parser.add_text(text)
    parser.finish(is_cut=False)
    calls = (part.call for part in parser.parts)
    return [{"name": call.name, "arguments": json.loads(call.arguments)} if call else None for call in calls]


def _reads_back(template: ResponseTemplate, text: str, functions: Sequence[Json]) -> bool:
    return bool(template.calls) and _parts(template, text) == list(functions)


def _derived_template(syntax: Syntax) -> ResponseTemplate:
    spec = known.HARMONY_TEMPLATE if syntax is known.HARMONY else template_for(syntax)
    return ResponseTemplate(spec, syntax.calls, is_derived=True)


def _with_reasoning_fields(apply: Callable[..., str], messages: list[Json], **options: Any) -> str:
    filled = [{"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in messages]
    return apply(filled, **options)


def _with_older_variables(apply: Callable[..., str], messages: list[Json], **options: Any) -> str:
    """Templates from before `tools` was agreed on take them as JSON text, and the date from their caller."""
    functions = json.dumps(options.get("tools") or [], ensure_ascii=False, indent=2)
    return apply(messages, **{"functions": functions, "datetime": time.strftime("%b %d %Y")} | options)


def _with_naming_ids(apply: Callable[..., str], messages: list[Json], **options: Any) -> str:
    """Calls are counted through the conversation. A result without a known id answers the next call."""
    indices = itertools.count()
    renamed = []
    unanswered: dict[str, Any] = {}  # The client's ids, by the new ones.
    for message in messages:
        changed: Json = {}
        if calls := message.get("tool_calls"):
            ids = [known.NAMING_ID.format(name=call["function"].get("name"), index=next(indices)) for call in calls]
            unanswered = {new: call.get("id") for new, call in zip(ids, calls, strict=True)}
            changed["tool_calls"] = [call | {"id": new} for new, call in zip(ids, calls, strict=True)]
        elif message["role"] == "tool" and unanswered:
            matching = (new for new, given in unanswered.items() if given == message.get("tool_call_id"))
            changed["tool_call_id"] = next(matching, next(iter(unanswered)))
            del unanswered[changed["tool_call_id"]]
        renamed.append(message | changed)
    return apply(renamed, **options)


def _satisfied(apply: Callable[..., str], new_prober: Callable[[Callable[..., str]], Prober]) -> Callable[..., str]:
    """With what the template cannot do without, so that its probes can tell something."""
    if not new_prober(apply).renders and new_prober(older := functools.partial(_with_older_variables, apply)).renders:
        apply = older
    if new_prober(apply).shows_id_for_name(known.CALLS_NAMED_BY_ID):
        apply = functools.partial(_with_naming_ids, apply)
    return functools.partial(_with_reasoning_fields, apply) if new_prober(apply).needs_reasoning() else apply


class ChatFormat:
    """`spec` is the response template that the user gave or the model ships, and is preferred to a derived one."""

    def __init__(self, tokenizer: Any, source: str, spec: Json | None, *, prefers_parts: bool) -> None:
        self.source = source
        self.prefers_parts = prefers_parts
        new_prober = functools.partial(Prober, source=source, prefers_parts=prefers_parts)
        self.apply = _satisfied(
            functools.partial(tokenizer.apply_chat_template, tokenize=False, chat_template=source), new_prober
        )
        prober = self._prober = new_prober(self.apply)
        reasoning, self.reasoning_key, self.reasoning_ends_line = prober.reasoning()
        self.takes_tools = prober.takes_tools
        self.shows_tools = prober.shows_tools()
        self.shows_bare_tools = prober.shows_bare_tools()
        self.shows_calls = prober.shows_calls()
        self.shows_reasoning_beside_content = prober.shows_reasoning_beside_content(self.reasoning_key or "reasoning")
        self.shows_text_beside_calls = prober.shows_text_beside_calls()
        self.keeps_text_beside_calls = self.shows_text_beside_calls and not prober.drops_text_beside_answered_calls()
        self.drops_keyword_parameters = prober.drops_keyword_parameters()
        self.trims_parts = prober.trims_parts()
        self._problem = ""
        if self.shows_calls:
            self.syntax = self._shown_syntax(reasoning)
        else:
            self.syntax = Syntax(reasoning=reasoning, calls=self._unshown_calls(tokenizer))
        self.template = self.derived_template = _derived_template(self.syntax)
        if spec is not None:
            self.template = ResponseTemplate(spec)
            if self.can_enforce:  # Then the syntax can show a long call as it comes.
                self.template = ResponseTemplate(spec, self.syntax.calls)
        self.lacks_preambles = bool(self.syntax.preamble_open) and not prober.shows_preamble(self.syntax.preamble_open)
        # A template that lists tools leaves their form to the model, which may not know the generic one.
        is_generic = self.syntax.calls is known.GENERIC_CALLS and self.can_enforce
        self.describes_calls = self.shows_tools and (not is_generic or prober.asks_for(known.GENERIC_CALLS))
        self.reasoning = self.syntax.reasoning if spec is None else self._reasoning_in_spec()
        self.opens_reasoning = bool(self.template.open_reasoning(prober.thinking_prompt()))

        markers = self.template.marker_text
        generic = "" if self.shows_calls else known.GENERIC_RESULT
        self.control_ids = control_tokens(tokenizer, "\n".join((source, markers, generic)))
        self.markers = {index: text for text, index in self.control_ids.items() if text in markers}
        reasoning_tags = set(re.findall(TAG, "".join(self.syntax.reasoning or ())))
        self.reasoning_markers = Markers(reasoning_tags)
        self.controls = Markers({*self.control_ids, *reasoning_tags})
        self.control_pattern = pattern_of(self.control_ids)
        self.marker_pattern = pattern_of({*self.markers.values(), *reasoning_tags})
        self.call_marker_pattern = pattern_of(set(self.markers.values()) - reasoning_tags)
        written = "\n".join(self.syntax.texts)
        self.grammar_ids = {text: index for text, index in self.control_ids.items() if text in written}

    @functools.cached_property
    def shows_results(self) -> bool:
        """Whether it has a way of its own to show a tool's result."""
        if self.syntax.calls in known.UNSHOWN_CALLS:
            return self._prober.shows_result()
        before = [
            Message.of("user", "Hi"),
            calling([TYPED_CALL]) if self.shows_calls else Message.of("assistant", "Hi"),
        ]
        return knows_role(self.apply, before, "tool", prefers_parts=self.prefers_parts)

    @functools.cached_property
    def takes_any_call_id(self) -> bool:
        return repairs.takes_any_call_id(functools.partial(render_as_is, self.apply, prefers_parts=self.prefers_parts))

    @functools.cached_property
    def moved_roles(self) -> list[str]:
        """The roles of instructions that change the start of the prompt, wherever they stand."""
        rendered = functools.partial(render, self.apply, prefers_parts=self.prefers_parts)
        return [role for role in INSTRUCTIONS if not repairs.keeps_place(rendered, role)]

    @property
    def unread_calls(self) -> str | None:
        """Why the model's calls cannot be read, if they cannot."""
        if self.template.calls:
            return None
        reason = self._problem or "its response template has no tool_calls"
        return (
            f"this model's calls cannot be read: {reason}. Describe them in a response_template (--response-template)"
        )

    @functools.cached_property
    def can_enforce(self) -> bool:
        """A grammar comes from the syntax, so the spec must read what that writes."""
        calls = self.syntax.calls
        return calls is not None and _reads_back(self.template, calls.write([TYPED_CALL]), [TYPED_CALL])

    def _reasoning_in_spec(self) -> Reasoning | None:
        """The chat template's markers if they start as the spec's do, since they may hold more of what follows."""
        given, derived = self.template.literal_reasoning, self.syntax.reasoning
        is_same = (
            given and derived and derived.open == given.open.strip() and derived.close.startswith(given.close.strip())
        )
        return derived if is_same else given or derived

    def _unshown_calls(self, tokenizer: Any) -> CallSyntax:
        """The model's own form if its markers give that away, or else the generic one, which the prompt asks for."""
        tokens = {token.content for token in tokenizer.added_tokens_decoder.values()}
        for calls in known.UNSHOWN_CALLS if self.shows_tools and not self._prober.asks_for(known.GENERIC_CALLS) else ():
            if all(tag in self.source or tag in tokens for tag in re.findall(TAG, "".join(calls.texts))):
                return calls
        return known.GENERIC_CALLS

    def _shown_syntax(self, reasoning: Reasoning | None) -> Syntax:
        """It has no calls if those that the template renders are not read back."""
        prober = self._prober
        turn = prober.turn_of_calls([TYPED_CALL])
        for syntax in (known.HARMONY, *known.SHOWN):
            if syntax.header in turn and list(filter(None, _parts(_derived_template(syntax), turn))) == [TYPED_CALL]:
                return syntax
        content_open, content_close = prober.around_content(reasoning)
        without_calls = Syntax(reasoning=reasoning, content_open=content_open, content_close=content_close)
        try:
            calls = prober.calls(reasoning)
        except ValueError as error:
            self._problem = f"the chat template's form is not known, as {error}"
            return without_calls
        syntax = dataclasses.replace(without_calls, calls=calls)
        functions = [TYPED_CALL] * (2 if calls.is_parallel else 1)
        written = prober.written(functions, reasoning).replace(PROBE_ID, "another00")
        if _reads_back(_derived_template(syntax), written, functions):
            return syntax
        self._problem = "a call that the chat template renders is not parsed back the same"
        return without_calls


class ChatFormats:
    """The formats of the templates that one tokenizer has lately been used with."""

    def __init__(self, tokenizer: Any, *, prefers_parts: bool) -> None:
        self._tokenizer = tokenizer
        self._learnt = functools.lru_cache(16)(
            lambda source, spec: ChatFormat(tokenizer, source, json.loads(spec), prefers_parts=prefers_parts)
        )

    @property
    def has_template(self) -> bool:
        return bool(getattr(self._tokenizer, "chat_template", None))

    def of(self, template: str | None, spec: Json | None, *, has_tools: bool) -> ChatFormat:
        """`template` is a template's text, or the name of one of the tokenizer's. `None` takes the model's own."""
        if not (template or self.has_template):
            raise ValueError("this model's tokenizer has no chat template: pass chat_template, or use generate()")
        source = self._tokenizer.get_chat_template(template or None, [] if has_tools else None)
        if spec is None:
            spec = getattr(self._tokenizer, "response_template", None)
        if spec is not None:
            check_template(spec)
        return self._learnt(source, json.dumps(spec))
