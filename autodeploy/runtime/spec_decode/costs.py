"""What a pass of n rows costs on this machine, learnt from the passes that run anyway."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# The row counts whose times are learnt. Kernels work in tiles, so among few rows each count has a time of its own.
_ROW_COUNTS = (*range(1, 11), 12, 14, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256, 512, 2048)
_MOST_ROWS = 2**24
# The least and the most rows at which computing them may take as long as streaming the weights. They are
# guessed high, since rows that look dear are never tried.
_TARGET_KNEES = 2, 64
_DRAFTER_KNEES = 1.5, 16
_GPU_KNEES = 100, 1000
# Standard deviations of log seconds:
_LEVEL = 1.0  # of the first timing, which runs cold,
_NOISE = 0.08  # of any other,
_SPEED_DRIFT = 0.02  # of the change in the machine's speed from one timing to the next,
_KNEE_DRIFT = 0.01  # of the change in its knee,
_BEND = 0.06  # of a curve's departure from a roofline over an octave of rows,
_STAIR = 0.03  # and of its departure at one row count.
_OUTLIER = 2  # Standard deviations, beyond which a timing says little about the curve.
_COLD_TIMINGS = 8
_MEMORY = 500  # Timings, over which departures from the roofline are forgotten.
_MOST_IDLE_SHARE = 0.25  # More is a drafter's catching up, and not a head's reading.
_SAMPLING_SECONDS = 0.025  # Like steps are learnt from once in this time.


class StepCost(NamedTuple):
    """The rows and the seconds of a step's parts."""

    target_rows: int
    target_seconds: float  # The step's period less the drafter's time.
    first_pass_rows: int = 0  # Of the drafter, if it drafted.
    first_pass_seconds: float = 0.0
    later_pass_rows: Sequence[int] = ()  # Of each later pass that ran. On a GPU, a pass runs even with no rows.
    later_pass_seconds: float = 0.0


def _rooflines(rows: np.ndarray, knees: tuple[float, float]) -> np.ndarray:
    """The log seconds at `rows` of the machines that there may be, a row for each."""
    bends = itertools.product(np.geomspace(*knees, 9), (1, 3, 9))
    return np.array([np.log1p((rows / knee) ** sharpness) / sharpness for knee, sharpness in bends])


def _departures(rows: np.ndarray) -> np.ndarray:
    """The covariance of a real curve's departures from its roofline. Stairs matter less among many rows."""
    octaves_apart = np.log2(rows[:, None] / rows)
    return _BEND**2 * np.exp(-(octaves_apart**2) / 2) + np.diag((_STAIR * np.minimum(8 / rows, 1)) ** 2)


class CostCurve:
    """The seconds of a pass by its rows: a Kalman filter over their logarithms at each of `row_counts`.

    It starts from all rooflines that bend between the two `knees`, so a few timings give the whole curve, and no step
    is ever run just to be timed. Further ones show the real curve wherever passes run.
    """

    def __init__(self, knees: tuple[float, float], row_counts: Sequence[int] = _ROW_COUNTS) -> None:
        self._num_timings = 0
        self._was_slow = False
        self._row_counts = row_counts
        self._rows = np.array([*row_counts, _MOST_ROWS], float)
        rooflines, departures = _rooflines(self._rows[:-1], knees), _departures(self._rows[:-1])
        self._usual_shape, shapes = rooflines.mean(0), np.cov(rooflines, rowvar=False)
        prior = _LEVEL**2 + shapes + departures
        # The state is the curve at the machine's first speed, and then how much slower the machine is now.
        self._state = np.append(self._usual_shape, 0)
        self._covariance = np.pad(prior, (0, 1))
        self._drift = np.pad(shapes * _KNEE_DRIFT**2 + departures * 2 / _MEMORY, (0, 1))
        self._drift[-1, -1] = _SPEED_DRIFT**2
        self._forgetting = np.linalg.solve(prior, departures).T / _MEMORY
        self._tabulate()

    @property
    def is_measured(self) -> bool:
        return self._num_timings > 0

    @property
    def slowdown(self) -> float:
        """How much longer all passes take than they did at first."""
        return math.exp(self._state[-1])

    def seconds(self, rows: np.ndarray | float) -> np.ndarray:
        return np.asarray(np.interp(rows, self._rows, self._seconds))

    def loosen(self) -> None:
        """Lets the next few timings outweigh what is known of the curve's level."""
        self._covariance[:-1, :-1] += _LEVEL**2

    def observe(self, rows: float, seconds: float) -> None:
        weights = self._weights(rows)
        beyond = max(rows / self._row_counts[-1], 1)
        error = math.log(max(seconds / beyond, 1e-9)) - weights @ self._state
        if self.is_measured:
            self._correct(weights, error)
        else:  # A first pass runs cold, so it sets the level but brings no certainty.
            self._state[:-1] += error
        self._num_timings += 1
        self._tabulate()

    def _weights(self, rows: float) -> np.ndarray:
        """What each entry of the state adds to the log seconds of such a pass."""
        weights = np.zeros(len(self._state))
        weights[-1] = 1
        above = bisect.bisect_left(self._row_counts, rows, hi=len(self._row_counts) - 1)
        if above and rows < self._row_counts[above]:
            fewer, more = self._row_counts[above - 1 : above + 1]
            weights[above - 1] = math.log(more / rows) / math.log(more / fewer)
        weights[above] = 1 - weights[:-1].sum()
        return weights

    def _correct(self, weights: np.ndarray, error: float) -> None:
        self._covariance += self._drift
        shared = self._covariance @ weights
        variance = weights @ shared + _NOISE**2
        surprise = max((error / _OUTLIER) ** 2 - variance, 0)
        # One slow pass may be a stall. A second, or a fast one, shows that the machine's speed has changed.
        was_slow, self._was_slow = self._was_slow, bool(surprise and error > 0)
        if error < 0 or was_slow:
            changed = slice(-1, None) if self._num_timings > _COLD_TIMINGS else slice(-1)  # Or the first were off.
            self._covariance[changed, changed] += surprise
            shared[changed] += surprise
        gain = shared / (variance + surprise)
        self._state += gain * error
        self._covariance -= gain[:, None] * shared
        # A row count that a stall made look dear is avoided, so only forgetting can mend it.
        self._state[:-1] -= self._forgetting @ (self._state[:-1] - self._usual_shape)

    def _tabulate(self) -> None:
        seconds = np.exp(self._state + self._state[-1])
        seconds[-1] = seconds[-2] * _MOST_ROWS / self._row_counts[-1]
        self._seconds = np.minimum.accumulate(seconds[::-1])[::-1].copy()  # More rows never take less time.


class Costs:
    """The target's and the drafter's passes. `buckets` are the row counts to which a GPU pads its steps.

    The drafter's are kept relative to the machine's speed, which the target's show even while the drafter is idle.
    """

    def __init__(self, buckets: Sequence[int] = ()) -> None:
        self.is_gpu = bool(buckets)
        self._buckets = np.array(buckets)
        self._target = CostCurve(_GPU_KNEES, buckets) if buckets else CostCurve(_TARGET_KNEES)
        self._first_pass = CostCurve(_GPU_KNEES if buckets else _DRAFTER_KNEES)
        self._later_pass = CostCurve(_GPU_KNEES if buckets else _DRAFTER_KNEES)
        self.idle_drafter_share = 0.0  # Of the target's time, what the drafter takes in steps that draft nothing.
        self._last_rows = 0
        self._unsampled_seconds = 0.0

    def observe(self, cost: StepCost) -> None:
        if cost.target_rows == self._last_rows and self._unsampled_seconds < _SAMPLING_SECONDS:
            self._unsampled_seconds += cost.target_seconds
            return
        self._last_rows, self._unsampled_seconds = cost.target_rows, cost.target_seconds
        self._target.observe(float(self._padded(cost.target_rows)), cost.target_seconds)
        slowdown = self._target.slowdown
        if cost.first_pass_rows:
            self._first_pass.observe(cost.first_pass_rows, cost.first_pass_seconds / slowdown)
        else:
            share = min(float(cost.first_pass_seconds / max(cost.target_seconds, 1e-9)), _MOST_IDLE_SHARE)
            self.idle_drafter_share += (share - self.idle_drafter_share) / 16
        if passes := len(cost.later_pass_rows):
            self._later_pass.observe(sum(cost.later_pass_rows) / passes, cost.later_pass_seconds / passes / slowdown)

    def doubt_drafter(self) -> None:
        self._first_pass.loosen()
        self._later_pass.loosen()

    def target(self, rows: np.ndarray | float) -> np.ndarray:
        return self._target.seconds(self._padded(rows))

    def target_row(self, rows: float) -> float:
        """What a row adds to steps of about this size, whatever the stairs and the buckets there."""
        fewer, more = max(0.75 * rows, 1), 1.25 * rows + 1
        return float(self._target.seconds(more) - self._target.seconds(fewer)) / (more - fewer)

    def first_pass(self, rows: np.ndarray | float) -> np.ndarray:
        """What was never timed is taken to be free, so that it is tried."""
        return self._first_pass.seconds(rows) * (self._target.slowdown * self._first_pass.is_measured)

    def later_pass(self, rows: np.ndarray | float) -> np.ndarray:
        """At most a first pass's time, or else one stall could keep later passes from ever being timed again."""
        if not self._later_pass.is_measured:
            return self.first_pass(rows) / 2
        return np.asarray(np.minimum(self._later_pass.seconds(rows) * self._target.slowdown, self.first_pass(rows)))

    def drafting(self, batch_size: int, fed_nodes: np.ndarray, num_tokens: float) -> float:
        """A step's passes, if each sequence has `num_tokens` to read and then grows a tree like one of `fed_nodes`."""
        return float(self.first_pass(batch_size * num_tokens) + self.later_passes(batch_size, fed_nodes[:, 1:]).sum())

    def later_passes(self, batch_size: int, fed_nodes: np.ndarray) -> np.ndarray:
        """The mean seconds a step of each pass. `fed_nodes` has a row for each tree, with its nodes in each pass."""
        rows = fed_nodes.sum(0) * (batch_size / len(fed_nodes))
        if self.is_gpu:
            return self.later_pass(rows)
        chances = 1 - ((fed_nodes == 0).sum(0) / len(fed_nodes)) ** batch_size  # That some sequence has a node to grow.
        return np.asarray(chances * self.later_pass(rows / np.maximum(chances, 1e-9)))

    def _padded(self, rows: np.ndarray | float) -> np.ndarray | float:
        if not self.is_gpu:
            return rows
        return np.maximum(self._buckets.take(self._buckets.searchsorted(rows), mode="clip"), rows)
