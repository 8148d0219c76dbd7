"""The step graph's arguments and results. One form serves prefill, decode and verify; see docs/architecture.md."""

from typing import Any, NamedTuple

from torch import Tensor


class Tree(NamedTuple):
    """Tokens to verify. Node 0 is the last committed token, with parent -1; a parent precedes its children."""

    tokens: list[int]
    parents: list[int]

    def first(self, nodes: int) -> "Tree":
        return Tree(self.tokens[:nodes], self.parents[:nodes])


class PassInputs(NamedTuple):
    """The arguments of one model's graph, all int64, for T packed rows of B requests."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    spans: Tensor  # [B, 4]: first row, rows, cache index of the first row, cache index of the tree's root
    logit_rows: Tensor  # [R]: the rows that are tree nodes
    parents: Tensor  # [B, nodes]
    pages: Tensor  # [B, pages]


class StepInputs(NamedTuple):
    target: PassInputs
    logprob_counts: Tensor  # [R]: how many of the best tokens to return for each node
    draft_plans: Tensor  # [B, 4]: entries in the draft cache, depth wanted, length not to draft past, next token


class DraftPass(NamedTuple):
    """The rows of one pass of a drafter, as the ops in `kernels/ops/draft.py` return them."""

    tokens: Tensor
    positions: Tensor
    spans: Tensor
    logit_rows: Tensor
    sources: Tensor  # [T]: the row of the previous pass whose state each row goes on from


class Accepted(NamedTuple):
    """Both are `[B, nodes]`, padded with -1."""

    paths: Tensor  # The accepted nodes, from the root.
    tokens: Tensor  # The target's token at each of them.


class Proposal(NamedTuple):
    """The next trees, `[B, nodes]`, with tokens padded with -1. A score is the log-probability of a node's path."""

    tokens: Tensor
    parents: Tensor
    scores: Tensor


class StepOutputs(NamedTuple):
    accepted: Accepted
    top_ids: Tensor  # [R, largest count]
    top_logprobs: Tensor
    proposal: Proposal | None

    @classmethod
    def of(cls, accepted: Any, top_ids: Tensor, top_logprobs: Tensor, proposal: Any) -> "StepOutputs":
        """Names the plain tuples that the step graph returns."""
        return cls(Accepted(*accepted), top_ids, top_logprobs, proposal and Proposal(*proposal))
