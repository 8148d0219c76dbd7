"""The step graph's arguments and results. One form serves prefill, decode and verify; see docs/architecture.md."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Tree(NamedTuple):
    """Tokens to verify. Node 0 is the last committed token, with parent -1; a parent precedes its children."""

    tokens: list[int]
    parents: list[int]

    def depths(self) -> list[int]:
        depths: list[int] = []
        for parent in self.parents:
            depths.append(depths[parent] + 1 if parent >= 0 else 0)
        return depths

    def first(self, nodes: int) -> "Tree":
        return Tree(self.tokens[:nodes], self.parents[:nodes])

    def only(self, nodes: Sequence[int]) -> "Tree":
        """`nodes` must rise, and include their parents."""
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


class Scored(NamedTuple):
    """A tree, and the chance that its source gives each node if the node's parent is right."""

    tree: Tree
    chances: list[float]


class PassInputs(NamedTuple):
    """The arguments of one model's graph, all int64, for T packed rows of B requests."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    spans: Tensor  # [B, 4]: first row, rows, cache index of the first row, cache index of the tree's root
    logit_rows: Tensor  # [R]: the rows that are tree nodes, then those that give a prompt's logprobs
    parents: Tensor  # [B, nodes]
    pages: Tensor  # [B, pages]


class SamplerInputs(NamedTuple):
    """`kernels/ops/sampling.py` and `relaxed.py` describe these. The first seven are `process_logits`'s."""

    rows: Tensor
    suffixes: Tensor
    settings: Tensor
    factors: Tensor
    token_lists: Tensor
    biases: Tensor
    masks: Tensor
    asd_limits: Tensor
    draft_probs: Tensor


class Phase(enum.IntEnum):
    """The parts of a step that are timed apart."""

    VERIFY = 0
    FIRST_PASS = 1  # Of the drafter.
    LATER_PASSES = 2


class StepInputs(NamedTuple):
    target: PassInputs
    sampler: SamplerInputs
    logprob_counts: Tensor  # [R]: how many of the best tokens to return for each row of logits
    prompt_tokens: Tensor  # The token that follows each row of logits that is no tree node.
    draft_plans: Tensor  # [B, 6]: see `begin_draft`
    draft_backlog: Tensor
    draft_limits: Tensor  # [B, 2]: see `grow_trees`
    image_rows: Tensor  # [I]: the rows that stand for parts of images
    image_states: Tensor  # [I, hidden size]

    def flat(self) -> tuple[Tensor, ...]:
        return *self.target, *self.sampler, *self[2:]

    @classmethod
    def of(cls, flat: Sequence[Any]) -> "StepInputs":
        middle, rest = len(PassInputs._fields), len(PassInputs._fields) + len(SamplerInputs._fields)
        return cls(PassInputs(*flat[:middle]), SamplerInputs(*flat[middle:rest]), *flat[rest:])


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
    probabilities: Tensor  # What the drafts of the requests under the ratio test were drawn from.


class Logprobs(NamedTuple):
    """One row for each row of logits, from the model's own distribution."""

    top_ids: Tensor  # [R, largest count]
    top_logprobs: Tensor
    own: Tensor  # [R]: of the token that was chosen there, or that follows in the prompt
    ranks: Tensor


class StepOutputs(NamedTuple):
    accepted: Accepted
    logprobs: Logprobs
    regrets: Tensor  # [tree nodes]
    proposal: Proposal | None
    features: Tensor | None = None  # [T, width], from an engine that records states in place of drafting.


def run_halves(graphs: Sequence[Callable[..., Any]], step: StepInputs, **options: Any) -> StepOutputs:
    """Runs the step's one graph, or its two halves, of which the first ends with the features for the second."""
    accepted, logprobs, regrets, last = graphs[0](*step.flat(), **options)
    for propose in graphs[1:]:
        last = propose(*step.flat(), *accepted, last, **options)
    proposal, features = (None, last) if last is None or isinstance(last, Tensor) else (Proposal(*last), None)
    return StepOutputs(Accepted(*accepted), Logprobs(*logprobs), regrets, proposal, features)
