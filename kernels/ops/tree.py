"""Ops that grow draft trees, a level at a time.

A request's pool holds every draft made so far, after the root: its token, its parent and its score, which is the
log-probability of its path. Only some nodes are fed to the drafter. `fed_nodes` names those in the order of the
draft cache, and `fed_parents` links them for attention.
"""

import math
from typing import Any

import torch
from torch import Tensor

from autodeploy.kernels.ops.draft import Rows, fake_pass, pack_pass
from autodeploy.kernels.ops.registry import define


def _blank_trees(like: Tensor, nodes: int) -> tuple[Tensor, Tensor, Tensor]:
    shape = like.shape[0], nodes
    return like.new_full(shape, -1), like.new_full(shape, -1), like.new_zeros(shape, dtype=torch.float32)


def _blank_pool(roots: Tensor, pool_size: int, fed_size: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    fed = roots.shape[0], fed_size
    return *_blank_trees(roots, pool_size), roots.new_zeros(fed), roots.new_full(fed, -1)


@define(_blank_pool)
def plant_trees(roots: Tensor, pool_size: int, fed_size: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The pool's tokens, parents and scores, then `fed_nodes` and `fed_parents`, holding just the roots."""
    pool = _blank_pool(roots, pool_size, fed_size)
    pool[0][:, 0] = roots
    return pool


def _drafts(parents: Tensor) -> range:
    return range(1, 1 + int((parents >= 0).sum()))


def _best_first(nodes: Any, scores: Tensor) -> list[int]:
    return sorted(nodes, key=lambda node: -float(scores[node]))


@define(
    lambda *args: fake_pass(args[9]), writes=("pool_tokens", "pool_parents", "pool_scores", "fed_nodes", "fed_parents")
)
def grow_trees(
    pool_tokens: Tensor,
    pool_parents: Tensor,
    pool_scores: Tensor,
    fed_nodes: Tensor,
    fed_parents: Tensor,
    depths: Tensor,
    limits: Tensor,
    ids: Tensor,
    logprobs: Tensor,
    spans: Tensor,
    choices: Tensor,
    level: int,
    beam: int,
    keep: int,
    block: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Adds children to the nodes of the pass that `spans` describes, and returns the pass over those that grow on.

    `ids` and `logprobs` rank the tokens after each of those nodes; or, for a drafter that predicts a `block` of
    levels at once, at each level. A choice is a node's place in the pass, a token's rank, and whether that child
    may grow. It does if it lies above the request's depth and scores at least the first of the request's `limits`; the
    second, if set, leaves it only the best token of each node. With a `beam`, only that many grow, best first, and only
    those whose children could be among the best `keep`. NaN makes the root's score NaN.
    """
    requests = []
    first_row = 0
    for request, (_, rows, first_index, tree_start) in enumerate(spans.tolist()):
        scores = pool_scores[request]
        fed = max(first_index + rows - tree_start, 0) if rows else 0
        frontier = range(max(fed - rows, 0), fed)
        origins = {}
        min_score, is_chain = limits[request].tolist()
        for place, rank, may_grow in choices[choices[:, 0] < len(frontier)].tolist():
            if is_chain and rank:
                continue
            row = first_row + (level - 1 if block else place)
            node = len(_drafts(pool_parents[request])) + 1
            if logprobs[row, rank].isnan():
                scores[0] = math.nan
            elif ids[row, rank] >= 0:
                parent = int(fed_nodes[request, frontier[place]])
                pool_tokens[request, node] = ids[row, rank]
                pool_parents[request, node] = parent
                scores[node] = (scores[parent] if parent else 0) + logprobs[row, rank].clamp_max(0)
                if may_grow and level < depths[request] and scores[node] >= min_score:
                    origins[node] = frontier[place], row
        growing = list(origins)
        if beam:
            hopeful = _best_first(_drafts(pool_parents[request]), scores)[: max(keep - 1, 0)]
            growing = [node for node in hopeful if node in origins][:beam]
        for at, node in enumerate(growing, fed):
            fed_nodes[request, at] = node
            fed_parents[request, at] = origins[node][0]
        tokens = pool_tokens[request, growing].tolist()
        sources = [origins[node][1] for node in growing]
        requests.append(Rows(first_index + rows, tree_start, tokens, [tree_start + level] * len(tokens), sources))
        first_row += block * int(depths[request] > 0) if block else len(frontier)
    return pack_pass(requests)


@define(lambda tokens, parents, scores, keep: _blank_trees(tokens, keep + 1))
def select_trees(
    pool_tokens: Tensor, pool_parents: Tensor, pool_scores: Tensor, keep: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens, parents and scores of each root and its best `keep` drafts, in the pool's order."""
    tokens, parents, scores = _blank_trees(pool_tokens, keep + 1)
    for request, node_scores in enumerate(pool_scores):
        kept = [0, *sorted(_best_first(_drafts(pool_parents[request]), node_scores)[:keep])]
        for at, node in enumerate(kept):
            tokens[request, at] = pool_tokens[request, node]
            scores[request, at] = node_scores[node]
            parents[request, at] = kept.index(int(pool_parents[request, node])) if node else -1
    return tokens, parents, scores
