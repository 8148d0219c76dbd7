"""Finds the calls with which a model ends an answer whose reasoning it has never closed."""

from collections.abc import Callable, Collection

import regex

from autodeploy.chat.calls.cursor import CUT, END, SPELLED, Cursor, Match, Reading
from autodeploy.chat.calls.literals import alternatives
from autodeploy.chat.calls.region import CallRegion
from autodeploy.chat.response_template import ResponseTemplate
from autodeploy.chat.tools import Tools
from autodeploy.core.outputs import ToolCall


class CallsInReasoning:
    """Passes one stretch of reasoning on to `release`, but holds back calls for as long as nothing follows them."""

    def __init__(
        self, template: ResponseTemplate, tools: Tools, hidden: Collection[str], release: Callable[[str], None]
    ) -> None:
        self._template = template
        self._tools = tools
        self._release = release
        self._opener = regex.compile(f"(?:{template.call_opener})|(?P<ending>[{END}{CUT}])")
        self._trailer = regex.compile(f"{template.content_closer or '(?!)'}|{alternatives([*hidden, SPELLED])}")
        self._cursor = Cursor("")
        self._watching = self._watch()

    def feed(self, text: str) -> list[ToolCall]:
        """The last text is `END` if it ends the answer, and then gives the calls. Otherwise it is `CUT`."""
        self._cursor.text += text
        try:
            next(self._watching)
        except StopIteration as ended:
            return ended.value
        return []

    def _watch(self) -> Reading[list[ToolCall]]:
        cursor = self._cursor
        while True:
            stretch, found = yield from cursor.next_stretch(self._opener)
            self._release(stretch)
            if found and found["ending"]:
                return []
            if found and (calls := (yield from self._last_calls(found))):
                return calls
            if found:
                cursor.at = min(max(cursor.at, found.start() + 1), len(cursor.text.rstrip(END + CUT)))
                self._release(cursor.text[found.start() : cursor.at])

    def _last_calls(self, opener: Match) -> Reading[list[ToolCall]]:
        """None at all, if anything else follows them."""
        cursor = self._cursor
        calls: list[ToolCall] = []
        while opener and not opener["ending"]:
            region = CallRegion(self._template, self._tools, opener[0], opener.groupdict().get("name"))
            num_fed = cursor.at
            while not (outcome := region.feed(cursor.text[num_fed:])):
                if region.is_malformed:
                    return []
                num_fed = len(cursor.text)
                yield
            if outcome.malformed or not outcome.calls:
                return []
            calls += outcome.calls
            cursor.at = len(cursor.text) - len(outcome.rest)
            yield from cursor.skip_space()
            while not (opener := (yield from cursor.match(self._opener))) and (yield from cursor.match(self._trailer)):
                yield from cursor.skip_space()
        return calls if opener and opener[0] == END else []
