"""Draft trees, and the step graph's results. `step_inputs.py` has its arguments."""

import enum
from typing import Any, NamedTuple

Array = Any
"""A numpy array on the host, a tensor on a device, or a proxy while the step is traced."""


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


class Phase(enum.IntEnum):
    """The parts of a step that are timed apart."""

    VERIFY = 0
    FIRST_PASS = 1  # Of the drafter.
    LATER_PASSES = 2


class DraftPass(NamedTuple):
    """The rows of one pass of a drafter, as the ops in `kernels/ops/draft.py` return them."""

    tokens: Array
    positions: Array
    spans: Array
    logit_rows: Array
    sources: Array  # [T]: the row of the previous pass whose hidden state each row goes on from


class Accepted(NamedTuple):
    """What verification accepted. Both are `[sequences, nodes]`, padded with -1."""

    paths: Array  # The accepted nodes, from the root.
    tokens: Array  # The target's token at each of them.


class Proposal(NamedTuple):
    """The next trees, `[sequences, nodes]`, with tokens padded with -1. A score is a path's log-probability."""

    tokens: Array
    parents: Array
    scores: Array
    probabilities: Array  # What the drafts of the sequences under rejection sampling were drawn from.


class Logprobs(NamedTuple):
    """The target's log-probabilities before any sampling setting, for each row of logits."""

    top_ids: Array  # [logit rows, largest count]
    top_logprobs: Array
    token_logprobs: Array  # Of the token that was chosen there, or that follows in the prompt
    ranks: Array


class StepOutputs(NamedTuple):
    accepted: Accepted
    logprobs: Logprobs
    regrets: Array  # [tree nodes]
    proposal: Proposal | None
    hidden_states: Array | None = None  # [rows, width], from an engine that records them in place of drafting.
