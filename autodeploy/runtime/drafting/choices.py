"""The planner's two choices, as functions of given costs: how far to draft, and which drafts to verify."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autodeploy.runtime.drafting.costs import Curve
from autodeploy.runtime.drafting.outlook import CHANCES, LEAST_CHANCE, THRESHOLDS, Prospects

_MARGIN = 1.02  # What the model must promise over doing without it.
_CHANCES = np.concatenate([[0], CHANCES])


class Costs(NamedTuple):
    """Seconds by rows: of a step without its drafting, of the drafter's first pass, and of each later one."""

    verify: Curve
    first: Curve
    later: Curve


class Policy(NamedTuple):
    depth: int  # 0 does without the model.
    threshold: float  # The least chance at which it gives a node children.
    rate: float  # The tokens a second to be expected.
    saving: float  # The seconds that the model saves on each token.


def _outcomes(drafts: np.ndarray, verify: Curve, requests: int) -> tuple[np.ndarray, np.ndarray]:
    """A step's tokens and seconds, if each request verifies none of these drafts, or those down to each bin."""
    drafts = np.concatenate([np.zeros_like(drafts[..., :1]), drafts], -1)
    return requests * (1 + (drafts * _CHANCES).cumsum(-1)), verify(requests * (1 + drafts.cumsum(-1)))


def _rate(trees: np.ndarray, verify: Curve, requests: int, drafting: float) -> float:
    """The best rate over steps made of these trees.

    Suffix drafts come in bursts. Their average would promise a few sure drafts in every step, in the cheapest rows.
    """
    size = min(requests, len(trees))
    steps = trees[len(trees) % size :].reshape(-1, size, trees.shape[1]).mean(1)
    (tokens, seconds), rate = _outcomes(steps, verify, requests), 0.0
    for _ in range(4):  # Dinkelbach's iteration.
        best = np.arange(len(steps)), (tokens - rate * seconds).argmax(1) if rate else 0
        rate = float(tokens[best].sum() / (seconds[best] + drafting).sum())
    return rate


def choose_policy(costs: Costs, prospects: Prospects, requests: int, deepest: int, beam: int) -> Policy:
    """The policy with the highest rate, if each request drafts as the recent ones did."""
    without = Policy(0, 1, _rate(prospects.suffixes_alone, costs.verify, requests, 0), 0)
    if not deepest:
        return without
    drafts, fed = prospects.grow(deepest, beam)
    # A later pass runs only if it has a row. The first reads the tokens that the last tree gave.
    later = np.minimum(requests * fed, 1) * costs.later(requests * fed)
    drafting = costs.first(requests * (1 + drafts @ CHANCES)) + later.cumsum(0) - later[0]
    tokens, seconds = _outcomes(drafts, costs.verify, requests)
    options = (tokens / (seconds + drafting[..., None])).max(-1)
    level, threshold = best = np.unravel_index(options.argmax(), options.shape)
    rate = _rate(drafts[best] + prospects.suffixes_beside, costs.verify, requests, drafting[best])
    if rate < _MARGIN * without.rate:
        return without
    return Policy(int(level) + 1, float(THRESHOLDS[threshold]), rate, 1 / without.rate - 1 / rate)


class Offers:
    """The drafts that could join a step of `rows` rows, likeliest first, from each request's own in that order.

    A draft gives a token with its chance, and the time that its row takes would otherwise give tokens at `rate`.
    """

    def __init__(self, chances: Sequence[Sequence[float]], verify: Curve, rate: float, rows: int) -> None:
        self._offers = sorted((-chance, owner) for owner, own in enumerate(chances) for chance in own)
        self._gains = [0, *itertools.accumulate(-chance / rate for chance, _ in self._offers)]
        self._verify, self._rows, self._requests = verify, rows, len(chances)

    def worth(self, total: int) -> float:
        """In seconds. Past the last draft, rows are wasted."""
        return self._gains[min(total, len(self._offers))] - self._verify.at(self._rows + total)

    def best(self, room: int) -> int:
        """How many to verify. Rows do not all cost the same, so every total is weighed."""
        likely = bisect.bisect(self._offers, (-LEAST_CHANCE, self._requests))
        return max(range(min(likely, room) + 1), key=self.worth)

    def counts(self, total: int) -> list[int]:
        """Each request's share. What exceeds the drafts is shared evenly."""
        each, more = divmod(max(total - len(self._offers), 0), self._requests)
        counts = [each + (owner < more) for owner in range(self._requests)]
        for _, owner in self._offers[:total]:
            counts[owner] += 1
        return counts
