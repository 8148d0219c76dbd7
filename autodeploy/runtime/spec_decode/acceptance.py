"""Each draft's acceptance probability, learnt from what its source claimed and what the target then said."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autodeploy.core.step import ScoredTree, Tree

_MIN_PARENT_PROB = 0.1  # The children of a less likely draft are not worth following.
_NUM_BINS = 8
_PRIOR_COUNT = 4  # A source's claim counts as this many outcomes,
_MAX_COUNT = 96  # and a bin remembers about this many.


@dataclass(slots=True)
class _Bin:
    """How much more often than claimed the drafts of one kind are accepted."""

    correction: float = 0.0
    count: int = _PRIOR_COUNT


class Estimate(NamedTuple):
    """The acceptance probability of a draft whose parent is accepted, and the claim that it corrects."""

    accept_prob: float
    claimed: float
    bin: _Bin

    def learn(self, was_right: bool) -> None:
        self.bin.count = min(self.bin.count + 1, _MAX_COUNT)
        self.bin.correction += (was_right - self.claimed - self.bin.correction) / self.bin.count


class AcceptanceStats:
    """Calibrates the probabilities that the drafter and the suffix index claim, in bins of like claims."""

    def __init__(self) -> None:
        self._bins: defaultdict[Hashable, _Bin] = defaultdict(_Bin)

    def estimate(self, kind: Hashable, claimed: float) -> Estimate:
        like = self._bins[kind, int(claimed * _NUM_BINS)]
        return Estimate(min(max(claimed + like.correction, 0.001), 0.995), claimed, like)

    def loosen(self) -> None:
        """Lets the next few outcomes outweigh all that is known."""
        for like in self._bins.values():
            like.count = _PRIOR_COUNT


@dataclass(slots=True, eq=False)
class Candidate:
    """A draft that may be verified. Its probabilities are those of its whole path.

    It has no link to its parent: cycles would bring on full garbage collections, which stall every request.
    """

    token: int
    depth: int = 0
    accept_prob: float = 1.0
    suffix_prob: float = 1.0  # By the suffix index alone.
    model_node: int | None = 0  # Its node in each source's tree.
    suffix_node: int | None = 0
    estimates: list[Estimate] = field(default_factory=list)
    children: list["Candidate"] = field(default_factory=list)

    def learn(self, tokens: Iterable[int]) -> None:
        """Judges the drafts below it by the tokens that followed. One that was never verified teaches just as much."""
        children = self.children
        for token in tokens:
            for child in children:
                for estimate in child.estimates:
                    estimate.learn(child.token == token)
            children = next((child.children for child in children if child.token == token), [])


def _children(scored: ScoredTree | None) -> dict[int | None, dict[int, int]]:
    """For each node that has children, their nodes by token."""
    children: dict[int | None, dict[int, int]] = {}
    if scored:
        for node, (token, parent) in enumerate(zip(*scored.tree, strict=True)):
            children.setdefault(parent, {})[token] = node
    return children


def merge(root: int, model: ScoredTree | None, suffix: ScoredTree | None, stats: AcceptanceStats) -> list[Candidate]:
    """Both sources' drafts in one tree: the root, then the likeliest first."""
    model_children = _children(model)
    suffix_children = _children(suffix)
    nodes = [Candidate(root)]
    for parent in nodes:
        if parent.accept_prob < _MIN_PARENT_PROB:
            continue
        from_model = model_children.get(parent.model_node, {})
        from_suffix = suffix_children.get(parent.suffix_node, {})
        for rank, token in enumerate(from_model | from_suffix):
            child = Candidate(token, parent.depth + 1, 0, 0, from_model.get(token), from_suffix.get(token))
            by_model = by_suffix = 0.0
            if model and child.model_node:
                child.estimates.append(stats.estimate(("model", rank == 0), model.probs[child.model_node]))
                by_model = child.estimates[-1].accept_prob
            if suffix and child.suffix_node:
                child.estimates.append(stats.estimate("suffix", suffix.probs[child.suffix_node]))
                by_suffix = child.estimates[-1].accept_prob
            if from_model and from_suffix:  # Whether the two agree says more than either does.
                by_either = 1 - (1 - by_model) * (1 - by_suffix)
                child.estimates.append(stats.estimate((by_model > 0, by_suffix > 0), by_either))
            child.accept_prob = child.estimates[-1].accept_prob
            child.suffix_prob = parent.suffix_prob * by_suffix
            parent.children.append(child)
        total = sum(child.accept_prob for child in parent.children)
        for child in parent.children:
            child.accept_prob *= parent.accept_prob / max(total, 1)  # At most one of them is right.
        nodes += parent.children
    return sorted(nodes, key=lambda node: (-node.accept_prob, node.depth))


def tree_of(nodes: Sequence[Candidate]) -> Tree:
    """The tree of the leading nodes of what `merge` returned."""
    parent_of = {child: index for index, node in enumerate(nodes) for child in node.children}
    return Tree([node.token for node in nodes], [-1, *(parent_of[node] for node in nodes[1:])])
