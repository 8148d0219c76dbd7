"""A request's text, up to its first stop string."""

from collections.abc import Sequence

from autodeploy.runtime.detokenizer import Detokenizer


class Text:
    """What has been released never changes: an ending that may yet become a stop string is held back."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str], *, keep_stop: bool) -> None:
        self.stops, self._detokenizer, self._keep_stop = stops, detokenizer, keep_stop
        self._tail = ""  # The end of the text, of which the last `_unreleased` characters are still to be released.
        self._unreleased = 0
        self._is_whole = False

    def add(self, token: int, *, may_stop: bool = False) -> str | None:
        """Returns the stop string that the token completes, if any: the one that ends first, then the longest."""
        return self._append(self._detokenizer.add(token), may_stop)

    def finish(self, *, may_stop: bool = False) -> str | None:
        """No more tokens will come."""
        stop = None if self._is_whole else self._append(self._detokenizer.flush(), may_stop)
        self._is_whole = True
        return stop

    def release(self) -> str:
        """The text that is new since the last call."""
        start = len(self._tail) - self._unreleased
        undecided = () if self._is_whole or self._keep_stop or not self.stops else range(start, len(self._tail))
        end = next((at for at in undecided if self._begins_a_stop(self._tail[at:])), len(self._tail))
        released, self._unreleased = self._tail[start:end], len(self._tail) - end
        self._tail = self._tail[-max(map(len, self.stops), default=1) :]
        return released

    def _begins_a_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self.stops)

    def _append(self, piece: str, may_stop: bool) -> str | None:
        before = len(self._tail)
        self._tail += piece
        self._unreleased += len(piece)
        starts = {stop: self._tail.find(stop, max(before - len(stop) + 1, 0)) for stop in self.stops if may_stop}
        if not (found := [(start + len(stop), start, stop) for stop, start in starts.items() if start >= 0]):
            return None
        end, start, stop = min(found)
        cut = end if self._keep_stop else start
        self._unreleased -= len(self._tail) - cut
        self._tail, self._is_whole = self._tail[:cut], True
        return stop
