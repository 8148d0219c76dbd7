"""Splits the step graph's outputs into each sequence's result."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from autodeploy.core.step import Logprobs, Proposal, ScoredTree, StepOutputs, Tree
from autodeploy.runtime.batch import Batch
from autodeploy.runtime.request import TopLogprobs, Verified


class Drafted(NamedTuple):
    """What the drafter proposed for a sequence's next step."""

    scored: ScoredTree | None = None
    draft_probs: torch.Tensor | None = None  # Under rejection sampling.
    is_finite: bool = True  # Whether the drafter's logits were.


class SequenceResult(NamedTuple):
    prompt_logprobs: list[TopLogprobs]
    verified: Verified
    drafted: Drafted
    hidden_states: torch.Tensor | None


def read_results(batch: Batch, outputs: StepOutputs) -> list[SequenceResult]:
    hidden_states: list[torch.Tensor | None] = [None] * len(batch)
    if outputs.hidden_states is not None:
        hidden_states = list(outputs.hidden_states.split([scheduled.num_rows for scheduled in batch]))
    parts = _prompt_logprobs(batch, outputs), _verified(batch, outputs), _drafted(batch, outputs.proposal)
    return [SequenceResult(*result) for result in zip(*parts, hidden_states, strict=True)]


def _without_padding(row: list[int]) -> list[int]:
    return row[: row.index(-1)] if -1 in row else row


def _top_logprobs(logprobs: Logprobs, row: int, count: int, token: int) -> TopLogprobs:
    best = zip(logprobs.top_ids[row, :count].tolist(), logprobs.top_logprobs[row, :count].tolist(), strict=True)
    top = {other: (logprob, rank) for rank, (other, logprob) in enumerate(best, 1)}
    if token not in top:
        top[token] = float(logprobs.token_logprobs[row]), int(logprobs.ranks[row])
    return top


def _prompt_logprobs(batch: Batch, outputs: StepOutputs) -> Iterator[list[TopLogprobs]]:
    first_row = len(outputs.regrets)  # The prompt rows follow all the tree nodes.
    for scheduled in batch:
        count = scheduled.sequence.params.prompt_logprobs or 0
        tokens = [scheduled.sequence.tokens[position + 1] for position in scheduled.scored_prompt]
        yield [_top_logprobs(outputs.logprobs, row, count, token) for row, token in enumerate(tokens, first_row)]
        first_row += len(tokens)


def _verified(batch: Batch, outputs: StepOutputs) -> Iterator[Verified]:
    regrets = outputs.regrets.tolist()
    first_row = 0
    accepted = zip(batch, outputs.accepted.paths.tolist(), outputs.accepted.tokens.tolist(), strict=True)
    for scheduled, padded_path, padded_tokens in accepted:
        path = _without_padding(padded_path)
        tokens = padded_tokens[: len(path)]
        rows = [first_row + node for node in path]
        logprobs = []
        if (count := scheduled.sequence.params.logprobs) is not None:
            pairs = zip(rows, tokens, strict=True)
            logprobs = [_top_logprobs(outputs.logprobs, row, count, token) for row, token in pairs]
        yield Verified(path, tokens, logprobs, [regrets[row] for row in rows])
        first_row += len(scheduled.tree.tokens)


def _drafted(batch: Batch, proposal: Proposal | None) -> list[Drafted]:
    if proposal is None or not any(scheduled.draft_plan.depth for scheduled in batch):
        return [Drafted()] * len(batch)
    num_tested = sum(scheduled.sequence.params.ratio_test for scheduled in batch)
    draft_probs = iter(proposal.probabilities.chunk(num_tested) if num_tested else ())
    trees = zip(batch, proposal.tokens.tolist(), proposal.parents.tolist(), proposal.scores.tolist(), strict=True)
    drafted = []
    for scheduled, tokens, parents, scores in trees:
        size = len(_without_padding(tokens))
        is_finite = not math.isnan(scores[0])
        scored = None
        if size > 1 or not is_finite:
            scores[0] = 0
            probs = [math.exp(min(scores[node] - scores[max(parents[node], 0)], 0)) for node in range(size)]
            scored = ScoredTree(Tree(tokens[:size], parents[:size]), probs)
        is_tested = scheduled.sequence.params.ratio_test
        drafted.append(Drafted(scored, next(draft_probs, None) if is_tested else None, is_finite))
    return drafted
