"""What drafts have been like lately, and from that, what trees of each size would yield.

Chances are counted in bins of equal width in their logarithm, so a path's bin is the sum of its nodes' bins.
"""

import itertools
import math
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from autodeploy.runtime.drafting.candidates import Candidate

_BINS, _BIN_WIDTH = 64, 0.05
CHANCES = np.exp(-_BIN_WIDTH * np.arange(_BINS))
LEAST_CHANCE = float(CHANCES[-1])
THRESHOLDS = np.array([0.1, 0.15, 0.2, 0.27, 0.35, 0.45, 0.6, 0.8])
"""The choices for the least chance at which a node is given children."""

_LEVELS = 3  # Deeper ones are counted with the last.
_HALF_LIFE = 32  # Trees.
_BORROWED = 4  # How many nodes' worth of belief a level takes from the one above.
_OFFSETS = np.subtract.outer(np.arange(_BINS), np.arange(_BINS)).T


def histograms(groups: Collection[Sequence[float]]) -> np.ndarray:
    """One row for each group of chances."""
    chances = np.clip(list(itertools.chain.from_iterable(groups)), LEAST_CHANCE / 2, 1)
    bins = np.minimum(np.rint(np.log(chances) / -_BIN_WIDTH), _BINS).astype(np.int64)
    starts = np.repeat(np.arange(len(groups)) * (_BINS + 1), list(map(len, groups)))
    return np.bincount(starts + bins, minlength=len(groups) * (_BINS + 1)).reshape(-1, _BINS + 1)[:, :_BINS]


def histogram(chances: Sequence[float]) -> np.ndarray:
    return histograms([chances])[0]


class Prospects(NamedTuple):
    """Counts of drafts by chance, for one request."""

    children: Sequence[np.ndarray]  # Of a node that the model is run on, given that node; for each level.
    suffixes_alone: np.ndarray = np.zeros((1, _BINS))  # In each recent tree, had there been no model.
    suffixes_beside: np.ndarray = np.zeros((1, _BINS))  # In each recent merged tree, beyond the model's.

    def grow(self, depth: int, beam: int) -> tuple[np.ndarray, np.ndarray]:
        """The model's drafts `[depth, threshold, bin]` down to each level, and the nodes fed for that level."""
        may_grow = np.greater_equal.outer(CHANCES, THRESHOLDS).T
        frontier, total = np.tile(histogram([1]), (len(THRESHOLDS), 1)), np.zeros(_BINS)
        spreads = [np.where(_OFFSETS >= 0, children[_OFFSETS], 0) for children in self.children[:depth]]
        drafts, fed = [], []
        for level in range(depth):
            frontier = frontier * (beam / np.maximum(frontier.sum(1, keepdims=True), beam))
            fed.append(frontier.sum(1))
            children = frontier @ spreads[min(level, len(spreads) - 1)]
            frontier, total = children * may_grow, total + children
            drafts.append(total)
        return np.array(drafts), np.array(fed)


class _Tally:
    """The mean histogram of recent groups of chances."""

    def __init__(self) -> None:
        self.new_chances: list[float] = []
        self.new_groups = 0
        self._counts, self._groups = np.zeros(_BINS), 0.0

    def mean(self, trees: int, prior: np.ndarray, weight: float) -> np.ndarray:
        """`trees` is how many have passed since the last call."""
        kept = 0.5 ** (trees / _HALF_LIFE)
        self._counts = kept * self._counts + (histogram(self.new_chances) if self.new_chances else 0)
        self._groups = kept * self._groups + self.new_groups
        self.new_chances, self.new_groups = [], 0
        return (self._counts + weight * prior) / (self._groups + weight)


class Outlook:
    def __init__(self) -> None:
        self._levels = [_Tally() for _ in range(_LEVELS)]
        self._alone, self._beside = (deque[list[float]]([[]], 2 * _HALF_LIFE) for _ in range(2))
        self._hope = histogram([0.7, 0.1])  # Stands in for the model until it has been tried.
        self._log_chances = self._log_claims = -1.0

    def add(self, nodes: Sequence[Candidate], *, with_model: bool) -> None:
        """Takes what `merge` returned."""
        self._alone.append([node.alone for node in nodes[1:] if node.in_suffix])
        if not with_model:
            return
        self._beside.append([node.chance for node in nodes[1:] if not node.in_model])
        for node in nodes:
            chances = [child.chance / node.chance for child in node.children if child.in_model]
            if chances or not node.level:
                tally = self._levels[min(node.level, _LEVELS - 1)]
                tally.new_groups += 1
                tally.new_chances += chances
            if node.in_model and node.chance >= THRESHOLDS[0]:
                self._log_chances = 0.99 * self._log_chances + math.log(node.chance)
                self._log_claims = 0.99 * self._log_claims + math.log(max(node.claimed, 1e-9))

    def prospects(self) -> Prospects:
        trees = self._levels[0].new_groups
        self._hope = self._hope * 0.5 ** (trees / _BORROWED)
        children = [self._levels[0].mean(trees, self._hope, 1)]
        for tally in self._levels[1:]:
            children.append(tally.mean(trees, children[-1], _BORROWED))
        return Prospects(children, histograms(self._alone), histograms(self._beside))

    def score_for(self, chance: float) -> float:
        """The score that the model gives a path which in truth has this chance."""
        return math.log(chance) * self._log_claims / min(self._log_chances, -1e-6)
