"""Feeds a chat answer to its parser: the text that the caller sees, and the control tokens where they fell in it."""

from collections import deque
from collections.abc import Collection, Iterable
from typing import NamedTuple

from autodeploy.chat.prompt import AnswerPlan
from autodeploy.core.outputs import AnswerPart
from autodeploy.runtime.output.detokenizer import Detokenizer
from autodeploy.runtime.output.stop_checker import Finish


class _Marker(NamedTuple):
    """A control token's place in the text. One that the text leaves out has no width."""

    start: int
    end: int
    spelling: str


class AnswerReader:
    """Stop strings hold the text back and cut it, so the tokens run ahead, and a marker waits for the text to reach it.

    `detokenizer` is like the one that makes the text. `hidden` are the tokens that the text leaves out.
    """

    def __init__(self, plan: AnswerPlan, detokenizer: Detokenizer, hidden: Collection[int]) -> None:
        self._parser = plan.new_parser(hidden)
        self._spellings = plan.form.markers
        self._detokenizer = detokenizer
        self._hidden = hidden
        self._num_decoded = 0
        self._num_fed = 0
        self._waiting: deque[_Marker] = deque()

    @property
    def parts(self) -> tuple[AnswerPart, ...]:
        return self._parser.parts

    def add(self, tokens: Iterable[int], text: str, finish: Finish | None) -> None:
        """Takes the new tokens, and all of the text so far."""
        if self._spellings:
            for token in tokens:
                self._place(token)
        while self._waiting and self._waiting[0].end <= len(text):
            marker = self._waiting.popleft()
            self._parser.add_text(text[self._num_fed : marker.start])
            self._parser.add_marker(marker.spelling)
            self._num_fed = max(self._num_fed, marker.end)
        end = min(len(text), self._waiting[0].start) if self._waiting and not finish else len(text)
        self._parser.add_text(text[self._num_fed : end])
        self._num_fed = max(self._num_fed, end)
        if finish:
            self._parser.finish(is_cut=finish != Finish("stop"))

    def _place(self, token: int) -> None:
        piece = "" if token in self._hidden else self._detokenizer.add(token)
        if (spelling := self._spellings.get(token)) is not None:
            if (found := piece.rfind(spelling)) >= 0:
                start, width = self._num_decoded + found, len(spelling)
            else:  # It follows any U+FFFD that is held back as a possible start of a character.
                start, width = self._num_decoded + len(piece) + len(self._detokenizer.flush()), 0
            self._waiting.append(_Marker(start, start + width, spelling))
        self._num_decoded += len(piece)
