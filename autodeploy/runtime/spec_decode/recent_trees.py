"""What drafts have lately been like, which is the planner's forecast of the next ones."""

from typing import NamedTuple, Self

import numpy as np

from autodeploy.core.tree import MAX_DEPTH

_FEW_TREES = 16
_MOST_TREES = 128
HOPEFUL_PROBS = 0.8 ** np.arange(1, 5)  # A good drafter's chain.
_USUALLY_VERIFIED = 0.3
_WIDTH = MAX_DEPTH  # Of each tree, only this many of the likeliest drafts are kept.


def _tokens(trees: np.ndarray) -> np.ndarray:
    """About how many each of these trees gives in its step."""
    return np.asarray(1 + (trees * (trees > _USUALLY_VERIFIED)).sum(1))


class DrafterTrees(NamedTuple):
    """Trees that the drafter had a part in, a row for each."""

    accept_probs: np.ndarray
    suffix_probs: np.ndarray  # By the suffix index alone.
    levels: np.ndarray  # The depth of each draft that the drafter proposed, and 0 for the others.
    fed_nodes: np.ndarray  # For each depth, the nodes that the drafter was run on.
    depth_limits: np.ndarray  # The first column has how deep the drafter was allowed to go.

    @property
    def known_depth(self) -> int:
        """How deep all of them were allowed to go."""
        return int(self.depth_limits[:, 0].min())

    @property
    def first_probs(self) -> np.ndarray:
        """Of the drafter's likeliest draft in each tree."""
        return np.asarray((self.accept_probs * (self.levels == 1)).max(1))

    @property
    def num_tokens(self) -> float:
        """About how many a step gives a sequence."""
        return float(_tokens(self.accept_probs).sum()) / len(self.accept_probs)

    def without_drafter(self) -> np.ndarray:
        """The suffix drafts of the same text. Where those are poor it takes more steps, so such trees come again."""
        steps = (_tokens(self.accept_probs) / _tokens(self.suffix_probs)).cumsum()
        evenly = (np.arange(len(steps)) + 0.5) * (steps[-1] / len(steps))
        return np.asarray(self.suffix_probs[steps.searchsorted(evenly)])

    def cut(self, depth: int) -> Self:
        """Had the drafter gone no deeper than `depth`. It counts as having run no pass that some tree lacks."""
        depth = min(depth, self.known_depth)
        return self._with_levels(self.levels <= depth, self.fed_nodes[:, :depth])

    def pruned(self, min_prob: float, depth: int) -> Self:
        """Had only nodes of `min_prob` or more been given children, down to `depth`."""
        num_trees, deepest = len(self.levels), int(self.levels.max())
        cells = self.levels.astype(np.intp) + (1 + deepest) * np.arange(num_trees)[:, None]
        likely = np.bincount(cells[self.accept_probs >= min_prob], minlength=num_trees * (1 + deepest))
        likely = likely.reshape(num_trees, -1)[:, :depth]
        fed_nodes = np.minimum(self.fed_nodes[:, : likely.shape[1]], likely)
        fed_nodes[:, 0] = 1
        return self._with_levels(self.levels <= np.count_nonzero(fed_nodes, axis=1, keepdims=True), fed_nodes)

    def _with_levels(self, is_kept: np.ndarray, fed_nodes: np.ndarray) -> Self:
        accept_probs = np.where(is_kept, self.accept_probs, self.suffix_probs)
        return self._replace(accept_probs=accept_probs, levels=self.levels * is_kept, fed_nodes=fed_nodes)


def hopeful_trees() -> DrafterTrees:
    """What stands in for a drafter until it has been tried."""
    depth = len(HOPEFUL_PROBS)
    trees = DrafterTrees(*np.zeros((len(DrafterTrees._fields), _FEW_TREES, _WIDTH), np.float32))
    trees.accept_probs[:, :depth] = HOPEFUL_PROBS
    trees.levels[:, :depth] = 1 + np.arange(depth)
    trees.fed_nodes[:, :depth] = 1
    trees.depth_limits[:] = depth
    return trees


class RecentRows:
    """The latest rows of some tables, newest first. The first rows that are added replace the `stand_ins`.

    Only the later half of all rows count, since the earliest probabilities were hardly calibrated.
    """

    def __init__(self, *stand_ins: np.ndarray) -> None:
        self._num_seen = 0
        self._rows = np.zeros((_MOST_TREES, len(stand_ins), _WIDTH), np.float32)
        self._rows[:_FEW_TREES] = np.stack(stand_ins, 1)

    @property
    def count(self) -> int:
        return min(max(self._num_seen // 2, _FEW_TREES), _MOST_TREES)

    @property
    def is_full(self) -> bool:
        return self.count == _MOST_TREES

    @property
    def tables(self) -> np.ndarray:
        return np.ascontiguousarray(self._rows[: self.count].swapaxes(0, 1))

    def add(self, *tables: np.ndarray) -> None:
        """Takes at most `_MOST_TREES` rows, which are cut or padded with 0."""
        count = len(tables[0])
        self._rows[count:] = self._rows[: _MOST_TREES - count]
        self._rows[:count] = 0
        for index, table in enumerate(tables):
            self._rows[:count, index, : table.shape[1]] = table[:, :_WIDTH]
        self._num_seen += count

    def forget_most(self) -> None:
        self._num_seen = 0
