"""Turns scheduled work into a step's tensors, and the step's results back into progress."""

import bisect
import itertools
import math
from collections.abc import Callable

import torch

from autodeploy.core.step import Logprobs, PassInputs, Scored, StepInputs, StepOutputs, Tree
from autodeploy.runtime.request import Ranking, Verified
from autodeploy.runtime.sampler_inputs import sampler_inputs
from autodeploy.runtime.scheduler import Work
from autodeploy.runtime.tensors import floats, ints, padded

Propose = Callable[[Work, int, Scored | None, torch.Tensor | None], None]
"""Takes how many tokens a request has gained, the drafter's next tree, and what its drafts were drawn from."""


def _draft_inputs(batch: list[Work]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    plans, backlog = [], []
    for request, chunk, _, order in batch:
        seen, following = request.draft_cached, request.tokens[request.cached + chunk]
        # The last token needs no draft.
        plans.append([seen, order.depth, request.job.max_length - 1, order.feeding_limit, following, order.backlog])
        backlog += request.tokens[seen : seen + order.backlog]
    return ints(plans, 6), ints(backlog), floats([(work.order.min_score, work.order.is_chain) for work in batch], 2)


def _image_inputs(batch: list[Work]) -> tuple[torch.Tensor, torch.Tensor]:
    rows, states, first_row = [], [], 0
    for work in batch:
        start = work.request.cached
        for image in work.request.job.images:
            own = slice(*(bisect.bisect_left(image.positions, at) for at in (start, start + work.rows)))
            rows += [first_row + position - start for position in image.positions[own]]
            states.append(image.states[own])
        first_row += work.rows
    return ints(rows), torch.cat(states) if rows else floats([], 1)


def _ranked_prompt(work: Work) -> range:
    """The positions in the chunk whose logits give the prompt's logprobs."""
    wanted = work.request.unranked_prompt
    return range(wanted.start, min(wanted.stop, work.request.cached + work.chunk))


def _count(logprobs: int | None) -> int:
    return 0 if logprobs is None else max(logprobs, 1)


def build_inputs(batch: list[Work]) -> StepInputs:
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
    prompt_tokens = ints([token for _, _, token in prompt])
    return StepInputs(
        target, sampler_inputs(batch), counts, prompt_tokens, *_draft_inputs(batch), *_image_inputs(batch)
    )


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
        is_wanted = any(work.order.depth for work in batch)
        tables = [table.tolist() for table in proposal[:3]] if proposal and is_wanted else [[], [], []]
        finite = [not math.isnan(scores[0]) for scores in tables[2]]
        self._trees, self.are_finite = zip(*tables, finite, strict=True), all(finite)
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

    def proposed(self, work: Work) -> tuple[Scored | None, torch.Tensor | None]:
        tokens, parents, scores, is_finite = next(self._trees, ([], [], [], True))
        probabilities = next(self._probabilities, None) if work.request.params.ratio_test else None
        if (nodes := len(_used(tokens))) < 2 and is_finite:
            return None, probabilities
        scores[0] = 0
        chances = [math.exp(min(scores[node] - scores[max(parents[node], 0)], 0)) for node in range(nodes)]
        return Scored(Tree(tokens[:nodes], parents[:nodes]), chances), probabilities


def apply_outputs(batch: list[Work], outputs: StepOutputs, propose: Propose | None) -> bool:
    """Advances each request and gives it its next tree. Returns whether the drafter's logits were all finite."""
    if outputs.features is not None:
        for work, states in zip(batch, outputs.features.split([work.rows for work in batch]), strict=True):
            if record := work.request.job.record:
                record(work.request.cached, states)
    results = _Results(batch, outputs)
    for work in batch:
        request = work.request
        rankings, verified = results.prompt_rankings(work), results.verified(work)
        drafts, probabilities = results.proposed(work)
        if request.finished:
            continue
        request.prompt_rankings += rankings
        length = len(request.tokens)
        try:
            if not work.tree.tokens:
                request.cached += work.chunk
            else:
                request.advance(work.tree, verified)
                if propose and request.params.speculate:
                    propose(work, len(request.tokens) - length, drafts, probabilities)
                elif not request.finished:
                    request.propose(request.tree)
        except BaseException as error:  # Such as logits that are not finite, or a panic in a grammar's library.
            request.end(error=error)
        if length + len(verified.tokens) < work.order.feeding_limit:
            request.draft_cached = request.cached + bool(work.tree.tokens and work.order.reads_root)
        else:
            request.draft_cached += work.order.backlog
    return results.are_finite
