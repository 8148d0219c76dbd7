"""Reads arguments that stand in tags as bare text, and writes them as JSON, as they come."""

import contextlib
import json

import regex

from autodeploy.chat.calls.casting import Expected
from autodeploy.chat.calls.cursor import CUT, END, SPELLED, Cursor, Match, Pattern, Reading
from autodeploy.chat.calls.literals import LiteralReader, Members, Output, alternatives, escaped, whole_literal
from autodeploy.chat.response_template import loose
from autodeploy.chat.syntax import CDATA_CLOSE, CDATA_OPEN, CallSyntax, Style

_SHORT = 64  # A longer value is told to be text or not by its start, so that it need not be waited for.
_NUMERAL = regex.compile(r"[\s\d.eE+-]*")
_CONTAINERS = {"[": "array", "{": "object"}


def _as_json(text: str, expected: Expected) -> str:
    """A bare value, in its schema's type. One that Python cannot hold, such as 1e999, is kept as it was written."""
    text = text.replace(SPELLED, "")
    if not isinstance(value := expected.cast(text), str):
        with contextlib.suppress(ValueError):
            return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    if (literal := whole_literal(text, Style.TAGGED)) and not (isinstance(value, str) and expected.allows("string")):
        is_number = _NUMERAL.fullmatch(literal) and expected.allows("number")
        is_integer = literal.lstrip("-").isdigit() and expected.allows("integer")
        if is_number or is_integer or _is_allowed_container(literal, expected):
            return literal
    return f'"{escaped(text)}"'


def _is_allowed_container(start: str, expected: Expected) -> bool:
    first = start.lstrip()[:1]
    return first in _CONTAINERS and expected.allows(_CONTAINERS[first])


class TagReader:
    """For one call. `next_call` and `closer` are the patterns of a call's two ends.

    If a grammar has held the call, all that it allows is read. Otherwise a value that holds the start of another
    argument or call has probably lost its closing tag, and is malformed.
    """

    def __init__(
        self,
        cursor: Cursor,
        output: Output,
        syntax: CallSyntax,
        expected: Expected,
        next_call: str,
        closer: str,
        *,
        is_held: bool,
    ) -> None:
        self._cursor = cursor
        self._output = output
        self._syntax = syntax
        self._expected = expected
        self._is_held = is_held
        key_closes = {syntax.key_close, *syntax.typed_key_closes.values()}
        self._key_open = loose(syntax.key_open)
        self._key_close = "|".join(sorted(map(loose, key_closes)))
        self._string_key_close = regex.compile(loose(syntax.key_close))
        self._separator = regex.compile(loose(syntax.separator))
        self._any_head = self._head("[^<>\n/][^<>\n]*?")
        self._nested_close = regex.compile(loose(syntax.value_close))
        self._padding = syntax.key_close.removeprefix(syntax.key_close.rstrip())
        following = rf"(?=\s*(?:{loose(syntax.separator)}\s*{self._key_open}|{closer or next_call}|{END}))"
        self._value_close = loose(syntax.value_close) + ("" if syntax.item_key else following)
        another = f"{self._key_open}(?:{alternatives(expected.keys)})(?:{self._key_close})|{next_call}|"
        self._wrong = ("" if is_held else another) + f"[{END}{CUT}]"

    def arguments(self) -> Reading[None]:
        self._output.write("{")
        yield from self._members(self._expected, (yield from self._next_head(self._expected)), is_list=False)
        self._output.write("}")

    def _head(self, keys: str) -> Pattern:
        return regex.compile(f"{self._key_open}(?P<key>{keys})(?P<close>{self._key_close})")

    def _next_head(self, expected: Expected) -> Reading[Match | None]:
        """A key that the schema names may have any characters."""
        cursor = self._cursor
        if not self._syntax.item_key:
            yield from cursor.skip_space()
        if self._syntax.separator.strip() and (yield from cursor.match(self._separator)):
            yield from cursor.skip_space()
        return (yield from cursor.match(self._head(alternatives(expected.keys)))) or (
            yield from cursor.match(self._any_head)
        )

    def _members(self, expected: Expected, head: Match | None, *, is_list: bool) -> Reading[None]:
        members = Members(self._output.write)
        while head:
            members.add(None if is_list else head["key"])
            if members.has_repeated_key and not self._is_held:
                raise ValueError("an argument is given twice")
            yield from self._value(expected.of_item() if is_list else expected.of_property(head["key"]), head)
            yield from self._cursor.skip_space()
            head = yield from self._next_head(expected)

    def _value(self, expected: Expected, head: Match) -> Reading[None]:
        cursor, syntax = self._cursor, self._syntax
        if syntax.item_key and (yield from self._nested(expected)):
            return
        yield from cursor.accept(self._padding)
        is_cdata = syntax.has_cdata and (yield from cursor.accept(CDATA_OPEN))
        padding = CDATA_CLOSE if is_cdata else syntax.value_close.removesuffix(syntax.value_close.lstrip())
        ending = regex.compile(f"(?:{regex.escape(padding)})?{self._value_close}|(?P<wrong>{self._wrong})")
        is_marked_text = bool(syntax.typed_key_closes and self._string_key_close.fullmatch(head["close"]))
        is_text = is_cdata or is_marked_text
        start = cursor.at
        text, is_over = yield from self._text(ending, _SHORT)
        if len(text) > _SHORT and not is_text:
            may_be_text = expected.allows("string") and not self._syntax.typed_key_closes
            may_be_container = _is_allowed_container(text[:_SHORT], expected)
            if may_be_container and not may_be_text:
                return (yield from self._long_container(expected, ending, start))
            is_text = may_be_text and not (may_be_container or _NUMERAL.fullmatch(text[:_SHORT]))
        if is_text:
            self._output.write(f'"{escaped(text)}')
            while not is_over:
                text, is_over = yield from self._text(ending, 0)
                self._output.write(escaped(text))
            self._output.write('"')
        else:
            text += "" if is_over else (yield from self._text(ending))[0]
            self._output.write(self._bare(text, expected))

    def _bare(self, text: str, expected: Expected) -> str:
        if self._syntax.item_key and not text and not expected.allows("string"):
            return "[]" if expected.allows("array") else "{}" if expected.allows("object") else "null"
        literal = whole_literal(text, Style.TAGGED) if self._syntax.typed_key_closes else None
        return literal or _as_json(text, expected)

    def _text(self, ending: Pattern, enough: float = float("inf")) -> Reading[tuple[str, bool]]:
        """More than `enough` of a value or else all its rest, and whether that ends it."""
        text = ""
        while len(text) <= enough:
            stretch, found = yield from self._cursor.next_stretch(ending)
            text += stretch
            if found and found["wrong"]:
                raise ValueError("an argument is not closed")
            if found:
                return text, True
        return text, False

    def _long_container(self, expected: Expected, ending: Pattern, start: int) -> Reading[None]:
        """It is written as it comes, and taken back if it proves to be only text."""
        cursor, num_written = self._cursor, len(self._output.text)
        cursor.at = start
        with contextlib.suppress(ValueError):
            yield from LiteralReader(cursor, Style.TAGGED).value(self._output.write)
            if not (yield from self._text(ending))[0].strip():
                return
        cursor.at = start
        self._output.text = self._output.text[:num_written]
        self._output.write(_as_json((yield from self._text(ending))[0], expected))

    def _nested(self, expected: Expected) -> Reading[bool]:
        """Reads a list or an object whose members are tags in their turn, if one starts here."""
        if not (expected.allows("array") or expected.allows("object")):
            return False
        if not (head := (yield from self._next_head(expected))):
            return False
        is_list = head["key"] == self._syntax.item_key and expected.allows("array")
        self._output.write("[" if is_list else "{")
        yield from self._members(expected, head, is_list=is_list)
        if not (yield from self._cursor.match(self._nested_close)):
            raise ValueError("an argument is not closed")
        self._output.write("]" if is_list else "}")
        return True
