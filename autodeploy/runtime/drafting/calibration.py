"""Learns how often drafts are right, from what their sources claim and what the target then says.

A chance is a logistic function: the source's own log-odds, plus a few biases, each of which is tracked with its
uncertainty. Broad biases drift quickly, so that they follow a change of text; narrow ones learn the source's habits.
"""

import math
from collections import defaultdict
from typing import NamedTuple

_EXTREME = 6.0  # The log-odds beyond which a source is not believed.
_LEVELS = 4
_BROAD_DRIFT, _NARROW_DRIFT, _REQUEST_DRIFT = 3e-4, 5e-5, 3e-3


class Bias:
    __slots__ = ("drift", "mean", "variance")

    def __init__(self, drift: float = _NARROW_DRIFT) -> None:
        self.mean, self.variance, self.drift = 0.0, 0.3, drift

    @classmethod
    def for_a_request(cls) -> "Bias":
        return cls(_REQUEST_DRIFT)


class Estimate(NamedTuple):
    """The chance of a draft whose parent is right, and what went into it."""

    chance: float
    biases: tuple[Bias, ...]

    def learn(self, *, was_right: bool) -> None:
        """One step of a Kalman filter with a diagonal covariance."""
        slope = self.chance * (1 - self.chance)
        spread = 1 + slope * sum(bias.variance for bias in self.biases)
        for bias in self.biases:
            gain = bias.variance / spread
            bias.mean += gain * (was_right - self.chance)
            bias.variance = min(bias.variance * (1 - gain * slope) + bias.drift, 1)


def _log_odds(chance: float) -> float:
    odds = math.log((chance + 1e-9) / (1 + 1e-9 - chance))
    return -_EXTREME if odds < -_EXTREME else _EXTREME if odds > _EXTREME else odds


def _estimate(log_odds: float, *biases: Bias) -> Estimate:
    for bias in biases:
        log_odds += bias.mean
    return Estimate(0.5 + 0.5 * math.tanh(log_odds / 2), biases)


class Calibration:
    def __init__(self) -> None:
        self._model, self._suffix = Bias(_BROAD_DRIFT), Bias(_BROAD_DRIFT)
        self._narrow: defaultdict[tuple[object, ...], Bias] = defaultdict(Bias)

    def of_model(self, claimed: float, level: int, *, is_first: bool) -> Estimate:
        odds, narrow = _log_odds(claimed), self._narrow
        return _estimate(odds, self._model, narrow["level", min(level, _LEVELS)], narrow["model", is_first, odds // 1])

    def of_suffix(self, claimed: float, request: Bias) -> Estimate:
        odds = _log_odds(claimed)
        return _estimate(odds, self._suffix, request, self._narrow["suffix", odds // 0.5])

    def of_both(self, model: float, suffix: float) -> Estimate:
        """From the two chances above, after a node to which both sources gave children. One that passed gives 0."""
        odds, sources = _log_odds(1 - (1 - model) * (1 - suffix)), (model > 0, suffix > 0)
        return _estimate(odds, self._narrow[sources], self._narrow[sources, int(model * 4), int(suffix * 4)])
