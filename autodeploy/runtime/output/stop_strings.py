"""Finds stop strings in a sequence's text as it grows."""

from collections.abc import Sequence

from autodeploy.runtime.output.detokenizer import Detokenizer
from autodeploy.runtime.reasoning import ReasoningState


class StopStringChecker:
    """The text up to the first stop string. An ending that may yet become one is held back, so text never shrinks.

    No stop string counts within the `reasoning`, its markers, or the line breaks that follow it.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
        stops: Sequence[str],
        *,
        keep_stop: bool,
        reasoning: ReasoningState | None = None,
    ) -> None:
        self._reasoning = reasoning
        self._has_reasoned = False
        self._detokenizer = detokenizer
        self._stops = stops
        self._keep_stop = keep_stop
        self._tail = ""  # The end of the text, of which the last `_unreleased` characters are still to be released.
        self._unreleased = 0
        self._unsearched = 0  # The last characters, which wait until they are known to open no reasoning.
        self._may_stop_unsearched = False
        self._num_counting = 0  # The last characters, which follow any reasoning.
        self._is_finished = False

    def add(self, token: int, *, may_stop: bool = False) -> str | None:
        """Returns the stop string that the token completes, if any: the one that ends first, then the longest."""
        piece = self._detokenizer.add(token)
        self._append(piece)
        if before := self._reasoning:
            after = self._reasoning = before.after(token)
            if after.is_inside:
                self._num_counting = 0
            elif before.is_inside:
                _, found, rest = piece.rpartition(before.markers.end[-1])
                self._num_counting = len(rest) if found else 0
            elif not after.is_over and (after.unfinished or not after.markers.repeats):
                self._may_stop_unsearched = may_stop
                return None
            self._has_reasoned |= after.is_inside or before.is_inside
        return self._search(may_stop)

    def finish(self, *, may_stop: bool = False) -> str | None:
        """As `add`, for the text that the detokenizer still holds when no more tokens will come."""
        if self._is_finished:
            return None
        may_stop = may_stop or (self._may_stop_unsearched and self._unsearched > 0)
        self._append(self._detokenizer.flush())
        stop = self._search(may_stop and not (self._reasoning and self._reasoning.is_inside))
        self._is_finished = True
        return stop

    def release(self) -> str:
        """The text that is new since the last call."""
        start = len(self._tail) - self._unreleased
        end = len(self._tail) - self._unsearched
        if not (self._is_finished or self._keep_stop):
            end = next((at for at in range(start, end) if self._begins_a_stop(self._tail[at:end])), end)
        released = self._tail[start:end]
        self._unreleased = len(self._tail) - end
        self._tail = self._tail[-max(map(len, self._stops)) - self._unsearched :]
        return released

    def _begins_a_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)

    def _append(self, piece: str) -> None:
        self._tail += piece
        self._unreleased += len(piece)
        self._unsearched += len(piece)
        self._num_counting += len(piece)

    def _search(self, may_stop: bool) -> str | None:
        before = len(self._tail) - self._unsearched
        if self._has_reasoned and self._num_counting <= self._unsearched:  # Nothing has counted since.
            self._num_counting = len(self._tail[len(self._tail) - self._num_counting :].lstrip("\n"))
        self._unsearched = 0
        if not may_stop:
            return None
        first = max(len(self._tail) - self._num_counting, 0)
        starts = {stop: self._tail.find(stop, max(before - len(stop) + 1, first)) for stop in self._stops}
        found = [(start + len(stop), start, stop) for stop, start in starts.items() if start >= 0]
        if not found:
            return None
        end, start, stop = min(found)
        cut = end if self._keep_stop else start
        self._unreleased -= len(self._tail) - cut
        self._tail = self._tail[:cut]
        self._is_finished = True
        return stop
