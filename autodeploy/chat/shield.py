"""Keeps a conversation's text from being read as markup, by the template or by the tokenizer.

Before the template runs, a flag is put after each character of that text with which a marker could start or go on. So
the template finds no marker to cut at. Afterwards, a control token that holds a flagged character is known not to be
the template's own, however its pieces came together.
"""

import bisect
import itertools
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from autodeploy.chat.control_tokens import marked, pattern_of, refuse_marks
from autodeploy.chat.messages import Json, Message

MAX_FLAGS = 2**19  # Each makes the text 16 characters longer.
_WORD = re.compile(r"\w+")
_SCHEMA_WORDS = {"type", "name", "title", "description", "properties", "items", "required", "nullable", "enum"}
_TOOL_WORDS = {*_SCHEMA_WORDS, "function", "parameters", "default", "response"}  # Templates look these keys up.


class Markers:
    """Some spellings, and the ways in which a text can take part in one."""

    def __init__(self, spellings: Collection[str]) -> None:
        self.names = {"".join(_WORD.findall(spelling)) for spelling in spellings}  # Such as think, of </think>.
        # After a bracket, the rest may come from anywhere. A letter is too common to be flagged alone.
        starts = {spelling if re.match(r"[\w\s]", spelling) else spelling[0] for spelling in spellings}
        self._starts = pattern_of(starts)
        self._ends = {spelling[cut:] for spelling in spellings for cut in range(1, len(spelling))}
        self._middles = "\0".join(spelling[1:-1] for spelling in spellings)
        self._longest = max(map(len, spellings), default=0)

    def flagged(self, text: str, flag: str, most: int) -> str:
        """Only the first `most` starts are flagged."""
        bare = text.strip()  # A template may trim it.
        text = self._starts.sub(rf"\g<0>{flag}", text, count=most)
        if not bare or _WORD.fullmatch(bare) or not self._goes_on_with_one(bare):
            return text
        after_first = len(text) - len(text.lstrip()) + 1
        return text[:after_first] + flag + text[after_first:]

    def _goes_on_with_one(self, text: str) -> bool:
        lengths = range(1, min(len(text), self._longest) + 1)
        return any(text[:length] in self._ends for length in lengths) or text in self._middles


def _random_digits() -> str:
    return f"0{secrets.randbelow(10**15):015}"


class Shield:
    """One request's flag. Digits survive a template's escapes and changes of case, as transformers' marks would not."""

    def __init__(self) -> None:
        self._flag = _random_digits()
        self._key_flag = f"!{_random_digits()}"  # It sorts first, so a template that sorts keys keeps their order.
        self._flags_left = MAX_FLAGS

    def hide(self, value: Any, markers: Markers) -> Any:
        if isinstance(value, str):
            return self._flagged(value, markers)
        if isinstance(value, Mapping):
            return {self.hide(key, markers): self.hide(item, markers) for key, item in value.items()}
        return [self.hide(item, markers) for item in value] if isinstance(value, list | tuple) else value

    def hide_beside(self, kept: re.Pattern[str], text: str, markers: Markers) -> str:
        """Hides all of a text but the matches of `kept`."""
        pieces = re.split(f"({kept.pattern})", text)
        pieces[::2] = self.hide(pieces[::2], markers)
        return "".join(pieces)

    def hide_beside_content(self, message: Message, markers: Markers) -> Message:
        calls = message.with_functions(message.functions).calls  # As objects, in which no escape hides a token.
        fields = {name: value for name, value in message.fields.items() if name not in ("content", "tool_calls")}
        hidden = {name: self.hide(value, markers) for name, value in fields.items()}
        return message._replace(fields=message.fields | hidden, calls=self.hide(calls, markers))

    def hide_keys(self, tool: Any, tags: Collection[str], *, hides_names: bool, is_properties: bool = False) -> Any:
        """Hides a tool's unknown keys that are among `tags`, since a template may write `<key>`.

        With `hides_names`, so are the names of parameters that a template would take for a schema's keywords.
        """
        if isinstance(tool, list | tuple):
            return [self.hide_keys(item, tags, hides_names=hides_names) for item in tool]
        if not isinstance(tool, Mapping):
            return tool
        hidden: Json = {}
        for key, value in tool.items():
            is_hidden = (
                hides_names and key in _SCHEMA_WORDS if is_properties else key in tags and key not in _TOOL_WORDS
            )
            holds_names = key == "properties" and not is_properties
            hidden_value = self.hide_keys(value, tags, hides_names=hides_names, is_properties=holds_names)
            hidden[key + self._key_flag if is_hidden else key] = hidden_value
        return hidden

    def restored(self, text: str) -> str:
        return text.replace(self._key_flag, "").replace(self._flag, "")

    def with_marks(self, text: str, controls: re.Pattern[str]) -> str | None:
        """The restored text, in which the hidden control tokens are `marked`. `None` if it has none."""
        *flagged, rest = text.replace(self._key_flag, self._flag).split(self._flag)
        if not flagged:
            return None
        flags = list(itertools.accumulate(map(len, flagged)))

        def marked_if_flagged(found: re.Match[str]) -> str:
            holds_flag = bisect.bisect(flags, found.start()) < bisect.bisect(flags, found.end())
            return marked(found[0]) if holds_flag else found[0]

        plain = "".join([*flagged, rest])
        if (with_marks := controls.sub(marked_if_flagged, plain)) == plain:
            return None
        refuse_marks(plain)
        return with_marks

    def _flagged(self, text: str, markers: Markers) -> str:
        flagged = markers.flagged(text, self._flag, self._flags_left + 1)
        self._flags_left -= (len(flagged) - len(text)) // len(self._flag)
        if self._flags_left < 0:
            raise ValueError(
                f"messages have more than the limit of {MAX_FLAGS:,} characters that could start a control token, "
                "such as '<'"
            )
        return flagged
