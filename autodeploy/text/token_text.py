"""What tokens spell. Answers, logprobs, offsets and grammars all read it here, and it asks the tokenizer's decoder."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from autodeploy.base.private_transformers import decodes_as_its_backend

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@functools.cache
def _byte_level_alphabet() -> dict[str, int]:
    """The byte behind each character of a byte-level BPE vocabulary."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}


def _looks_at_no_neighbours(decoder: Any) -> bool:
    """Whether a decoder of `tokenizers` spells a token the same after any text. Without one, a space joins tokens."""
    if decoder is None:
        return True
    try:
        described = json.loads(decoder.__getstate__())
    except Exception:  # One that is written in Python cannot be described.
        return False
    is_joined = False
    for step in described.get("decoders", [described]):
        if step["type"] in ("ByteLevel", "Fuse"):
            is_joined = True
        elif step["type"] == "Strip":
            if step["start"] > 1 or step["stop"]:
                return False
        elif is_joined or step["type"] not in ("Replace", "ByteFallback", "Metaspace"):
            return False
    return True


class TokenText:
    """Without a tokenizer, a token is spelled as `token_id:7`."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._bytes: dict[int, bytes] = {}
        self._fixed_texts: dict[int, str] = {}

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """The tokens as a whole text. Some tokenizers drop its first space."""
        if self.tokenizer is None:
            return "".join(f"token_id:{token}" for token in tokens)
        return self.tokenizer.decode(
            list(tokens), skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def has(self, token: int) -> bool:
        """False for an id that only pads the model's embedding."""
        return self.tokenizer is None or self._piece(token) is not None

    def bytes_of(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="replace")

    def fixed_text(self, token: int) -> str:
        """What an ordinary token adds after any other that has a fixed text. It is empty if only decoding can tell."""
        if (text := self._fixed_texts.get(token)) is None:
            is_fixed = self._has_fixed_texts and token not in self.special_ids and self.stands_alone(token)
            text = self._fixed_texts[token] = self.text_of(token) if is_fixed else ""
        return text

    def stands_alone(self, token: int) -> bool:
        """Whether its text is whole, and stays the same whatever bytes come next."""
        return REPLACEMENT not in self.text_of(token) and not self.is_fallback_byte(token)

    def is_fallback_byte(self, token: int) -> bool:
        """Whether it is one of SentencePiece's `<0x41>`, which spell what no other token does."""
        return _BYTE_TOKEN.fullmatch(str(self._piece(token))) is not None

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        """The tokens that `skip_special_tokens` leaves out."""
        if self.tokenizer is None:
            return frozenset()
        flagged = (index for index, added in self.tokenizer.added_tokens_decoder.items() if added.special)
        return frozenset((*self.tokenizer.all_special_ids, *flagged))

    @functools.cached_property
    def anchor(self) -> int:
        """An ordinary token, after which others are decoded as they are in the middle of a text."""
        for token in range(self._size):
            text = self._decode_quickly([token])
            if text.isascii() and text.isalnum() and not self.is_fallback_byte(token) and token not in self.special_ids:
                return token
        return 0

    @functools.cached_property
    def _has_fixed_texts(self) -> bool:
        is_simple = decodes_as_its_backend(self.tokenizer) and _looks_at_no_neighbours(self.tokenizer.decoder)
        return is_simple and self.stands_alone(self.anchor) and all(self._margins)

    @functools.cached_property
    def _size(self) -> int:
        return 0 if self.tokenizer is None else len(self.tokenizer)

    @functools.cached_property
    def _margins(self) -> tuple[str, str]:
        """The anchor's text at the start of a text, and at its end."""
        first = self._decode_quickly([self.anchor])
        return first, self._decode_quickly([self.anchor] * 2)[len(first) :]

    def _piece(self, token: int) -> Any:
        """A token as its vocabulary writes it."""
        if self._backend is not None:
            return self._backend.id_to_token(token)
        return self.tokenizer.convert_ids_to_tokens(token) if token < self._size else None

    def _decode_quickly(self, tokens: list[int]) -> str:
        return self.decode(tokens) if self._backend is None else self._backend.decode(tokens, False)

    def _spell(self, token: int) -> bytes:
        if self.tokenizer is None:
            return self.decode([token]).encode()
        if (piece := self._piece(token)) is None:
            return b""
        before, after = self._margins
        text = self._decode_quickly([self.anchor, token, self.anchor]).removeprefix(before).removesuffix(after)
        if REPLACEMENT not in text:
            return text.encode()
        # A decoder gives no bytes that are not a whole character, so these are read from the vocabulary.
        if isinstance(piece, bytes):
            return piece
        if found := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(found[1])
        alphabet = _byte_level_alphabet()
        return bytes(map(alphabet.__getitem__, piece)) if alphabet.keys() >= set(piece) else text.encode()
