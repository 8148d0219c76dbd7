"""Whom the drafter drafts for: the sequences that repay it, or else now and then one, as a trial."""

import numpy as np

_TRIAL_SHARE = 0.005  # Of the time.
_TRIAL_TREES = 24
_MOST_DEBT = 2  # Steps of the target, by which a trial may overdraw.


def profitable_readers(savings: np.ndarray, shared_seconds: float) -> np.ndarray:
    """The best choice of sequences, given what the drafter would save on each one's tokens if it drafted for all.

    Part of a pass costs the same for one sequence as for all. Each that goes without leaves its share of that,
    `shared_seconds` a token, to the others.
    """
    ranked = np.sort(savings)[::-1]
    totals = ranked.cumsum() - shared_seconds * np.arange(len(ranked))[::-1]
    best = totals.argmax()
    return np.asarray((savings >= ranked[best]) & (totals[best] > 0))


class Trials:
    """The text or the machine may change while the drafter is idle, so it saves up a share of the time for trials."""

    def __init__(self) -> None:
        self._saved_seconds = 0.0
        self._asked_seconds = 0.0  # What the last trial on offer would have cost.
        self._trees_left = 0
        self._num_unread = 0

    @property
    def is_running(self) -> bool:
        return self._trees_left > 0

    @property
    def is_possible(self) -> bool:
        return self._saved_seconds > self._asked_seconds or self._trees_left > 0

    def on_step(self, target_seconds: float, drafter_seconds: float) -> None:
        self._saved_seconds += _TRIAL_SHARE * target_seconds
        if self._trees_left > 0:
            self._saved_seconds -= drafter_seconds
            if self._saved_seconds < -_MOST_DEBT * target_seconds:
                self._trees_left = 0

    def on_trees(self, count: int) -> None:
        self._trees_left -= count

    def forget_offer(self) -> None:
        """A sequence with less to read may have come."""
        self._asked_seconds = 0

    def cancel(self) -> None:
        self._saved_seconds = self._trees_left = 0

    def offer(self, num_unread: int, seconds: float) -> None:
        """Starts, continues or ends a trial, given the sequence with the least to read and its first pass's time."""
        goes_on = self.is_running and num_unread <= self._num_unread  # Reading a long text takes several steps.
        self._num_unread, self._asked_seconds = num_unread, seconds
        if not goes_on:
            self._trees_left = _TRIAL_TREES if seconds <= self._saved_seconds else 0
