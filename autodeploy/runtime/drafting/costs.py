"""What a pass of n rows costs on this machine, learnt from the passes that are run anyway."""

import math
from collections.abc import Sequence

import numpy as np

_ROWS = np.array([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 18, 24, 32, 48, 64, 128, 256, 1024])
# Variances of log seconds: of the level, of the slope, of bumps for each e-fold of rows, of a timing, of a new load.
_LEVEL, _SLOPE, _BUMPS, _NOISE, _JOLT = 1.0, 0.1, 0.025, 0.08**2, 0.25**2
_KEPT_PER_STEP = 0.9995
_OUTLIER = 2.5  # Standard deviations.
_LISTED_ROWS = 600
_OPTIMISM = 0.5
_LEAST_GROWTH = 0.03  # No row is free: seconds grow at least as this power of the rows.


def _prior(log_rows: np.ndarray) -> np.ndarray:
    """Slopes within about an e-fold of rows are alike."""
    rises = np.tri(len(log_rows)) * np.diff(log_rows, prepend=0)
    slopes = _SLOPE * np.exp(-np.abs(np.subtract.outer(log_rows, log_rows)))
    return _LEVEL + rises @ slopes @ rises.T + _BUMPS * np.minimum.outer(log_rows, log_rows)


class Curve:
    """Seconds at rising numbers of rows: straight between them, and in proportion beyond the last."""

    def __init__(self, rows: np.ndarray, seconds: np.ndarray) -> None:
        self.rows, self.seconds = rows, seconds
        self._first = self(np.arange(_LISTED_ROWS)).tolist()

    def __call__(self, rows: float | np.ndarray) -> np.ndarray:
        return np.interp(rows, self.rows, self.seconds) * np.maximum(np.divide(rows, self.rows[-1]), 1)

    def at(self, rows: int) -> float:
        """For use in every step: a call into numpy is slow once the weights have swept the caches."""
        return self._first[rows] if rows < _LISTED_ROWS else float(self(rows))


class CostModel:
    """A Kalman filter over log seconds at fixed row counts. Time is counted in steps.

    The machine's speed drifts far more than the curve's shape does, so a slow spell is not blamed on the row count that
    met it. What has not been seen for long becomes uncertain again, and `curve` errs on the cheap side of what is
    uncertain. The first guess is a roofline that bends at `knee` rows. Where passes are padded to `buckets`, those are
    the row counts, and all the rows of a bucket cost the same.
    """

    def __init__(self, knee: float, buckets: Sequence[int] = ()) -> None:
        self._rows, self._is_padded = np.array(buckets) if buckets else _ROWS, bool(buckets)
        self._log_rows = np.log(self._rows)
        self._guess, self._prior = np.log1p((self._rows / knee) ** 2) / 2, _prior(self._log_rows)
        self._mean, self._covariance = self._guess.copy(), self._prior.copy()
        self._aged = 0
        self.is_measured = False

    def observe(self, rows: float, seconds: float, step: int, *, under_new_load: bool = False) -> None:
        """`under_new_load` says that other things than the rows have changed, such as the contexts' lengths."""
        self._age(step)
        weights = self._weights(rows)
        surprise = math.log(max(seconds, 1e-9) / max(rows / self._rows[-1], 1)) - weights @ self._mean
        if not self.is_measured:  # A first pass runs cold, so it sets the level but brings no certainty.
            self._guess, self._mean, self.is_measured = self._guess + surprise, self._mean + surprise, True
            return
        if under_new_load:
            self._covariance += _JOLT
        shared = self._covariance @ weights
        variance = weights @ shared + _NOISE
        bound = _OUTLIER * math.sqrt(variance)
        self._mean += shared * (min(max(surprise, -bound), bound) / variance)
        self._covariance -= np.outer(shared, shared / variance)
        self._guess += weights @ (self._mean - self._guess)  # Only the shape drifts back to the first guess.

    def curve(self, step: int) -> Curve:
        self._age(step)
        hoped = self._mean - _OPTIMISM * np.sqrt(self._covariance.diagonal())
        growth = _LEAST_GROWTH * self._log_rows
        seconds = np.exp(np.maximum.accumulate(hoped - growth) + growth)
        if not self._is_padded:
            return Curve(self._rows, seconds)
        edges = np.stack([np.append(0, self._rows[:-1] + 1), self._rows], 1).flatten()
        return Curve(edges, seconds.repeat(2))

    def doubt(self, rows: int, others: np.ndarray) -> np.ndarray:
        """The variance of the logarithm of each other row count's cost, relative to that of `rows`."""
        differences = self._weights(others) - self._weights(rows)
        return (differences @ self._covariance * differences).sum(1)

    def _weights(self, rows: float | np.ndarray) -> np.ndarray:
        numbers = np.arange(len(self._rows))
        places = (
            np.searchsorted(self._rows[:-1], rows)
            if self._is_padded
            else np.interp(np.log(rows), self._log_rows, numbers)
        )
        return np.maximum(1 - np.abs(np.subtract.outer(places, numbers)), 0)

    def _age(self, step: int) -> None:
        if step > self._aged:
            kept, self._aged = _KEPT_PER_STEP ** (step - self._aged), step
            self._mean = self._guess + kept * (self._mean - self._guess)
            self._covariance = self._prior + kept**2 * (self._covariance - self._prior)
