"""Finds stop strings in a sequence's text as it grows."""

from collections.abc import Sequence

from autodeploy.runtime.output.detokenizer import Detokenizer


class StopStringChecker:
    """The text up to the first stop string. An ending that may yet become one is held back, so text never shrinks."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str], *, keep_stop: bool) -> None:
        self._detokenizer = detokenizer
        self._stops = stops
        self._keep_stop = keep_stop
        self._tail = ""  # The end of the text, of which the last `_unreleased` characters are still to be released.
        self._unreleased = 0
        self._is_finished = False

    def add(self, token: int, *, may_stop: bool = False) -> str | None:
        """Returns the stop string that the token completes, if any: the one that ends first, then the longest."""
        return self._append(self._detokenizer.add(token), may_stop)

    def finish(self, *, may_stop: bool = False) -> str | None:
        """As `add`, for the text that the detokenizer still holds when no more tokens will come."""
        stop = None if self._is_finished else self._append(self._detokenizer.flush(), may_stop)
        self._is_finished = True
        return stop

    def release(self) -> str:
        """The text that is new since the last call."""
        start = len(self._tail) - self._unreleased
        end = len(self._tail)
        if not (self._is_finished or self._keep_stop):
            end = next((at for at in range(start, end) if self._begins_a_stop(self._tail[at:])), end)
        released = self._tail[start:end]
        self._unreleased = len(self._tail) - end
        self._tail = self._tail[-max(map(len, self._stops)) :]
        return released

    def _begins_a_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)

    def _append(self, piece: str, may_stop: bool) -> str | None:
        before = len(self._tail)
        self._tail += piece
        self._unreleased += len(piece)
        if not may_stop:
            return None
        starts = {stop: self._tail.find(stop, max(before - len(stop) + 1, 0)) for stop in self._stops}
        found = [(start + len(stop), start, stop) for stop, start in starts.items() if start >= 0]
        if not found:
            return None
        end, start, stop = min(found)
        cut = end if self._keep_stop else start
        self._unreleased -= len(self._tail) - cut
        self._tail = self._tail[:cut]
        self._is_finished = True
        return stop
