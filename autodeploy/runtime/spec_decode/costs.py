"""What a pass of n rows costs on this machine, learnt from the passes that run anyway."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_SHARPNESS = 5  # Of the bend from memory-bound to compute-bound.
# Variances of log seconds: of one timing, and of the drift in a step of the machine's speed and of the bend's place.
_NOISE = 0.1**2
_SPEED_DRIFT = 0.02**2
_KNEE_DRIFT = 0.01**2
_OUTLIER = 2.5  # Standard deviations.


class StepCost(NamedTuple):
    """The rows and the seconds of a step's parts."""

    target_rows: int
    target_seconds: float  # The step's period less the drafter's time.
    first_pass_rows: int = 0  # Of the drafter, if it drafted.
    first_pass_seconds: float = 0.0
    later_pass_rows: Sequence[int] = ()  # Of each later pass that ran. On a GPU, a pass runs even with no rows.
    later_pass_seconds: float = 0.0


class CostModel:
    """A roofline: a pass takes the time to stream its weights, or the time to compute its rows, whichever is longer.

    Decode steps teach the first and prefill the second, so no step is ever run just to be timed. The first guess is
    that the two are equal at `knee` rows. Where passes are padded to `buckets`, all rows of a bucket cost the same.
    """

    def __init__(self, knee: float, buckets: Sequence[int] = ()) -> None:
        self.is_measured = False
        self._buckets = buckets
        self._memory_seconds = 1.0
        self._row_seconds = 1 / knee
        self.loosen()

    def loosen(self) -> None:
        """Lets the next few timings outweigh all that is known."""
        # The two logarithms' uncertainty is mostly shared: the machine's speed is less known than its knee.
        self._memory_variance = self._row_variance = 1.25
        self._covariance = 1.0

    def seconds(self, rows: float) -> float:
        compute_seconds = self._row_seconds * self._padded(rows)
        return (self._memory_seconds**_SHARPNESS + compute_seconds**_SHARPNESS) ** (1 / _SHARPNESS)

    def seconds_of_each(self, rows: np.ndarray) -> np.ndarray:
        if self._buckets:
            padded = np.take(self._buckets, np.searchsorted(self._buckets, rows), mode="clip")
            rows = np.maximum(padded, rows)
        return (self._memory_seconds**_SHARPNESS + (self._row_seconds * rows) ** _SHARPNESS) ** (1 / _SHARPNESS)

    def observe(self, rows: float, seconds: float) -> None:
        """One step of a Kalman filter. It blames each of the two times by how much that bounds this pass."""
        error = math.log(max(seconds, 1e-9) / self.seconds(rows))
        if not self.is_measured:  # A first pass runs cold, so it sets the level but brings no certainty.
            self.is_measured = True
            self._memory_seconds *= math.exp(error)
            self._row_seconds *= math.exp(error)
            return
        # These shares bend more gently than the roofline, or a knee that was guessed far too low would never move.
        memory_share = self._memory_seconds / (self._memory_seconds + self._row_seconds * self._padded(rows))
        row_share = 1 - memory_share
        memory_gain = self._memory_variance * memory_share + self._covariance * row_share
        row_gain = self._covariance * memory_share + self._row_variance * row_share
        variance = memory_gain * memory_share + row_gain * row_share + _NOISE
        bound = _OUTLIER * math.sqrt(variance)
        error = min(max(error, -bound), bound)
        self._memory_seconds *= math.exp(error * memory_gain / variance)
        self._row_seconds *= math.exp(error * row_gain / variance)
        self._memory_variance += _SPEED_DRIFT + _KNEE_DRIFT - memory_gain**2 / variance
        self._row_variance += _SPEED_DRIFT + _KNEE_DRIFT - row_gain**2 / variance
        self._covariance += _SPEED_DRIFT - memory_gain * row_gain / variance

    def _padded(self, rows: float) -> float:
        index = bisect.bisect_left(self._buckets, rows)
        return self._buckets[index] if index < len(self._buckets) else rows
