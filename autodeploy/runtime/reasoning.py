"""Follows an answer into its reasoning and out again, token by token, on the engine's side of the parser."""

from typing import NamedTuple, Self

from autodeploy.chat.control_tokens import pattern_of
from autodeploy.chat.syntax import ReasoningSpan
from autodeploy.text.token_text import TokenText

_FIRST_CONTROL = 256


class Markers:
    """A span's markers in symbols: one for each byte, and one for each control token, which no bytes can spell."""

    def __init__(self, span: ReasoningSpan, token_text: TokenText) -> None:
        self._token_text = token_text
        self._symbols = {token: chr(code) for code, token in enumerate(span.control_ids.values(), _FIRST_CONTROL)}
        self.control_tokens = {symbol: token for token, symbol in self._symbols.items()}
        self.open = self._in_symbols(span.open, span.control_ids)
        self.close = self._in_symbols(span.close, span.control_ids)
        # A control token ends the reasoning by itself, whatever the template writes after it.
        self.end = self.close[0] if self.close[0] in self.control_tokens else self.close
        self.repeats = span.repeats
        self.ends_line = span.ends_line

    def of_token(self, token: int) -> str:
        if token in self._symbols:
            return self._symbols[token]
        return "" if token in self._token_text.special_ids else self._token_text.bytes_of(token).decode("latin-1")

    def _in_symbols(self, text: str, control_ids: dict[str, int]) -> str:
        symbols = ""
        start = 0
        for found in pattern_of(control_ids).finditer(text):
            symbols += text[start : found.start()].encode().decode("latin-1") + self._symbols[control_ids[found[0]]]
            start = found.end()
        return symbols + text[start:].encode().decode("latin-1")


def _started(marker: str, text: str) -> str:
    """The longest start of the marker that the text ends with."""
    return next((marker[:size] for size in range(len(marker) - 1, 0, -1) if text.endswith(marker[:size])), "")


class ReasoningState(NamedTuple):
    """It never changes, so each node of a draft tree can have its own."""

    markers: Markers
    is_inside: bool
    is_over: bool = False  # No reasoning can follow.
    unfinished: str = ""  # The last symbols, which may yet become a marker.

    @classmethod
    def start(cls, span: ReasoningSpan, token_text: TokenText) -> Self:
        return cls(Markers(span, token_text), span.is_open)

    @property
    def rest_of_closer(self) -> str:
        """The symbols that would close the reasoning from here."""
        return self.markers.close.removeprefix(self.unfinished)

    def after(self, token: int) -> "ReasoningState":
        return self if self.is_over else self._reading(self.unfinished + self.markers.of_token(token))

    def _reading(self, text: str) -> "ReasoningState":
        markers = self.markers
        if self.is_inside:
            if markers.end in text:
                return ReasoningState(markers, False, is_over=not markers.repeats)
            return ReasoningState(markers, True, unfinished=_started(markers.end, text))
        before, opener, after = text.partition(markers.open)
        if opener and (markers.repeats or not before.strip()):
            return ReasoningState(markers, True)._reading(after)
        if markers.repeats:
            return ReasoningState(markers, False, unfinished=_started(markers.open, text))
        return ReasoningState(markers, False, not markers.open.startswith(text.lstrip()), text.lstrip())
