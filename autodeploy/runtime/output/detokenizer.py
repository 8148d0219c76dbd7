"""Turns tokens into text as they arrive."""

import copy

from autodeploy.text.token_text import REPLACEMENT, TokenText

_LONGEST_CHARACTER = 4  # In tokens of one byte.
_MOST_HELD = 16


class Detokenizer:
    """An incremental detokenizer. Its text only grows, and does not depend on how tokens were grouped into steps.

    Each token is decoded after the one before it, since tokenizers treat the start of a text differently.
    A character that is split over several tokens is held back until it is whole. Most tokens have a fixed text, and
    need no decoding.

    tokenizers' `DecodeStream` would not do: it has no flush, holds invalid bytes back without limit, and with byte
    fallback raises where a stray byte follows a valid one.
    """

    def __init__(self, token_text: TokenText, prompt: list[int], *, skip_special_tokens: bool) -> None:
        self._token_text = token_text
        self._skip = skip_special_tokens
        self._context: list[int] = []
        self._held: list[int] = []
        self._follows_fixed_text = False
        self._start_after(prompt)

    def copy(self) -> "Detokenizer":
        twin = copy.copy(self)
        twin._held = list(self._held)
        return twin

    def add(self, token: int) -> str:
        if self._follows_fixed_text and (text := self._token_text.fixed_text(token)):
            self._context = [token]
            return text
        if not self._is_visible(token):
            return ""
        self._held.append(token)
        self._follows_fixed_text = False
        text = self.flush()
        if not text or text.endswith(REPLACEMENT):
            return self._let_go(text) if len(self._held) > _MOST_HELD else ""
        self._start_after(self._held)
        return text

    def flush(self) -> str:
        """The text that is still held back, for when no more tokens will come."""
        return self._after(self._context, self._held) if self._held else ""

    def _is_visible(self, token: int) -> bool:
        return self._token_text.has(token) and not (self._skip and token in self._token_text.special_ids)

    def _start_after(self, tokens: list[int]) -> None:
        self._context = self._context_after(tokens)
        self._held = []
        self._follows_fixed_text = any(map(self._token_text.fixed_text, self._context))

    def _context_after(self, tokens: list[int]) -> list[int]:
        """What stands in for these tokens. A decoder joins a run of bytes, so one of those cannot."""
        last = next(filter(self._is_visible, reversed(tokens)), None)
        if last is None:
            return []
        return [last if self._token_text.stands_alone(last) else self._token_text.anchor]

    def _let_go(self, text: str) -> str:
        """Bytes that never become a character would be held, and decoded again, without end."""
        early = self._held[:-_LONGEST_CHARACTER]
        late = self._held[-_LONGEST_CHARACTER:]
        settled = self._after(self._context, early)
        if not settled or settled + self._after(early, late) != text:
            return ""
        self._context = early
        self._held = late
        return settled

    def _after(self, context: list[int], tokens: list[int]) -> str:
        return self._token_text.decode(context + tokens)[len(self._token_text.decode(context)) :]
