"""Ops that feed a drafter within the step graph. Each returns a pass's `tokens, positions, spans, logit_rows`."""

from typing import Any

import torch
from torch import Tensor

from autodeploy.kernels.ops.logits import argmax
from autodeploy.kernels.ops.registry import REFERENCES, define, unknown_size


def _pass_inputs(requests: list[tuple[list[int], int, int]]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Packs each request's tokens, first cache index and tree start."""
    tokens: list[int] = []
    positions: list[int] = []
    spans, logit_rows = [], []
    for new, first_index, tree_start in requests:
        indices = range(first_index, first_index + len(new))
        spans.append([len(tokens), len(new), first_index, tree_start])
        logit_rows += [row for row, index in enumerate(indices, len(tokens)) if index >= tree_start]
        tokens += new
        positions += indices
    packed = [torch.tensor(values, dtype=torch.int64) for values in (tokens, positions, spans, logit_rows)]
    return packed[0], packed[1], packed[2].view(-1, 4), packed[3]


def _fake_pass(spans: Tensor) -> tuple[Tensor, ...]:
    rows = unknown_size()
    return spans.new_empty(rows), spans.new_empty(rows), spans.new_empty(spans.shape), spans.new_empty(unknown_size())


def _fake_begin(tokens: Tensor, spans: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    shape = (spans.shape[0], rest[-1] + 1)
    tree = spans.new_empty(shape), spans.new_empty(shape), spans.new_empty(shape, dtype=torch.float32)
    return *tree, spans.new_empty(shape[0]), *_fake_pass(spans)


@define(_fake_begin)
def begin_draft(
    tokens: Tensor, spans: Tensor, paths: Tensor, new_tokens: Tensor, plans: Tensor, vocab_size: int, max_depth: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Starts the next trees, and the pass that brings the drafter up to date with the accepted tokens.

    A request's plan holds the entries in its draft cache, the depth wanted and the length not to draft past.
    Returns the trees' tokens, parents and scores (just the roots so far), each tree's depth, then the pass.
    A token that the drafter has no embedding for is given to it as token 0.
    """
    tree_tokens = torch.full((len(spans), max_depth + 1), -1)
    depths, requests = [], []
    for request, (first_row, rows, first_index, tree_start) in enumerate(spans.tolist()):
        cached, depth, limit = plans[request].tolist()
        new = new_tokens[request, paths[request] >= 0].tolist()
        known = tokens[first_row : first_row + (tree_start + 1 - first_index if new else rows)].tolist() + new
        length = first_index + len(known)
        depths.append(max(min(depth, max_depth, limit - length), 0))
        if new:
            tree_tokens[request, 0] = new[-1]
        unseen = [token if 0 <= token < vocab_size else 0 for token in known[cached - first_index :]]
        requests.append((unseen if depths[-1] else [], cached, length - bool(new)))
    tree = tree_tokens, torch.full_like(tree_tokens, -1), torch.zeros(tree_tokens.shape)
    return *tree, torch.tensor(depths, dtype=torch.int64), *_pass_inputs(requests)


@define(lambda *args: _fake_pass(args[-2]), writes=("tree_tokens", "tree_parents", "tree_scores"))
def extend_chain(
    tree_tokens: Tensor,
    tree_parents: Tensor,
    tree_scores: Tensor,
    depths: Tensor,
    logits: Tensor,
    spans: Tensor,
    min_score: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Appends the best token of the pass that `spans` describes, and returns the next pass.

    A node's score is the log-probability of its path. A chain ends at its depth, or with the first node that
    scores below `min_score`. Logits that are not finite give the token -1 and the score NaN.
    """
    remaining, requests = iter(logits), []
    for request, (_, rows, first_index, tree_start) in enumerate(spans.tolist()):
        node, new = first_index + rows - tree_start, []
        if rows and node > 0:
            row = next(remaining)
            token = int(REFERENCES[argmax](row[None]))
            score = tree_scores[request, node - 1] + (row.log_softmax(0)[token] if token >= 0 else torch.nan)
            tree_tokens[request, node], tree_parents[request, node], tree_scores[request, node] = token, node - 1, score
            new = [token] if node < depths[request] and score >= min_score else []
        requests.append((new, first_index + rows, tree_start))
    return _pass_inputs(requests)
