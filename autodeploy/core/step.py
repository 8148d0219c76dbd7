"""Draft trees, and the step graph's results. `step_inputs.py` has its arguments."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Tree(NamedTuple):
    """Tokens to verify. Node 0 is the last committed token, with parent -1; a parent precedes its children."""

    tokens: list[int]
    parents: list[int]

    @classmethod
    def root(cls, token: int) -> "Tree":
        """A tree without drafts."""
        return cls([token], [-1])

    def depths(self) -> list[int]:
        depths: list[int] = []
        for parent in self.parents:
            depths.append(depths[parent] + 1 if parent >= 0 else 0)
        return depths

    def first(self, nodes: int) -> "Tree":
        return Tree(self.tokens[:nodes], self.parents[:nodes])

    def only(self, nodes: Sequence[int]) -> "Tree":
        """The tree of these nodes, which must rise, and include their parents."""
        places = {-1: -1} | {node: place for place, node in enumerate(nodes)}
        return Tree([self.tokens[node] for node in nodes], [places[self.parents[node]] for node in nodes])

    def joined(self, other: "Tree") -> "Tree":
        """This tree, then the nodes of `other` whose paths it lacks."""
        nodes = list(zip(*self, strict=True))
        known, places = {pair: node for node, pair in enumerate(nodes)}, [0]
        for token, parent in zip(other.tokens[1:], other.parents[1:], strict=True):
            places.append(known.setdefault((token, places[parent]), len(nodes)))
            if places[-1] == len(nodes):
                nodes.append((token, places[parent]))
        return Tree([token for token, _ in nodes], [parent for _, parent in nodes])


class ScoredTree(NamedTuple):
    """A tree, and the probability that its source gives each node if the node's parent is right."""

    tree: Tree
    probs: list[float]

    def probs_in(self, other: Tree) -> dict[int, float]:
        """The probabilities of those drafts of `other` whose paths this tree has too."""
        node_of = {pair: node for node, pair in enumerate(zip(*self.tree, strict=True))}
        places = {0: 0}
        for node, (token, parent) in enumerate(zip(*other, strict=True)):
            if parent in places and (token, places[parent]) in node_of:
                places[node] = node_of[token, places[parent]]
        return {node: self.probs[place] for node, place in places.items() if node}


class Phase(enum.IntEnum):
    """The parts of a step that are timed apart."""

    VERIFY = 0
    FIRST_PASS = 1  # Of the drafter.
    LATER_PASSES = 2


class DraftPass(NamedTuple):
    """The rows of one pass of a drafter, as the ops in `kernels/ops/draft.py` return them."""

    tokens: Tensor
    positions: Tensor
    spans: Tensor
    logit_rows: Tensor
    sources: Tensor  # [T]: the row of the previous pass whose hidden state each row goes on from


class Accepted(NamedTuple):
    """What verification accepted. Both are `[sequences, nodes]`, padded with -1."""

    paths: Tensor  # The accepted nodes, from the root.
    tokens: Tensor  # The target's token at each of them.


class Proposal(NamedTuple):
    """The next trees, `[sequences, nodes]`, with tokens padded with -1. A score is a path's log-probability."""

    tokens: Tensor
    parents: Tensor
    scores: Tensor
    probabilities: Tensor  # What the drafts of the sequences under rejection sampling were drawn from.


class Logprobs(NamedTuple):
    """The target's log-probabilities before any sampling setting, for each row of logits."""

    top_ids: Tensor  # [logit rows, largest count]
    top_logprobs: Tensor
    token_logprobs: Tensor  # Of the token that was chosen there, or that follows in the prompt
    ranks: Tensor


class StepOutputs(NamedTuple):
    accepted: Accepted
    logprobs: Logprobs
    regrets: Tensor  # [tree nodes]
    proposal: Proposal | None
    hidden_states: Tensor | None = None  # [rows, width], from an engine that records them in place of drafting.
