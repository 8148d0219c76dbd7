"""Turns scheduled work into a step's tensors, and the step's results back into progress."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from autodeploy.core.interfaces import Drafter
from autodeploy.core.step import PassInputs, StepInputs, StepOutputs, Tree
from autodeploy.runtime.scheduler import Work


def _tensor(values: Sequence[int] | Sequence[Sequence[int]]) -> torch.Tensor:
    return torch.from_numpy(np.array(values, dtype=np.int64))


def _padded(rows: list[list[int]]) -> torch.Tensor:
    width = max(1, *map(len, rows))
    return _tensor([row + [-1] * (width - len(row)) for row in rows])


def _depths(parents: list[int]) -> list[int]:
    depths: list[int] = []
    for parent in parents:
        depths.append(depths[parent] + 1 if parent >= 0 else 0)
    return depths


def _draft_plan(work: Work, drafter: Drafter | None, batch_size: int) -> list[int]:
    request = work.request
    if drafter is None or not request.params.speculate:
        return [0, 0, 0, 0]
    # The last token needs no draft. Past the limit a request is never drafted for again, so it is not fed either.
    limit = min(request.max_length - 1, drafter.max_seq_len)
    if len(request.tokens) >= limit:
        return [0, 0, 0, 0]
    # The drafter has already seen a generated root, which the target has not.
    return [
        request.cached + request.is_decoding,
        drafter.depth(batch_size),
        limit,
        request.tokens[request.cached + work.chunk],
    ]


def build_inputs(batch: list[Work], drafter: Drafter | None) -> StepInputs:
    tokens: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    counts: list[int] = []
    spans = []
    for work in batch:
        request, chunk, tree = work
        root = len(request.tokens) - 1
        spans.append([len(tokens), work.rows, request.cached, root])
        tokens += request.tokens[request.cached : request.cached + chunk]
        positions += range(request.cached, request.cached + chunk)
        logit_rows += range(len(tokens), len(tokens) + len(tree.tokens))
        tokens += tree.tokens
        positions += [root + depth for depth in _depths(tree.parents)]
        counts += [request.logprob_count] * len(tree.tokens)
    parents, pages = _padded([work.tree.parents for work in batch]), _padded([work.request.pages for work in batch])
    target = PassInputs(_tensor(tokens), _tensor(positions), _tensor(spans), _tensor(logit_rows), parents, pages)
    plans = [_draft_plan(work, drafter, len(batch)) for work in batch]
    return StepInputs(target, _tensor(counts), _tensor(plans))


def _used(row: list[int]) -> list[int]:
    return list(itertools.takewhile(lambda value: value >= 0, row))


def apply_outputs(batch: list[Work], outputs: StepOutputs) -> bool:
    """Advances each request and gives it its next tree. Returns whether the drafter's logits were all finite."""
    paths, new_tokens = outputs.accepted.paths.tolist(), outputs.accepted.tokens.tolist()
    drafts, parents, scores = [part.tolist() for part in outputs.proposal] if outputs.proposal else ([], [], [])
    first_node = 0
    for index, (request, chunk, tree) in enumerate(batch):
        if not tree.tokens:
            request.cached += chunk
            continue
        path = _used(paths[index])
        rankings = []
        for node in path if request.logprob_count else ():
            best = first_node + node, slice(request.logprob_count)
            rankings.append(list(zip(outputs.top_ids[best].tolist(), outputs.top_logprobs[best].tolist(), strict=True)))
        request.advance(tree, path, new_tokens[index][: len(path)], rankings)
        if drafts:
            request.tree = Tree(drafts[index], parents[index]).first(len(_used(drafts[index])))
        first_node += len(tree.tokens)
    return not any(math.isnan(score) for row in scores for score in row)
