"""Where each token starts in a completion's text, in characters."""

from autodeploy.runtime.output.detokenizer import Detokenizer
from autodeploy.text.token_text import REPLACEMENT, TokenText


class TextOffsets:
    """For the tokens that follow `prompt`, from `start` on. Tokens that share a character share its offset."""

    def __init__(self, token_text: TokenText, prompt: list[int], start: int, *, skip_special_tokens: bool) -> None:
        self._token_text = token_text
        self._detokenizer = Detokenizer(token_text, prompt, skip_special_tokens=skip_special_tokens)
        self._length = start

    def add(self, token: int) -> int:
        held = self._detokenizer.flush()
        continues_character = b"\x80" <= self._token_text.bytes_of(token)[:1] < b"\xc0"
        offset = self._length + len(held.rstrip(REPLACEMENT) if continues_character else held)
        self._length += len(self._detokenizer.add(token))
        return offset


def echo_offsets(token_text: TokenText, prompt: list[int], text: str) -> list[int]:
    """For a prompt's tokens. The special ones that the tokenizer put in front are not in its text."""
    num_added = 0
    for token in prompt:
        if token not in token_text.special_ids or text.startswith(token_text.decode([token])):
            break
        num_added += 1
    offsets = TextOffsets(token_text, [], 0, skip_special_tokens=False)
    return [0] * num_added + [min(offsets.add(token), len(text)) for token in prompt[num_added:]]
