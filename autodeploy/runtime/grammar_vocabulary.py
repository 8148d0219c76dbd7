"""Gives llguidance the bytes of a model's tokens."""

import functools
import threading
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from autodeploy.text.token_text import TokenText

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_SPECIAL = b"\xff"  # It marks a token that no text can match.
_LEAD = "\x02"  # It joins no token, and keeps a tokenizer from adding a space in front of what follows.


class _Tokens:
    """What llguidance's `TokenizerWrapper` reads. It needs one end token, and a model may have none or several."""

    bos_token_id = None

    def __init__(self, token_text: TokenText, vocab_size: int, control_ids: frozenset[int]) -> None:
        self._tokenizer = token_text.tokenizer
        self._token_text = token_text
        self._special = token_text.special_ids | control_ids
        self.eos_token_id = vocab_size
        self._num_lead_tokens = len(self._encode(_LEAD))

    @functools.cached_property
    def tokens(self) -> list[bytes]:
        return [*map(self._bytes_of, range(self.eos_token_id)), _SPECIAL + b"<end>"]

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this: the tokenizer's own choice if that does, or else the longest ones."""
        decoded = text.decode(errors="replace")
        for lead, skipped in (("", 0), (_LEAD, self._num_lead_tokens)):
            ids = self._encode(lead + decoded)[skipped:]
            if max(ids, default=0) < self.eos_token_id and b"".join(map(self._bytes_of, ids)) == text:
                return ids
        return self._longest_first(text)

    def _bytes_of(self, token: int) -> bytes:
        return _SPECIAL * (token in self._special) + self._token_text.bytes_of(token)

    def _encode(self, text: str) -> list[int]:
        """Masks call it for each text that a grammar forces. A cache would show clients each other's schemas."""
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if backend is None or backend.truncation or backend.padding:  # Transformers switches those off, and is slower.
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return backend.encode(text, add_special_tokens=False).ids

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        return {spelled: token for token, spelled in enumerate(self.tokens)}

    def _longest_first(self, text: bytes) -> list[int]:
        longest = max(map(len, self.tokens))
        ids = []
        start = 0
        while start < len(text):
            ends = range(min(start + longest, len(text)), start, -1)
            if (end := next((end for end in ends if text[start:end] in self._ids), None)) is None:
                break
            ids.append(self._ids[text[start:end]])
            start = end
        return ids


def _converted(token_text: TokenText, size: int, control_ids: frozenset[int]) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    if token_text.tokenizer is None:
        raise ValueError("json_schema and regex need a tokenizer, and this LLM has none")
    return LLTokenizer(TokenizerWrapper(_Tokens(token_text, size, control_ids)))


class GrammarVocabulary:
    """A tokenizer in llguidance's form, which is made when the first request needs it."""

    def __init__(self, token_text: TokenText, size: int) -> None:
        self._lock = threading.Lock()
        self._token_text = token_text
        self._size = size
        self._converted = functools.lru_cache(4)(functools.partial(_converted, token_text, size))

    def speller(self, control_ids: Collection[int]) -> Callable[[bytes], list[int]]:
        """What gives the ordinary tokens for some bytes, as a grammar that forced them would have them."""
        return _Tokens(self._token_text, self._size, frozenset(control_ids))

    def matchers(self, grammar: str, control_ids: Collection[int] = ()) -> tuple[Callable[[], "LLMatcher"], int]:
        """What makes a matcher at the grammar's start, and the id of its end token.

        Like special tokens, `control_ids` match no text, and the grammar names them by id.
        """
        from llguidance import LLMatcher

        with self._lock:
            tokenizer = self._converted(frozenset(control_ids))
        return functools.partial(LLMatcher, tokenizer, grammar, log_level=0), tokenizer.eos_token
