"""Finds the runs that repeat in a sequence, and the runs that repeat within those."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np


class Repeat(NamedTuple):
    """A run that repeats: `times` copies, each `period` long, from `start`. `body` is the first copy, folded."""

    start: int
    period: int
    times: int
    body: list["int | Repeat"]


def _best(codes: np.ndarray) -> tuple[int, int, int]:
    """The start, period and number of the copies that save the most."""
    best = 0, 0, 1
    for period in range(1, len(codes) // 2 + 1):
        edges = np.flatnonzero(np.concatenate([[True], codes[period:] != codes[:-period], [True]]))
        longest = int(np.diff(edges).argmax())
        times = 1 + int(edges[longest + 1] - edges[longest] - 1) // period
        if period * (times - 1) > max(best[1] * (best[2] - 1), 1):
            best = int(edges[longest]), period, times
    return best


def fold(labels: Sequence[Hashable]) -> list[int | Repeat]:
    """Folds the repeated runs of `labels`. Returns the indices and repeats to show, in order."""
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(label, len(numbers)) for label in labels])

    def part(low: int, high: int) -> list[int | Repeat]:
        start, period, times = _best(codes[low:high])
        if times == 1:
            return list(range(low, high))
        start += low
        return [
            *part(low, start),
            Repeat(start, period, times, part(start, start + period)),
            *part(start + period * times, high),
        ]

    return part(0, len(codes))
