"""A place in a text that is still growing. What reads from it is a generator, which yields whenever it needs more."""

from collections.abc import Generator
from typing import Any, TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Pattern = Any  # Of the `regex` module, which can tell that a text may yet match.
Match = Any

# Noncharacters, which the parser removes from what the model writes.
SPELLED = "\ufdd0"
"""Stands inside a control token's text that ordinary tokens have spelled, so that no marker matches it."""
END = "\ufdd1"
"""Follows an answer that the model has ended itself."""
CUT = "\ufdd2"
"""Follows any other answer."""

_SPACE = regex.compile(r"\s*")


class Cursor:
    """Its methods give the same results however the text arrives, if no match of a pattern is the start of another."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters. They are fewer only at the end of the answer."""
        while len(self.text) < self.at + count and not self.text.endswith((END, CUT)):
            yield
        return self.text[self.at : self.at + count]

    def take_run(self, pattern: Pattern) -> str:
        """As much of a run of characters as has come."""
        run = pattern.match(self.text, self.at)[0]
        self.at += len(run)
        return run

    def skip_space(self) -> Reading[str]:
        """Returns the character after it, and leaves that to be read."""
        while (following := (yield from self.peek())).isspace():
            self.take_run(_SPACE)
        return following

    def accept(self, literal: str) -> Reading[bool]:
        while len(self.text) < self.at + len(literal) and literal.startswith(self.text[self.at :]):
            yield
        is_there = self.text.startswith(literal, self.at)
        self.at += len(literal) * is_there
        return is_there

    def expect(self, literal: str) -> Reading[None]:
        """After any white space."""
        yield from self.skip_space()
        if not (yield from self.accept(literal)):
            raise ValueError(f"{literal!r} is missing")

    def match(self, pattern: Pattern) -> Reading[Match | None]:
        while (found := pattern.match(self.text, self.at, partial=True)) and self._may_change(found):
            yield
        self.at = found.end() if found else self.at
        return found

    def next_stretch(self, pattern: Pattern) -> Reading[tuple[str, Match | None]]:
        """Some of the text before the pattern. With the last of it comes the match, which is then passed."""
        while True:
            found = pattern.search(self.text, self.at, partial=True)
            stretch = self.text[self.at : found.start() if found else None]
            if found and not self._may_change(found):
                self.at = found.end()
                return stretch, found
            if stretch:
                self.at += len(stretch)
                return stretch, None
            yield

    def _may_change(self, found: Match) -> bool:
        return found.partial or (found.end() == len(self.text) and not self.text.endswith((END, CUT)))
