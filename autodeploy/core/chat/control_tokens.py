"""Keeps a control token that a user or a tool has spelled out from being encoded as that token."""

import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from autodeploy.core.chat.messages import Json, Message

_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # Such as Qwen's <|fim_prefix|>, which is not marked as special.


def control_tokens(tokenizer: Any, templates: str) -> dict[str, int]:
    """The ids of the special tokens, and of the other added tokens that are markers in `templates`, by their text."""
    declared = getattr(tokenizer, "chat_control_tokens", None) or ()
    return {
        token.content: index
        for index, token in tokenizer.added_tokens_decoder.items()
        if token.special
        or token.content in declared
        or (token.content.startswith(("<", "[")) and token.content in templates)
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


def marked(spelling: str) -> str:
    """In the marks by which transformers encodes a control token as text."""
    from transformers.utils.chat_template_utils import mark_control_tokens

    return mark_control_tokens(spelling, pattern_of([spelling]))


class Shield:
    """Swaps spelled control tokens for words while the template runs.

    transformers' own marks would not do there: a template that prints an object as Python or ASCII JSON escapes them.
    """

    def __init__(self, controls: re.Pattern[str], markers: Collection[str]) -> None:
        self._markers = set(markers)
        self._controls = controls
        self._word = f"x{secrets.token_hex(8)}x"
        self._spelled: dict[str, int] = {}

    @property
    def is_used(self) -> bool:
        return bool(self._spelled)

    def hide(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._controls.sub(self._stand_in, value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return list(map(self.hide, value)) if isinstance(value, list | tuple) else value

    def hide_in(self, message: Message) -> Message:
        """Instructions are left alone. So are the markers of an assistant's content, which templates look for."""
        calls = message.with_functions(message.functions).calls  # As objects, in which no escape hides a token.
        fields = {name: value for name, value in message.fields.items() if name not in ("content", "tool_calls")}
        message = message._replace(fields=message.fields | self.hide(fields), calls=self.hide(calls))
        if message.role in ("system", "developer"):
            return message
        if message.role == "assistant":
            return message._replace(parts=list(map(self._hide_all_but_markers, message.parts)))
        parts: list[Any] = []
        for part in message.parts:
            if parts and parts[-1]["type"] == part["type"] == "text" and self._spans(parts[-1]["text"], part["text"]):
                parts[-1] = parts[-1] | {"text": parts[-1]["text"] + part["text"]}
            else:
                parts.append(part)
        return message._replace(parts=[self.hide(part) if part["type"] == "text" else part for part in parts])

    def restored(self, text: str, *, is_marked: bool = False) -> str:
        spelled = [marked(spelling) if is_marked else spelling for spelling in self._spelled]
        return re.sub(rf"{self._word}(\d+)x", lambda found: spelled[int(found[1])], text)

    def _hide_all_but_markers(self, part: Json) -> Json:
        if part["type"] != "text":
            return part
        text = self._controls.sub(
            lambda found: found[0] if found[0] in self._markers else self._stand_in(found), part["text"]
        )
        return part | {"text": text}

    def _stand_in(self, found: re.Match[str]) -> str:
        return f"{self._word}{self._spelled.setdefault(found[0], len(self._spelled))}x"

    def _spans(self, before: str, after: str) -> bool:
        """Whether a template that joins two parts could make a control token of them."""
        end, start = before.rstrip()[-100:], after.lstrip()[:100]
        return any(found.start() < len(end) < found.end() for found in self._controls.finditer(end + start))
