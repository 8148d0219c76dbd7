"""Grows draft trees, with a program for each request. `ops/tree.py` describes the pool."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels import ops
from autodeploy.kernels.triton import tables as t
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.drafting import StagedPass, pad, stage_rows, stage_span
from autodeploy.kernels.triton.launch import Count, Value, implements, kernel, lanes, launch
from autodeploy.kernels.triton.ranking import HIGHEST, LOWEST, key_of, next_key
from autodeploy.kernels.triton.spans import nodes_before, read_span, request_lanes, tree_size
from autodeploy.kernels.triton.verify import node_lanes
from triton.language import constexpr


@kernel
def _plant(
    tokens: Value, parents: Value, scores: Value, fed_nodes: Value, fed_parents: Value, roots: Value, SIZE: constexpr,
    FED: constexpr, POOL: constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    request, nodes = tl.program_id(0), tl.arange(0, POOL)
    tl.store(tokens + request * SIZE + nodes, tl.where(nodes == 0, tl.load(roots + request), -1), nodes < SIZE)
    tl.store(parents + request * SIZE + nodes, -1, nodes < SIZE)
    tl.store(scores + request * SIZE + nodes, 0.0, nodes < SIZE)
    tl.store(fed_nodes + request * FED + nodes, 0, nodes < FED)
    tl.store(fed_parents + request * FED + nodes, -1, nodes < FED)


@implements(ops.plant_trees)
def plant_trees(roots: Tensor, pool_size: int, fed_size: int) -> tuple[Tensor, ...]:
    pool, fed = (len(roots), pool_size), (len(roots), fed_size)
    scores = roots.new_empty(pool, dtype=torch.float32)
    results = roots.new_empty(pool), roots.new_empty(pool), scores, roots.new_empty(fed), roots.new_empty(fed)
    sizes = pool_size, fed_size, lanes(max(pool_size, fed_size), 32)
    launch(_plant, (len(roots),), *results, roots, *sizes, num_warps=_warps(pool_size))
    return results


@triton.jit
def _draft_keys(parents: Value, scores: Value, SIZE: constexpr, POOL: constexpr) -> tuple[Value, Value]:
    """Which of a pool's nodes are drafts, and their keys."""
    nodes = tl.arange(0, POOL)
    is_draft = tl.load(parents + nodes, nodes < SIZE, -1) >= 0
    return is_draft, tl.where(is_draft, key_of(tl.load(scores + nodes, is_draft, 0.0), nodes), LOWEST)


@kernel
def _grow(
    next_spans: Value, staged: Value, room: Count, tokens: Value, parents: Value, scores: Value, fed_nodes: Value,
    fed_parents: Value, depths: Value, limits: Value, ids: Value, logprobs: Value, spans: Value, choices: Value,
    count: Count, level: Count, SIZE: constexpr, FED: constexpr, RANKS: constexpr, BEAM: constexpr, KEEP: constexpr,
    LEVELS: constexpr, REQUESTS: constexpr, POOL: constexpr, CHOICES: constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    request, at = tl.program_id(0), tl.arange(0, CHOICES)
    tokens, parents, scores = tokens + request * SIZE, parents + request * SIZE, scores + request * SIZE
    fed_nodes, fed_parents = fed_nodes + request * FED, fed_parents + request * FED
    _, rows, first_index, tree_start = read_span(spans, request)
    fed = tree_size(rows, first_index, tree_start)
    frontier = tl.minimum(fed, rows)
    places, ranks = tl.load(choices + at * 3, at < count, 0), tl.load(choices + at * 3 + 1, at < count, 0)
    if LEVELS:
        earlier = tl.arange(0, REQUESTS)
        sources = (
            places * 0 + tl.sum((tl.load(depths + earlier, earlier < request, 0) > 0).to(tl.int32)) * LEVELS + level - 1
        )
    else:
        sources = places + nodes_before(spans, request, REQUESTS)
    is_tried = (
        (at < count) & (places < frontier) & ((ranks == 0) | (tl.load(limits + request * 2 + 1).to(tl.int32) == 0))
    )
    logprob, token = (
        tl.load(logprobs + sources * RANKS + ranks, is_tried, 0.0),
        tl.load(ids + sources * RANKS + ranks, is_tried, -1),
    )
    is_added, origins = (token >= 0) & (logprob == logprob), fed - frontier + places
    parent = tl.load(fed_nodes + origins, is_added, 0)
    score = tl.load(scores + parent, parent > 0, 0.0) + tl.minimum(logprob, 0.0)
    is_draft, old_keys = _draft_keys(parents, scores, SIZE, POOL)
    nodes = tl.sum(is_draft.to(tl.int32)) + tl.cumsum(is_added.to(tl.int32), 0)
    tl.debug_barrier()
    tl.store(tokens + nodes, token, is_added)
    tl.store(parents + nodes, parent, is_added)
    tl.store(scores + nodes, score, is_added)
    tl.store(scores, float("nan"), tl.max((logprob != logprob).to(tl.int32)) > 0)

    grows = is_added & (tl.load(choices + at * 3 + 2, is_added, 0) != 0) & (score >= tl.load(limits + request * 2))
    grows &= level < tl.load(depths + request)
    order = tl.cumsum(grows.to(tl.int32), 0) - 1
    if BEAM:
        keys, best = tl.where(is_added, key_of(score, nodes), LOWEST), tl.full((), HIGHEST, tl.int64)
        order = tl.full((CHOICES,), -1, tl.int32)
        for place in range(BEAM):
            best = next_key(tl.where(grows, keys, LOWEST), best)
            better = tl.sum((old_keys > best).to(tl.int32)) + tl.sum((keys > best).to(tl.int32))
            order = tl.where(grows & (keys == best) & (better < KEEP - 1), place, order)
        grows = order >= 0
    tl.store(fed_nodes + fed + order, nodes, grows)
    tl.store(fed_parents + fed + order, origins, grows)
    stage_span(next_spans, tl.sum(grows.to(tl.int32)), first_index + rows, tree_start)
    stage_rows(staged, room, order, grows, token, tree_start + level, sources)


@implements(ops.grow_trees)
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
) -> tuple[Tensor, ...]:
    room, size, fed = min(len(choices), beam or len(choices)), pool_tokens.shape[1], fed_nodes.shape[1]
    staged = StagedPass(spans, room)
    tensors = pool_tokens, pool_parents, pool_scores, fed_nodes, fed_parents, depths, limits, ids, logprobs, spans
    sizes = size, fed, ids.shape[1], beam, keep, block, request_lanes(spans), lanes(size, 32), lanes(len(choices), 32)
    launch(
        _grow, (len(spans),), *staged.arguments, *tensors, choices, len(choices), level, *sizes, num_warps=_warps(size)
    )
    return staged.packed(len(spans) * room, len(spans) * room)


def _warps(pool_size: int) -> int:
    return min(lanes(pool_size, 512) // 512, 16)


@kernel
def _select(
    tokens: Value, parents: Value, scores: Value, pool_tokens: Value, pool_parents: Value, pool_scores: Value,
    SIZE: constexpr, KEEP: constexpr, POOL: constexpr, TREE: constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    pool, tree, nodes = tl.program_id(0) * SIZE, tl.program_id(0) * (KEEP + 1), tl.arange(0, POOL)
    is_draft, keys = _draft_keys(pool_parents + pool, pool_scores + pool, SIZE, POOL)
    least = tl.full((), HIGHEST, tl.int64)
    for _ in range(KEEP):
        least = next_key(keys, least)
    is_kept = (nodes == 0) | (is_draft & (keys >= least))
    places = tl.cumsum(is_kept.to(tl.int32), 0) - 1
    above = tl.gather(places, tl.load(pool_parents + pool + nodes, is_draft, 0).to(tl.int32), 0)
    tl.store(tokens + tree + places, tl.load(pool_tokens + pool + nodes, is_kept), is_kept)
    tl.store(parents + tree + places, tl.where(is_draft, above, -1), is_kept)
    tl.store(scores + tree + places, tl.load(pool_scores + pool + nodes, is_kept), is_kept)
    rest = tl.max(places) + 1 + tl.arange(0, TREE)
    tl.store(tokens + tree + rest, -1, rest <= KEEP)
    tl.store(parents + tree + rest, -1, rest <= KEEP)
    tl.store(scores + tree + rest, 0.0, rest <= KEEP)


@implements(ops.select_trees)
def select_trees(pool_tokens: Tensor, pool_parents: Tensor, pool_scores: Tensor, keep: int) -> tuple[Tensor, ...]:
    pool, (requests, size) = (pool_tokens, pool_parents, pool_scores), pool_tokens.shape
    results = tuple(table.new_empty(requests, keep + 1) for table in pool)
    launch(_select, (requests,), *results, *pool, size, keep, lanes(size, 32), lanes(keep, 32), num_warps=_warps(size))
    return results


@kernel
def _describe(
    rows: Value, suffixes: Value, spans: Value, new_tokens: Value, tokens: Value, parents: Value, fed_nodes: Value,
    width: Count, SIZE: constexpr, FED: constexpr, LEVELS: constexpr, REQUESTS: constexpr, LENGTH: constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    request, at = tl.program_id(0), tl.arange(0, LENGTH)
    _, count, first_index, tree_start = read_span(spans, request)
    fed = tree_size(count, first_index, tree_start)
    first, row = tl.maximum(fed - count, 0), nodes_before(spans, request, REQUESTS) * LEVELS
    prefix = tl.load(new_tokens + request * width + at, at < width, -1)
    accepted = tl.sum((prefix >= 0).to(tl.int32))
    for place in range(first, fed):
        node, depth, suffix = tl.load(fed_nodes + request * FED + place), 0, prefix
        above = node
        while above > 0:
            above, depth = tl.load(parents + request * SIZE + above), depth + 1
        for back in range(depth):
            suffix = tl.where(at == accepted + depth - 1 - back, tl.load(tokens + request * SIZE + node), suffix)
            node = tl.load(parents + request * SIZE + node)
        for level in range(LEVELS):
            record = tl.where(at == t.REQUEST, request, tl.where(at == t.REACH, 0, -1))
            record = tl.where(at == t.OFFSET, accepted + depth + level, tl.where(at == t.DEPTH, depth + level, record))
            tl.store(rows + row * t.ROW + at, record, at < t.ROW)
            tl.store(suffixes + row * (width + FED) + at, suffix, at < width + FED)
            row += 1
    described, room = nodes_before(spans, tl.num_programs(0), REQUESTS) * LEVELS, tl.num_programs(0) * (FED * LEVELS)
    pad(rows, described * t.ROW, room * t.ROW, -1)
    pad(suffixes, described * (width + FED), room * (width + FED), -1)


@implements(ops.describe_drafts)
def describe_drafts(
    spans: Tensor, new_tokens: Tensor, pool_tokens: Tensor, pool_parents: Tensor, fed_nodes: Tensor, block: int
) -> tuple[Tensor, Tensor]:
    (requests, fed), levels, width = fed_nodes.shape, max(block, 1), new_tokens.shape[1]
    count = requests * fed * levels
    rows, suffixes = spans.new_empty(count, t.ROW.value), spans.new_empty(count, width + fed)
    sizes = width, pool_tokens.shape[1], fed, levels, request_lanes(spans), lanes(node_lanes(new_tokens) + fed)
    launch(
        _describe,
        (requests,),
        rows,
        suffixes,
        spans,
        new_tokens,
        pool_tokens,
        pool_parents,
        fed_nodes,
        *sizes,
        num_warps=1,
    )
    return rows, suffixes
