"""Says which tokens are control tokens, and encodes a prompt in which some of them are marked as text."""

import functools
import re
from collections.abc import Collection
from typing import Any

_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # Such as Qwen's <|fim_prefix|>, which is not marked as special.


def control_tokens(tokenizer: Any, templates: str) -> dict[str, int]:
    """The ids of the special tokens, and of the other added tokens that are markers in `templates`, by their text."""
    declared = getattr(tokenizer, "chat_control_tokens", None) or ()
    return {
        token.content: index
        for index, token in tokenizer.added_tokens_decoder.items()
        if token.special
        or token.content in declared
        or (token.content.startswith(("<", "[", "]")) and token.content in templates)
        or _BARRED.fullmatch(token.content)
    }


def pattern_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def leading_tokens(tokenizer: Any) -> list[int]:
    """What `add_special_tokens` puts before a text. transformers does not apply that to a marked one."""
    bare, whole = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    return whole[: whole.index(bare[0])]


def encode_marked(tokenizer: Any, text: str, *, add_special_tokens: bool) -> list[int]:
    from transformers.utils.chat_template_utils import encode_marked_chat

    return (leading_tokens(tokenizer) if add_special_tokens else []) + encode_marked_chat(tokenizer, text)


@functools.lru_cache(4096)
def marked(spelling: str) -> str:
    """In the marks by which transformers encodes a control token as text."""
    from transformers.utils.chat_template_utils import mark_control_tokens

    return mark_control_tokens(spelling, pattern_of([spelling]))


def refuse_marks(text: str) -> None:
    """transformers drops these two private-use characters from a text that has marks."""
    for mark in marked("a").split("a"):
        if mark in text:
            raise ValueError(
                f"messages cannot have both the character U+{ord(mark):X} and the spelling of a control token, which "
                "that character marks as text: remove one of them"
            )
