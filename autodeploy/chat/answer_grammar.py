"""The grammar of a whole answer: any reasoning, and then the calls or the content that the request demands."""

import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from autodeploy.base.errors import summary
from autodeploy.chat.argument_grammar import ArgumentGrammar
from autodeploy.chat.lark import Lark
from autodeploy.chat.syntax import CallSyntax, Style, Syntax
from autodeploy.chat.tools import Tool, Tools
from autodeploy.grammar import MAX_CHARACTERS, check_lark

_MAX_SCHEMA_CHARACTERS = 4 * MAX_CHARACTERS
_FROM_A_SCHEMA = ValueError, TypeError, AttributeError, KeyError, RecursionError  # It may hold anything.
_BLANK_LINES = r"/\n{1,3}/"
_NO_BRACKET_FIRST = r"/\s*([^\s{\[](?s:.*))?/"


@dataclass(frozen=True, kw_only=True)
class AnswerGrammar:
    """`stops` are the texts of the control tokens that end an answer. The engine adds those after a whole match."""

    syntax: Syntax
    tools: Tools
    control_ids: Mapping[str, int]
    stops: Collection[str]
    is_reasoning: bool  # The prompt has opened it.
    may_reason: bool
    lacks_header: bool

    def compiled(self, content_grammar: str | None) -> str:
        """llguidance's form. `content_grammar` is what the content must follow, if the model writes any."""
        if self.tools.allowed:
            self._check_size()
            self._check_calls(self.tools.allowed)
        lark = Lark(self.control_ids)
        header = lark.literal(self.syntax.header) if self.lacks_header else ""
        answer = lark.rule(self._answer(lark, has_format=content_grammar is not None))
        start = f"{header} {self._reasoning(lark)} {answer}"
        grammars = [{"lark_grammar": lark.text(start)}]
        if content_grammar:
            first, *rest = json.loads(content_grammar)["grammars"]
            grammars += [first | {"name": "content"}, *rest]
        return json.dumps({"grammars": grammars})

    def _check_size(self) -> None:
        size = sum(len(json.dumps([tool.parameters, tool.input_grammar])) for tool in self.tools.enforced)
        if size > _MAX_SCHEMA_CHARACTERS:
            raise ValueError(
                f"tools that are forced or strict have schemas of {size:,} characters, and the limit is "
                f"{_MAX_SCHEMA_CHARACTERS:,}"
            )

    def _check_calls(self, tools: Sequence[Tool]) -> None:
        """The helper process has no control tokens, so it is given the calls with their markers as text.

        It also gets each strict schema whole, and refuses one that contradicts itself or has an ambiguous `oneOf`.
        Many tools are given in parts, since the limit on a grammar's size is meant for what a user writes.
        """
        lark = Lark({})
        strict = (tool for tool in tools if tool.is_strict and self._call_syntax.style is not Style.JSON)
        schemas = [
            ArgumentGrammar(lark, self._call_syntax, tool.parameters, is_strict=True).as_json() for tool in strict
        ]
        calls = [self._call(lark, tool) for tool in tools]
        rules = lark.text(" | ".join(f'"{number}:" {each}' for number, each in enumerate([*calls, *schemas])))
        if len(rules) <= MAX_CHARACTERS or len(tools) == 1:
            return check_lark("tools" if tools[1:] else f"tools: the grammar made for {tools[0].name!r}", rules)
        self._check_calls(tools[: len(tools) // 2])
        self._check_calls(tools[len(tools) // 2 :])

    @property
    def _call_syntax(self) -> CallSyntax:
        assert self.syntax.calls
        return self.syntax.calls

    def _reasoning(self, lark: Lark) -> str:
        if not (markers := self.syntax.reasoning) or not (self.is_reasoning or self.may_reason):
            return ""
        rest = lark.text_until(markers.close)
        if self.tools.is_forced or not self.tools.needs_grammar:  # Otherwise free text follows, and may start so.
            rest += f" {lark.terminal(_BLANK_LINES)}?"
        if self.is_reasoning:
            return rest
        opening = lark.literal(markers.open) if self.syntax.header else lark.opening(markers.open, _BLANK_LINES)
        return f"({opening} {rest})?"

    def _answer(self, lark: Lark, *, has_format: bool) -> str:
        syntax = self.syntax
        if not self.tools.offered:
            return self._content(lark, "@content")
        calls = self._call_syntax
        if self.tools.is_forced:
            return self._calls(lark, lark.literal(self._shared_opener))
        if has_format:
            text, opening = "@content", lark.opening(self._shared_opener)
        elif syntax.content_open:  # Calls may follow content, once that is closed.
            text = lark.text_without(ending := syntax.content_close + syntax.header)
            preamble = f"{lark.literal(syntax.preamble_open or syntax.content_open)} {lark.text_until(ending)}"
            opening = f"({preamble})? {lark.literal(self._shared_opener)}"
        elif calls.marker:
            text, opening = lark.text_without(calls.opener), lark.text_until(calls.opener)
        else:  # A call without a marker can only be the start of the answer.
            text, opening = lark.terminal(_NO_BRACKET_FIRST), lark.opening(calls.opener)
        content = self._content(lark, text)
        return f"{content} | {self._calls(lark, opening)}" if self.tools.allowed else content

    def _content(self, lark: Lark, text: str) -> str:
        closer = f"({self._until_stop(lark, self.syntax.content_close)})?" if self.syntax.content_close else ""
        return f"{lark.literal(self.syntax.content_open)} {text} {closer}"

    @property
    def _shared_opener(self) -> str:
        """What comes before any first call. Among messages, the lexer must see each opener whole, with its name."""
        return self._call_syntax.section_open if self.syntax.header else self._call_syntax.opener

    def _calls(self, lark: Lark, opening: str) -> str:
        """`opening` matches up to the end of the `_shared_opener`."""
        syntax = self._call_syntax
        call = lark.rule(" | ".join(self._call(lark, tool) for tool in self.tools.allowed))
        more = ""
        if self.tools.is_parallel and syntax.is_parallel:
            more = f"({lark.literal(syntax.between + ('' if self.syntax.header else syntax.call_open))} {call})*"
            if syntax.between.isspace() and not syntax.section_close:  # Or a line break would force another call.
                more += f" {lark.literal(syntax.between)}?"
        return f"{opening} {call} {more} {self._until_stop(lark, syntax.section_close)}"

    def _call(self, lark: Lark, tool: Tool) -> str:
        syntax = self._call_syntax
        parameters = tool.parameters if self.tools.is_forced or tool.is_strict else {}
        try:
            grammar = ArgumentGrammar(lark, syntax, parameters, is_strict=tool.is_strict)
            arguments = grammar.custom_input(tool.input_grammar) if tool.input_grammar else grammar.expression()
        except _FROM_A_SCHEMA as error:
            raise ValueError(
                f"tools: the parameters of {tool.name!r} are invalid or unsupported: {summary(error)}"
            ) from error
        head = (syntax.call_open if self.syntax.header else "") + syntax.head(tool.name)
        return f"{lark.literal(head)} {arguments} {self._until_stop(lark, syntax.call_close)}"

    def _until_stop(self, lark: Lark, text: str) -> str:
        return lark.literal("".join(itertools.takewhile(lambda piece: piece not in self.stops, lark.pieces(text))))
