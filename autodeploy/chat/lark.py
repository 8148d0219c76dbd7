"""Writes a grammar in llguidance's Lark, in which a control token is matched by its id and never by its text."""

import json
import re
from collections.abc import Mapping
from typing import Any

from autodeploy.chat.control_tokens import pattern_of
from autodeploy.chat.syntax import INDEX, SAME_KEY

ANY_TEXT = "/(?s:.*)/"
ANY_KEY = "/[A-Za-z_][A-Za-z0-9_.-]{0,63}/"
_SLOTS = {INDEX: "/[0-9]{1,4}/", SAME_KEY: ANY_KEY}
_SLOT = re.compile(f"([{''.join(_SLOTS)}])")


def regex_terminal(pattern: str) -> str:
    escaped = re.sub(r"\\.|/|\n", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), pattern)
    return f"/{escaped}/"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Lark:
    """The rules so far. Its methods return expressions for use in further rules."""

    def __init__(self, control_ids: Mapping[str, int]) -> None:
        self._ids = control_ids
        self._control = re.compile(f"({pattern_of(control_ids).pattern})")
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._num_names = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        self._num_names += 1
        return f"rule_{self._num_names}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str, attributes: str = "") -> str:
        if (body, attributes) not in self._names:
            name = self._names[body, attributes] = self.new_name()
            self.define(name + attributes, body)
        return self._names[body, attributes]

    def terminal(self, body: str) -> str:
        if (body, "terminal") not in self._names:
            name = self._names[body, "terminal"] = self.new_name().upper()
            self.define(name, body)
        return self._names[body, "terminal"]

    def json(self, schema: Any) -> str:
        return self.rule(f"%json {json.dumps(schema, allow_nan=False)}")

    def pieces(self, text: str) -> list[str]:
        """The text, cut before and after each control token."""
        return [piece for piece in self._control.split(text) if piece]

    def literal(self, text: str) -> str:
        """Any number may stand for a call's `INDEX`, and any key for `SAME_KEY`."""
        pieces = (part for piece in self.pieces(text) for part in _SLOT.split(piece) if part)
        return " ".join(map(self._piece, pieces)) or '""'

    def _piece(self, piece: str) -> str:
        if piece in _SLOTS:
            return self.terminal(_SLOTS[piece])
        return f"<[{self._ids[piece]}]>" if piece in self._ids else quoted(piece)

    def opening(self, marker: str, space: str = "") -> str:
        """The marker, where free text could start with the same characters. The terminal `space` may precede it."""
        first = _SLOT.split("".join(self.pieces(marker)[:1]))[0]
        if not first or self._has_token(marker) or self._has_token(marker.removeprefix(first)):
            return f"{self.terminal(space)}? {self.literal(marker)}" if space else self.literal(marker)
        start = self.terminal(f"{space}? {quoted(first)}" if space else quoted(first))
        return f"{self.rule(start, '[lazy]')} {self.literal(marker.removeprefix(first))}"

    def text_without(self, marker: str, allowed: str = ANY_TEXT) -> str:
        """A terminal for text that cannot hold the marker's start. No text holds a control token."""
        _, first, rest = self._cut(marker)
        if self._has_token(rest):
            return self.terminal(allowed)
        return self.terminal(f"({allowed}) & ~({ANY_TEXT} {quoted(first)} {ANY_TEXT})")

    def text_until(self, marker: str, allowed: str | None = None) -> str:
        """Any text, or the `allowed` text, and then the marker. After any text, its white space is optional."""
        space, first, rest = self._cut(marker)
        lead = f"{self.text_without(marker, allowed)} {quoted(space) if space else ''}" if allowed else ANY_TEXT
        terminal = self.terminal(f"{lead} {quoted(first)}" if first else lead)
        return f"{terminal if self._has_token(rest) else self.rule(terminal, '[lazy]')} {self.literal(rest)}"

    def _has_token(self, text: str) -> bool:
        """Whether it starts with a control token."""
        return self._control.match(text) is not None

    def _cut(self, marker: str) -> tuple[str, str, str]:
        """Its leading white space, its first word as far as that is ordinary text, and the rest."""
        bare = marker.lstrip()
        first = "" if self._has_token(bare) else _SLOT.split(self.pieces(bare)[0].split()[0])[0]
        return marker.removesuffix(bare), first, bare.removeprefix(first)
