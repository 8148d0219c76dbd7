"""Splits an answer into reasoning, content and calls as it arrives. The result does not depend on how it is cut up."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from autodeploy.chat.call_reader import SPELLED, CallReader
from autodeploy.chat.response_template import ResponseTemplate, is_reasoning
from autodeploy.chat.tools import Tools
from autodeploy.core.outputs import AnswerPart

# Another noncharacter. It goes before each character of a JSON string, in which nothing closes the call.
_QUOTED = "\ufdd1"
_STRING_SYNTAX = re.compile(r'(["\\\n])')


class _Parts:
    """Gathers the parts. White space next to a marker is the template's, so it is held until text follows."""

    def __init__(self) -> None:
        self.parts: list[AnswerPart] = []
        self._kind = "content"
        self._held = ""
        self._is_after_marker = False

    def add_text(self, kind: str, text: str) -> None:
        if kind != self._kind:
            self.on_marker()
            self._kind = kind
        text = self._held + text
        shown = text.rstrip()
        self._held = text[len(shown) :]
        if shown and self._is_after_marker:
            shown = shown.lstrip("\n")
            self._is_after_marker = False
        self._append(shown)

    def add_call(self, part: AnswerPart) -> None:
        self.on_marker()
        self.parts.append(part)

    def on_marker(self) -> None:
        self._held = ""
        self._is_after_marker = True

    def finish(self) -> None:
        if not self._is_after_marker and self._kind == "content":
            self._append(self._held)

    def _append(self, text: str) -> None:
        if text and self.parts and self.parts[-1].kind == self._kind:
            self.parts[-1] = AnswerPart(self._kind, self.parts[-1].text + text)
        elif text:
            self.parts.append(AnswerPart(self._kind, text))


class AnswerParser:
    """One answer's parser. `markers` are the texts of the control tokens that the spec uses.

    `opening` is the part of the answer that the prompt holds. `hidden` markers never show in reasoning or content.
    A call that is cut off or malformed becomes content.
    """

    def __init__(
        self, template: ResponseTemplate, tools: Tools, markers: Collection[str], hidden: Collection[str], opening: str
    ) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._regions = ResponseParser(template.for_regions(with_calls=bool(tools.allowed)), prefix=opening)
        self._reader = CallReader(template, tools.allowed) if tools.allowed else None
        self._is_parallel = tools.is_parallel
        self._markers = markers
        self._hidden = hidden
        self._longest_marker = max(map(len, markers), default=0)
        self._recent = ""  # The end of the text since the last control token.
        self._gathered = _Parts()
        self._is_in_call = False
        self._is_in_string = False
        self._is_escaped = False
        for event in self._regions.initial_events:
            self._is_in_call = event["field"] == "tool_calls" and event["type"] != "region_close"

    @property
    def parts(self) -> tuple[AnswerPart, ...]:
        return tuple(self._gathered.parts)

    def add_text(self, text: str) -> None:
        """Takes what ordinary tokens have spelled."""
        text = self._defused(text.replace(SPELLED, "").replace(_QUOTED, ""))
        if not (self._reader and self._reader.has_json_strings):
            return self._feed(text)
        for piece in filter(None, _STRING_SYNTAX.split(text)):
            self._feed(piece)
            if piece == "\n" or (piece == '"' and self._is_in_call and not self._is_escaped):
                self._is_in_string = piece == '"' and not self._is_in_string
            self._is_escaped = piece == "\\" and not self._is_escaped

    def add_marker(self, spelling: str) -> None:
        self._recent = ""
        self._feed(spelling)

    def finish(self, *, is_cut: bool) -> None:
        """`is_cut` if the model did not end the answer itself."""
        self._take(self._regions.finalize()[1], is_last=True, is_cut=is_cut)
        self._gathered.finish()

    def _defused(self, text: str) -> str:
        """Breaks each marker that this text completes, before its last character."""
        known = len(self._recent)
        whole = self._recent + text
        self._recent = whole[-self._longest_marker :] if self._markers else ""
        present = (marker for marker in self._markers if marker in whole)
        ends = {match.end() - 1 for marker in present for match in re.finditer(re.escape(marker), whole)}
        if not ends:
            return text
        return "".join(SPELLED * (at in ends) + character for at, character in enumerate(text, known))

    def _feed(self, text: str) -> None:
        if self._is_in_string:
            text = "".join(_QUOTED + character for character in text)
        self._take(self._regions.feed(text))

    def _take(self, events: Iterable[dict[str, Any]], *, is_last: bool = False, is_cut: bool = False) -> None:
        for event in events:
            if event["field"] == "tool_calls":
                self._is_in_call = event["type"] != "region_close"
                if not self._is_in_call:
                    self._take_call(*(text.replace(_QUOTED, "") for text in event["value"]), is_cut=is_cut and is_last)
            elif event["type"] == "region_chunk":
                kind = "reasoning" if is_reasoning(event["field"]) else "content"
                self._gathered.add_text(kind, self._shown(event["text"]))
            elif is_reasoning(event["field"]):
                self._gathered.on_marker()

    def _take_call(self, opener: str, body: str, closer: str, *, is_cut: bool) -> None:
        assert self._reader
        calls = self._reader.read(opener, body, closer, is_cut=is_cut)
        if calls is None:
            self._gathered.add_text("content", self._shown(opener + body + closer))
        for call in calls or ():
            if self._is_parallel or not any(part.call for part in self._gathered.parts):
                self._gathered.add_call(AnswerPart("call", "", call))

    def _shown(self, text: str) -> str:
        for marker in self._hidden:
            text = text.replace(marker, "")
        return text.replace(SPELLED, "")
