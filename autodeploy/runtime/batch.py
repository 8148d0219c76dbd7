"""Turns scheduled work into a step's tensors, and the step's results back into progress."""

import itertools
import math

import torch

from autodeploy.core.interfaces import Drafter
from autodeploy.core.step import Logprobs, PassInputs, StepInputs, StepOutputs, Tree
from autodeploy.runtime.request import Ranking, Verified
from autodeploy.runtime.sampler_inputs import sampler_inputs
from autodeploy.runtime.scheduler import Work
from autodeploy.runtime.tensors import ints, padded


def _draft_plan(work: Work, drafter: Drafter | None, batch_size: int) -> list[int]:
    request = work.request
    if drafter is None or len(request.tokens) >= work.feeding_limit:
        return [0] * 5
    # Under a named rule the output depends on the drafts, so those must not depend on the batch.
    depth = drafter.depth(batch_size if request.params.acceptance_rule == "exact" else 1)
    # The drafter has already seen a generated root, which the target has not. The last token needs no draft.
    seen, following = request.cached + request.has_run_a_tree, request.tokens[request.cached + work.chunk]
    return [seen, depth, request.job.max_length - 1, work.feeding_limit, following]


def _ranked_prompt(work: Work) -> range:
    """The positions in the chunk whose logits give the prompt's logprobs."""
    wanted = work.request.unranked_prompt
    return range(wanted.start, min(wanted.stop, work.request.cached + work.chunk))


def _count(logprobs: int | None) -> int:
    return 0 if logprobs is None else max(logprobs, 1)


def build_inputs(batch: list[Work], drafter: Drafter | None) -> StepInputs:
    tokens: list[int] = []
    positions: list[int] = []
    spans, nodes, prompt = [], [], []  # The last two hold a row and its count of logprobs; the prompt's, its token too.
    for work in batch:
        request, chunk, tree, _ = work
        root, params = len(request.tokens) - 1, request.params
        spans.append([len(tokens), work.rows, request.cached, root])
        for at in _ranked_prompt(work):
            prompt.append((len(tokens) + at - request.cached, _count(params.prompt_logprobs), request.tokens[at + 1]))
        tokens += request.tokens[request.cached : request.cached + chunk]
        positions += range(request.cached, request.cached + chunk)
        nodes += [(len(tokens) + node, _count(params.logprobs)) for node in range(len(tree.tokens))]
        tokens += tree.tokens
        positions += [root + depth for depth in tree.depths()]
    logit_rows, counts = (ints([entry[column] for entry in (*nodes, *prompt)]) for column in range(2))
    parents, pages = padded([work.tree.parents for work in batch]), padded([work.request.pages for work in batch])
    target = PassInputs(ints(tokens), ints(positions), ints(spans, 4), logit_rows, parents, pages)
    plans = ints([_draft_plan(work, drafter, len(batch)) for work in batch], 5)
    return StepInputs(target, sampler_inputs(batch), counts, ints([token for _, _, token in prompt]), plans)


def _used(row: list[int]) -> list[int]:
    return list(itertools.takewhile(lambda value: value >= 0, row))


def _ranking(logprobs: Logprobs, row: int, count: int, token: int) -> Ranking:
    best = zip(logprobs.top_ids[row, :count].tolist(), logprobs.top_logprobs[row, :count].tolist(), strict=True)
    ranking = {other: (logprob, rank) for rank, (other, logprob) in enumerate(best, 1)}
    return ranking if token in ranking else ranking | {token: (float(logprobs.own[row]), int(logprobs.ranks[row]))}


class _Results:
    """Reads a step's outputs for one request after another."""

    def __init__(self, batch: list[Work], outputs: StepOutputs) -> None:
        self._logprobs, self._regrets = outputs.logprobs, outputs.regrets.tolist()
        self._accepted = zip(outputs.accepted.paths.tolist(), outputs.accepted.tokens.tolist(), strict=True)
        self._node_row, self._prompt_row = 0, len(self._regrets)
        proposal = outputs.proposal
        self._trees = map(Tree, proposal.tokens.tolist(), proposal.parents.tolist()) if proposal else iter(())
        tested = sum(work.request.params.ratio_test for work in batch)
        self._probabilities = iter(proposal.probabilities.chunk(tested) if proposal and tested else ())

    def prompt_rankings(self, work: Work) -> list[Ranking]:
        count, tokens = work.request.params.prompt_logprobs or 0, work.request.tokens
        rows = list(enumerate(_ranked_prompt(work), self._prompt_row))
        self._prompt_row += len(rows)
        return [_ranking(self._logprobs, row, count, tokens[at + 1]) for row, at in rows]

    def verified(self, work: Work) -> Verified:
        padded_path, padded_tokens = next(self._accepted)
        path, count = _used(padded_path), work.request.params.logprobs
        rows, tokens = [self._node_row + node for node in path], padded_tokens[: len(path)]
        self._node_row += len(work.tree.tokens)
        pairs = zip(rows, tokens, strict=True)
        rankings = [] if count is None else [_ranking(self._logprobs, row, count, token) for row, token in pairs]
        return Verified(path, tokens, rankings, [self._regrets[row] for row in rows])

    def proposed(self, work: Work) -> tuple[Tree | None, torch.Tensor | None]:
        tree = next(self._trees, None)
        probabilities = next(self._probabilities) if work.request.params.ratio_test else None
        return tree and tree.first(len(_used(tree.tokens))), probabilities


def apply_outputs(batch: list[Work], outputs: StepOutputs) -> bool:
    """Advances each request and gives it its next tree. Returns whether the drafter's logits were all finite."""
    if outputs.features is not None:
        for work, states in zip(batch, outputs.features.split([work.rows for work in batch]), strict=True):
            if record := work.request.job.record:
                record(work.request.cached, states)
    results = _Results(batch, outputs)
    for work in batch:
        request = work.request
        rankings, verified = results.prompt_rankings(work), results.verified(work)
        tree, probabilities = results.proposed(work)
        if request.finished:
            continue
        request.prompt_rankings += rankings
        was_fed = len(request.tokens) + len(verified.tokens) < work.feeding_limit
        try:
            if not work.tree.tokens:
                request.cached += work.chunk
            else:
                request.advance(work.tree, verified)
                if not request.finished:
                    request.propose(tree or request.tree, probabilities)
        except BaseException as error:  # Such as logits that are not finite, or a panic in a grammar's library.
            request.end(error=error)
        if was_fed:
            request.draft_cached = request.cached
    return outputs.proposal is None or not any(map(math.isnan, outputs.proposal.scores[:, 0].tolist()))
