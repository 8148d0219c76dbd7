"""Reads a value in JSON, in Python or in braces with a quote token, and writes it as `json.dumps` would, as it comes.

No value is built. So it takes all that a grammar allows, such as 1e999 or any depth of nesting.
"""

import contextlib
import json
import math
import unicodedata
from collections.abc import Callable, Iterable
from typing import NamedTuple

import regex

from autodeploy.chat.calls.cursor import CUT, END, SPELLED, Cursor, Pattern, Reading
from autodeploy.chat.syntax import Style

Write = Callable[[str], None]

_WORD = regex.compile(r"[\w.+-]+")
_NUMBER = regex.compile(r"-?(?:0|[1-9][0-9]*)(?P<fraction>(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_CLOSERS = {"[": "]", "{": "}"}
_PYTHON_CLOSERS = _CLOSERS | {"(": ")"}
_TUPLE_AS_LIST = str.maketrans("()", "[]")
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\", "/": "/"}
_EITHER_ESCAPES = _ESCAPES | {"'": "'", "a": "\a", "v": "\v", "\n": ""}
_STYLE_ESCAPES = {Style.TAGGED: _EITHER_ESCAPES, Style.PYTHON: _EITHER_ESCAPES | {"/": "\\/"}}
_HEX = "[0-9a-fA-F]"
_SURROGATES = regex.compile(rf"u([dD][89abAB]{_HEX}{{2}})\\u([dD][c-fC-F]{_HEX}{{2}})")
_CODE = regex.compile(rf"u{_HEX}{{4}}")
_PYTHON_CODE = regex.compile(rf"x{_HEX}{{2}}|u{_HEX}{{4}}|U00(?:0{_HEX}|10){_HEX}{{4}}")
_PLAIN_JSON = regex.compile(rf'[^"\\\x00-\x1f{END}{CUT}]*')
_PLAIN_PYTHON = regex.compile(rf"""[^"'\\{END}{CUT}]*""")
_BARE_KEY = regex.compile(r"([^{}\[\]\n]+?)\s*:(?=\s*(?:[<\[{\"0-9-]|true|false|null|None))")


def escaped(text: str) -> str:
    """As it stands within a JSON string."""
    return json.dumps(text.replace(SPELLED, ""), ensure_ascii=False)[1:-1]


class Output:
    """The JSON so far."""

    def __init__(self) -> None:
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        self._pieces = ["".join(self._pieces)]
        return self._pieces[0]

    @text.setter
    def text(self, text: str) -> None:
        self._pieces = [text]

    def write(self, text: str) -> None:
        self._pieces.append(text)


class StringEnd(NamedTuple):
    """What must follow a Python string's closing quote. Some templates escape nothing, so any other quote is text."""

    of_escaped: Pattern
    of_unescaped: Pattern  # Once the string has held such a quote.


class Members:
    """Writes what stands before each member of one list or object."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._keys: set[str] = set()
        self.count = 0
        self.has_repeated_key = False

    def add(self, key: str | None = None) -> None:
        self._write(", " * bool(self.count) + ("" if key is None else f'"{escaped(key)}": '))
        self.count += 1
        if key is not None:
            self.has_repeated_key |= key in self._keys
            self._keys.add(key)


def _word(text: str) -> str:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if not (number := _NUMBER.fullmatch(text)):
        raise ValueError(f"{text!r:.40} is no value")
    return repr(float(text)) if number["fraction"] and math.isfinite(float(text)) else text


def alternatives(texts: Iterable[str]) -> str:
    """A pattern for any of the texts."""
    return "|".join(map(regex.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class LiteralReader:
    """`quote` is the braced style's. A value in tags is JSON or Python. Malformed text raises a `ValueError`."""

    def __init__(self, cursor: Cursor, style: Style, quote: str = "") -> None:
        self._cursor = cursor
        self._is_python = style in (Style.PYTHON, Style.TAGGED)
        self._escapes = _STYLE_ESCAPES.get(style, _ESCAPES)
        self._closers = _PYTHON_CLOSERS if style is Style.PYTHON else _CLOSERS
        self._quote = quote
        self._closing_quote = regex.compile(f"{regex.escape(quote)}|(?P<wrong>[{END}{CUT}])")
        self.has_repeated_key = False

    def value(self, write: Write, after_string: StringEnd | None = None) -> Reading[None]:
        """`after_string` counts if the value is a string, and not for those within it."""
        cursor = self._cursor
        enclosing: list[tuple[str, Members]] = []
        while True:
            if closer := self._closers.get(first := (yield from cursor.skip_space())):
                cursor.at += 1
                write(first.translate(_TUPLE_AS_LIST))
                enclosing.append((closer, Members(write)))
            else:
                yield from self._scalar(write, None if enclosing else after_string)
            while enclosing and not (yield from self._starts_member(*enclosing[-1])):
                closer, members = enclosing.pop()
                self.has_repeated_key |= members.has_repeated_key
                write(closer.translate(_TUPLE_AS_LIST))
            if not enclosing:
                return

    def whole_value(self) -> Reading[str]:
        output = Output()
        yield from self.value(output.write)
        return output.text

    def has_member(self, closer: str, *, is_first: bool) -> Reading[bool]:
        """Passes the comma before the next member, or else the closer."""
        cursor = self._cursor
        yield from cursor.skip_space()
        if (yield from cursor.accept(closer)):
            return False
        if is_first:
            return True
        yield from cursor.expect(",")
        yield from cursor.skip_space()
        return not (self._is_python and (yield from cursor.accept(closer)))

    def key(self) -> Reading[str]:
        """With the colon after it."""
        pieces: list[str] = []
        if (yield from self._string(pieces.append, None)):
            yield from self._cursor.expect(":")
            return "".join(pieces)
        if not (self._quote and (bare := (yield from self._cursor.match(_BARE_KEY)))):
            raise ValueError("a key is missing")
        return bare[1]

    def _starts_member(self, closer: str, members: Members) -> Reading[bool]:
        if closer == ")" and members.count == 1 and (yield from self._cursor.skip_space()) == ")":
            raise ValueError("one value in parentheses is no tuple")
        if not (yield from self.has_member(closer, is_first=not members.count)):
            return False
        members.add((yield from self.key()) if closer == "}" else None)
        return True

    def _scalar(self, write: Write, after_string: StringEnd | None) -> Reading[None]:
        if (yield from self._cursor.peek()) in ('"', "'", self._quote[:1]):
            write('"')
            if not (yield from self._string(lambda text: write(escaped(text)), after_string)):
                raise ValueError("a string has the wrong quote")
            write('"')
        else:
            word = yield from self._cursor.match(_WORD)
            write(_word(word[0] if word else ""))

    def _string(self, take: Write, after_string: StringEnd | None) -> Reading[bool]:
        """Gives its characters to `take`, if one starts here."""
        cursor = self._cursor
        if self._quote and (yield from cursor.accept(self._quote)):
            closing = None
            while not closing:
                stretch, closing = yield from cursor.next_stretch(self._closing_quote)
                take(stretch.rstrip(END + CUT))
            if closing["wrong"]:
                raise ValueError("a string is not closed")
            return True
        for quote in ('"""', "'''", '"', "'") if self._is_python else '"':
            if (yield from cursor.accept(quote)):
                yield from self._escaped_string(take, quote, after_string)
                return True
        return False

    def _escaped_string(self, take: Write, quote: str, after_string: StringEnd | None) -> Reading[None]:
        cursor = self._cursor
        plain = _PLAIN_PYTHON if self._is_python else _PLAIN_JSON
        following = after_string.of_escaped if after_string else None
        while True:
            yield from cursor.peek()
            if run := cursor.take_run(plain):
                take(run)
            elif (yield from cursor.accept("\\")):
                take((yield from self._escape()))
            elif (yield from cursor.accept(quote)):
                if after_string is None or (yield from cursor.match(following)):
                    return
                following = after_string.of_unescaped
                take(quote)
            elif (other := (yield from cursor.peek())) in ("'", '"'):
                cursor.at += 1
                take(other)
            else:
                raise ValueError("a string is not closed")

    def _escape(self) -> Reading[str]:
        """What follows a backslash stands for. In Python, an unknown escape keeps its backslash."""
        cursor = self._cursor
        letter = yield from cursor.peek()
        if (character := self._escapes.get(letter)) is not None:
            cursor.at += 1
            return character
        if pair := (yield from cursor.match(_SURROGATES)):
            return bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be")
        if code := (yield from cursor.match(_PYTHON_CODE if self._is_python else _CODE)):
            if unicodedata.category(character := chr(int(code[0][1:], 16))) == "Cs":
                raise ValueError("a string has half a surrogate pair, which no prompt could hold")
            return character
        if not self._is_python:
            raise ValueError("a string has an unknown escape")
        return "\\"


def whole_literal(text: str, style: Style) -> str | None:
    """As JSON, if the text is one value and no more."""
    cursor, output = Cursor(text + END), Output()
    with contextlib.suppress(ValueError):
        for _ in LiteralReader(cursor, style).value(output.write):
            return None
        return None if text[cursor.at :].strip() else output.text
    return None
