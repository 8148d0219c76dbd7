"""The grammar of a whole answer: any reasoning, and then the calls or the content that the request demands."""

import itertools
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from autodeploy.base.errors import summary
from autodeploy.chat.argument_grammar import ArgumentGrammar
from autodeploy.chat.lark import ANY_TEXT, Lark
from autodeploy.chat.syntax import CallSyntax, Style, Syntax
from autodeploy.chat.tools import Tool, Tools
from autodeploy.grammar import check_lark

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
            self._check_calls()
        lark = Lark(self.control_ids)
        start = f"{self._reasoning(lark)} {lark.rule(self._answer(lark, has_format=content_grammar is not None))}"
        grammars = [{"lark_grammar": lark.text(start)}]
        if content_grammar:
            first, *rest = json.loads(content_grammar)["grammars"]
            grammars += [first | {"name": "content"}, *rest]
        return json.dumps({"grammars": grammars})

    def _check_calls(self) -> None:
        """The helper process has no control tokens, so it is given the calls with their markers as text.

        It also gets each strict schema whole, and refuses one that contradicts itself or has an ambiguous `oneOf`.
        """
        lark = Lark({})
        calls = self._calls(lark, lark.literal(self._call_syntax.opener))
        strict = (tool for tool in self.tools.allowed if tool.is_strict and self._call_syntax.style is not Style.JSON)
        schemas = [
            ArgumentGrammar(lark, self._call_syntax, tool.parameters, is_strict=True).as_json() for tool in strict
        ]
        check_lark(
            "tools", lark.text(" | ".join([calls, *(f'"{number}:" {schema}' for number, schema in enumerate(schemas))]))
        )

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
        return rest if self.is_reasoning else f"({lark.opening(markers.open)} {rest})?"

    def _answer(self, lark: Lark, *, has_format: bool) -> str:
        content_open = lark.literal(self.syntax.content_open)
        if not self.tools.offered:
            return f"{content_open} @content"
        opener = self._call_syntax.opener
        # A call without a marker, or beside content that has one, can only be the start of the answer.
        has_marker = opener.strip("[ \n")[:1] not in ("", "{")
        follows_text = has_marker and not (has_format or self.syntax.content_open)
        text = (
            lark.text_without(opener) if follows_text else lark.terminal(ANY_TEXT if has_marker else _NO_BRACKET_FIRST)
        )
        content = f"{content_open} {'@content' if has_format else text}"
        if not self.tools.allowed:
            return content
        if self.tools.is_forced:
            return self._calls(lark, lark.literal(opener))
        return f"{content} | {self._calls(lark, lark.text_until(opener) if follows_text else lark.opening(opener))}"

    def _calls(self, lark: Lark, opening: str) -> str:
        """`opening` matches up to the first call's name."""
        syntax = self._call_syntax
        call = lark.rule(" | ".join(self._call(lark, tool) for tool in self.tools.allowed))
        more = ""
        if self.tools.is_parallel and syntax.is_parallel:
            more = f"({lark.literal(syntax.between + syntax.call_open)} {call})*"
        return f"{opening} {call} {more} {self._until_stop(lark, syntax.section_close)}"

    def _call(self, lark: Lark, tool: Tool) -> str:
        syntax = self._call_syntax
        parameters = tool.parameters if self.tools.is_forced or tool.is_strict else {}
        try:
            arguments = ArgumentGrammar(lark, syntax, parameters, is_strict=tool.is_strict).expression()
        except (
            ValueError,
            TypeError,
            AttributeError,
            KeyError,
            RecursionError,
        ) as error:  # A schema may hold anything.
            raise ValueError(
                f"tools: the parameters of {tool.name!r} are invalid or unsupported: {summary(error)}"
            ) from error
        return f"{lark.literal(tool.name + syntax.name_close)} {arguments} {self._until_stop(lark, syntax.call_close)}"

    def _until_stop(self, lark: Lark, text: str) -> str:
        return lark.literal("".join(itertools.takewhile(lambda piece: piece not in self.stops, lark.pieces(text))))
