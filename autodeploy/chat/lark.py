"""Writes a grammar in llguidance's Lark, in which a control token is matched by its id and never by its text."""

import json
import re
from collections.abc import Mapping
from typing import Any

from autodeploy.chat.control_tokens import pattern_of

ANY_TEXT = "/(?s:.*)/"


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
        pieces = self.pieces(text)
        return " ".join(f"<[{self._ids[piece]}]>" if piece in self._ids else quoted(piece) for piece in pieces) or '""'

    def opening(self, marker: str) -> str:
        """The marker, in a place where free text could start with the same characters."""
        first = self.pieces(marker)[0]
        if first in self._ids:
            return self.literal(marker)
        return f"{self.rule(self.terminal(quoted(first)), '[lazy]')} {self.literal(marker.removeprefix(first))}"

    def text_without(self, marker: str, allowed: str = ANY_TEXT) -> str:
        """A terminal for text that cannot hold the marker's start. No text holds a control token."""
        first = self._first(marker)
        return self.terminal(
            allowed if first in self._ids else f"({allowed}) & ~({ANY_TEXT} {quoted(first)} {ANY_TEXT})"
        )

    def text_until(self, marker: str, allowed: str | None = None) -> str:
        """Any text, or the `allowed` text, and then the marker. After any text, its white space is optional."""
        first = self._first(marker)
        space, _, rest = marker.partition(first)
        lead = f"{self.text_without(marker, allowed)} {quoted(space) if space else ''}" if allowed else ANY_TEXT
        if first in self._ids:
            return f"{self.terminal(lead)} {self.literal(first + rest)}"
        return f"{self.rule(self.terminal(f'{lead} {quoted(first)}'), '[lazy]')} {self.literal(rest)}"

    def _first(self, marker: str) -> str:
        return self.pieces(marker.strip())[0].split()[0]
