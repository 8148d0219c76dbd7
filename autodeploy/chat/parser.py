"""Splits an answer into reasoning, content and calls as it arrives. They do not depend on how it is cut up."""

import functools
import re
from collections.abc import Collection
from typing import Any

from autodeploy.chat.calls.cursor import CUT, END, SPELLED
from autodeploy.chat.calls.in_reasoning import CallsInReasoning
from autodeploy.chat.calls.region import CallRegion
from autodeploy.chat.calls.scanner import LONG_ARGUMENTS
from autodeploy.chat.response_template import ResponseTemplate, is_reasoning
from autodeploy.chat.tools import Tools
from autodeploy.core.outputs import AnswerPart, ToolCall

_OWN_CHARACTERS = re.compile(f"[{SPELLED}{END}{CUT}]")


class _Parts:
    """Gathers the parts. White space next to a marker is the template's, so it is held until text follows."""

    def __init__(self, *, is_parallel: bool) -> None:
        self.parts: list[AnswerPart] = []
        self._is_parallel = is_parallel
        self._has_call = False
        self._growing: ToolCall | None = None  # The last part, if that is a call that may yet become whole.
        self._kind = "content"
        self._held = ""
        self._is_after_marker = False

    def add_text(self, kind: str, text: str) -> None:
        if not text:
            return
        self._growing = None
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

    def add_call(self, call: ToolCall, *, is_whole: bool = True) -> None:
        """It takes the place of the unfinished call that it goes on with. What has been shown is never taken back."""
        if self._has_call and not self._is_parallel:
            return
        if (shown := self._growing) and shown.name == call.name and call.arguments.startswith(shown.arguments):
            self.parts.pop()
        elif shown and not is_whole:
            return
        if is_whole:
            self.on_marker()
        self.parts.append(AnswerPart("call", "", call, is_whole))
        self._growing = None if is_whole else call
        self._has_call |= is_whole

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
    A call that is cut off or malformed becomes content. If it was long, what was shown of it stays before that, as a
    part that is not whole.
    """

    def __init__(
        self, template: ResponseTemplate, tools: Tools, markers: Collection[str], hidden: Collection[str], opening: str
    ) -> None:
        self._template = template
        self._tools = tools
        self._markers = markers
        self._hidden = hidden
        self._longest_marker = max(map(len, markers), default=0)
        self._recent = ""  # The end of the text since the last control token.
        self._regions = template.new_region_parser(with_calls=bool(tools.allowed), prefix="")
        self._is_reasoning = False
        self._calls_in_reasoning: CallsInReasoning | None = None
        self._call: CallRegion | None = None
        self._num_added = 0  # Of that region's calls.
        self._gathered = _Parts(is_parallel=tools.is_parallel)
        self._feed(_OWN_CHARACTERS.sub("", opening))
        self._gathered = _Parts(is_parallel=tools.is_parallel)

    @property
    def parts(self) -> tuple[AnswerPart, ...]:
        return tuple(self._gathered.parts)

    def add_text(self, text: str) -> None:
        """Takes what ordinary tokens have spelled."""
        self._feed(self._defused(_OWN_CHARACTERS.sub("", text)))

    def add_marker(self, spelling: str) -> None:
        self._recent = ""
        self._feed(spelling)

    def finish(self, *, is_cut: bool) -> None:
        """`is_cut` if the model did not end the answer itself."""
        if self._is_reasoning:
            self._feed(SPELLED)  # A closer that is a pattern waits for one more character.
        self._feed(CUT if is_cut else END)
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
        while text:
            text = self._feed_call(self._call, text) if self._call else self._feed_regions(text)

    def _feed_regions(self, text: str) -> str:
        """Returns what follows a call's opener. That call is read apart, and a new parser takes over after it."""
        ending = text[-1] if text[-1] in (END, CUT) else ""
        events = self._regions.feed(text.removesuffix(ending))
        num_before_end = len(events)
        if ending or any(event["field"] == "tool_calls" for event in events):
            events += self._regions.finalize()[1]
        for number, event in enumerate(events):
            if event["field"] != "tool_calls":
                self._take(event, ending if number >= num_before_end else "")
            elif event["type"] == "region_close":
                opener, body, *name = event["value"]
                self._call = CallRegion(self._template, self._tools, opener, name[0] if name else None)
                self._num_added = 0
                self._regions = self._template.new_region_parser(with_calls=True, prefix=SPELLED)
                return body + ending
        return ""

    def _take(self, event: dict[str, Any], ending: str) -> None:
        """`ending` is set if only the end of the answer has caused the event."""
        watcher = self._calls_in_reasoning
        if not is_reasoning(event["field"]):
            self._add_text("content", event.get("text", ""))
        elif event["type"] == "region_chunk" and watcher:
            watcher.feed(event["text"])
        elif event["type"] == "region_chunk":
            self._add_text("reasoning", event["text"])
        else:
            for call in watcher.feed(ending or CUT) if watcher else ():
                self._gathered.add_call(call)
            self._gathered.on_marker()
            self._is_reasoning = event["type"] == "region_open"
            self._calls_in_reasoning = None
            if self._is_reasoning and self._tools.allowed and self._template.calls_stand_anywhere:
                release = functools.partial(self._add_text, "reasoning")
                self._calls_in_reasoning = CallsInReasoning(self._template, self._tools, self._hidden, release)

    def _feed_call(self, region: CallRegion, text: str) -> str:
        """Returns what follows the call's closer."""
        outcome = region.feed(text)
        if so_far := region.so_far:
            *whole, last = so_far
            self._add_calls(whole)
            if last.name and len(last.arguments) > LONG_ARGUMENTS:
                self._gathered.add_call(ToolCall(last.name, last.arguments.removesuffix("}")), is_whole=False)
        if outcome is None:
            return ""
        self._call = None
        self._add_calls(outcome.calls)
        self._add_text("content", outcome.malformed)
        if outcome.calls or outcome.malformed or outcome.rest in (END, CUT):
            return outcome.rest
        self._add_text("content", outcome.rest[:1])  # Markers without width would match here for ever.
        return outcome.rest[1:]

    def _add_calls(self, calls: list[ToolCall]) -> None:
        """All the whole calls of the region so far."""
        for call in calls[self._num_added :]:
            self._gathered.add_call(call)
        self._num_added = max(self._num_added, len(calls))

    def _add_text(self, kind: str, text: str) -> None:
        self._gathered.add_text(kind, self._shown(text))

    def _shown(self, text: str) -> str:
        for marker in self._hidden:
            text = text.replace(marker, "")
        return text.replace(SPELLED, "")
