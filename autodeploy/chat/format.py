"""All that is learnt from one chat template, once: what it renders, and how its model's answers are read."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from autodeploy.chat import known
from autodeploy.chat.control_tokens import control_tokens, pattern_of
from autodeploy.chat.derivation import PROBE_TOOLS, TAG, TYPED_CALL, Prober, calling
from autodeploy.chat.messages import Json, Message
from autodeploy.chat.parser import AnswerParser
from autodeploy.chat.rendering import knows_role
from autodeploy.chat.response_template import ResponseTemplate, check_template, template_for
from autodeploy.chat.shield import Markers
from autodeploy.chat.syntax import PROBE_ID, CallSyntax, Syntax
from autodeploy.chat.tools import Tools


def _reads_back(template: ResponseTemplate, text: str, functions: Sequence[Json]) -> bool:
    if not template.calls:
        return False
    parser = AnswerParser(template, Tools.checked(PROBE_TOOLS, None, None), (), (), "")
    parser.add_text(text)
    parser.finish(is_cut=False)
    found = [
        part.call and {"name": part.call.name, "arguments": json.loads(part.call.arguments)} for part in parser.parts
    ]
    return found == list(functions)


def _texts(syntax: Syntax) -> list[str]:
    calls = vars(syntax.calls).values() if syntax.calls else ()
    return [text for text in (*(syntax.reasoning or ()), syntax.content_open, *calls) if isinstance(text, str)]


class ChatFormat:
    """`spec` is the response template that the user gave or the model ships, and is preferred to a derived one."""

    def __init__(self, tokenizer: Any, source: str, spec: Json | None, *, prefers_parts: bool) -> None:
        self.source = source
        self.prefers_parts = prefers_parts
        self.apply: Callable[..., str] = functools.partial(
            tokenizer.apply_chat_template, tokenize=False, chat_template=source
        )
        prober = Prober(self.apply, source, prefers_parts=prefers_parts)
        reasoning, self.reasoning_key = prober.reasoning()
        self.shows_tools = prober.shows_tools()
        self.shows_bare_tools = prober.shows_bare_tools()
        self.shows_calls = prober.shows_calls()
        self.shows_reasoning_beside_content = prober.shows_reasoning_beside_content(self.reasoning_key or "reasoning")
        self.shows_text_beside_calls = prober.shows_text_beside_calls()
        self.keeps_text_beside_calls = self.shows_text_beside_calls and not prober.drops_text_beside_answered_calls()
        self.drops_keyword_parameters = prober.drops_keyword_parameters()
        self.trims_parts = prober.trims_parts()
        self._problem = ""
        self.syntax, self.template = self._derived(prober, Syntax(reasoning=reasoning))
        if spec is not None:
            self.template = ResponseTemplate(spec)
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
        written = "\n".join(_texts(self.syntax))
        self.grammar_ids = {text: index for text, index in self.control_ids.items() if text in written}

    @functools.cached_property
    def shows_results(self) -> bool:
        """Whether it has a way of its own to show a tool's result."""
        before = [
            Message.of("user", "Hi"),
            calling([TYPED_CALL]) if self.shows_calls else Message.of("assistant", "Hi"),
        ]
        return knows_role(self.apply, before, "tool", prefers_parts=self.prefers_parts)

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

    def _derived(self, prober: Prober, without_calls: Syntax) -> tuple[Syntax, ResponseTemplate]:
        def with_calls(calls: CallSyntax) -> tuple[Syntax, ResponseTemplate]:
            syntax = Syntax(reasoning=without_calls.reasoning, calls=calls)
            return syntax, ResponseTemplate(template_for(syntax), calls)

        if not self.shows_calls:
            return with_calls(known.GENERIC_CALLS)
        written = prober.written([TYPED_CALL], without_calls.reasoning)
        harmony = ResponseTemplate(known.HARMONY_TEMPLATE)
        if _reads_back(harmony, " " + written, [TYPED_CALL]):
            return known.HARMONY, harmony
        try:
            calls = prober.calls(without_calls.reasoning)
            syntax, template = with_calls(calls)
            functions = [TYPED_CALL] * (2 if calls.is_parallel else 1)
            if _reads_back(
                template, prober.written(functions, syntax.reasoning).replace(PROBE_ID, "another00"), functions
            ):
                return syntax, template
            self._problem = "a call that the chat template renders is not parsed back the same"
        except ValueError as error:
            self._problem = f"the chat template's form is not known, as {error}"
        return without_calls, ResponseTemplate(template_for(without_calls))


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
