"""Turns tokens into text as they arrive."""

from typing import Any

_CONTEXT_TOKENS = 4
_MOST_HELD = 16
_INCOMPLETE = "\ufffd"


class Detokenizer:
    """An incremental detokenizer. Its text only grows, and does not depend on how tokens were grouped into steps.

    Each token is decoded after the ones before it, since tokenizers treat the start of a text differently.
    A character that is split over several tokens is held back until it is whole.

    tokenizers' `DecodeStream` would not do: it has no flush, holds invalid bytes back without limit, and with byte
    fallback raises where a stray byte follows a valid one.
    """

    def __init__(self, tokenizer: Any, prompt: list[int], *, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip = skip_special_tokens
        self._context = self._end_of(prompt)
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self.flush()
        if not text or text.endswith(_INCOMPLETE):
            if not text and self._skip and token in self._tokenizer.all_special_ids:
                self._held.pop()
            return self._let_go(text) if len(self._held) > _MOST_HELD else ""
        self._context = self._held
        self._held = []
        return text

    def flush(self) -> str:
        """The text that is still held back, for when no more tokens will come."""
        return self._decode(self._context + self._held)[len(self._decode(self._context)) :]

    def _end_of(self, prompt: list[int]) -> list[int]:
        """The prompt's last tokens: enough to decode to whole characters, so that the answer keeps its first space."""
        for count in range(_CONTEXT_TOKENS, _MOST_HELD + 1):
            text = self._decode(prompt[-count:])
            if text and not text.endswith(_INCOMPLETE):
                return prompt[-count:]
        return []

    def _let_go(self, text: str) -> str:
        """Bytes that never become a character would be held, and decoded again, without end."""
        early = self._held[:-_CONTEXT_TOKENS]
        late = self._held[-_CONTEXT_TOKENS:]
        settled = self._decode(self._context + early)[len(self._decode(self._context)) :]
        if not settled or settled + self._decode(early + late)[len(self._decode(early)) :] != text:
            return ""
        self._context = early
        self._held = late
        return settled

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=self._skip, clean_up_tokenization_spaces=False)
