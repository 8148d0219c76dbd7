"""Reductions over the vocabulary. Each reads the logits once, by blocks, and joins those in a second launch."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels import ops
from autodeploy.kernels.ops.sampling import Needs
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.launch import Count, Value, cdiv, implements, kernel, lanes, launch, stride
from autodeploy.kernels.triton.ranking import HIGHEST, INF, LOWEST, index_of, is_finite, key_of, next_key, value_of
from autodeploy.kernels.triton.vocabulary import (
    Blocks,
    best_keys,
    block_table,
    joined_softmax,
    load_block,
    load_blocks,
    row_key,
    store_softmax,
    this_block,
    this_row,
)
from triton.language import constexpr

_MOST_SEARCHED = 32  # Each token that is ranked costs a reduction in every block, so more are sorted.
_SORTED_AT_ONCE = 32


@kernel
def _argmax(out: Value, best: Value, BLOCKS: constexpr) -> None:
    wait_for_inputs()
    key = row_key(best, BLOCKS)
    tl.store(out + this_row(), tl.where(is_finite(value_of(key)), index_of(key), -1))


@implements(ops.argmax)
def argmax(logits: Tensor) -> Tensor:
    out = logits.new_empty(len(logits), dtype=torch.int64)
    launch(_argmax, (len(logits),), out, best_keys(logits), BLOCKS=Blocks.of(logits), num_warps=1)
    return out


@triton.jit
def _num_ranked(counts: Value, width: Value, BLOCKS: constexpr) -> Value:
    count = tl.minimum(width, BLOCKS.width)
    if counts is not None:
        count = tl.minimum(tl.load(counts + this_row()).to(tl.int32), count)
    return count


@kernel
def _rank_blocks(
    best: Value, weights: Value, candidates: Value, logits: Value, counts: Value, width: Count, STRIDE: constexpr,
    RANKS: constexpr, BLOCKS: constexpr,
) -> None:  # fmt: skip
    """Any `candidates` get as many of the block's best keys as the row ranks."""
    wait_for_inputs()
    count = _num_ranked(counts, width, BLOCKS)
    if count > 0:
        values, keys = load_block(logits, STRIDE, BLOCKS)
        key = store_softmax(best, weights, values, keys, BLOCKS)
        if candidates is not None:
            cell = candidates + this_block(BLOCKS) * RANKS
            tl.store(cell, key)
            for place in range(1, count):
                key = next_key(keys, key)
                tl.store(cell + place, key)


@triton.jit
def _merged(candidates: Value, count: Value, RANKS: constexpr, BLOCKS: constexpr) -> Value:
    """The `count` best keys of all this row's blocks, in order."""
    cells, places = tl.arange(0, BLOCKS.lanes * RANKS), tl.arange(0, RANKS)
    is_filled = (cells < BLOCKS.number * RANKS) & (cells % RANKS < count)
    keys = tl.load(candidates + this_row() * (BLOCKS.number * RANKS) + cells, is_filled, LOWEST)
    key, merged = tl.full((), HIGHEST, tl.int64), tl.full((RANKS,), LOWEST, tl.int64)
    for place in range(count):
        key = next_key(keys, key)
        merged = tl.where(places == place, key, merged)
    return merged


@triton.jit
def _score(logit: Value, peak: Value, offset: Value, AS_LOGITS: constexpr) -> Value:
    return logit if AS_LOGITS else logit - peak - offset


@kernel
def _rank(
    ids: Value, logprobs: Value, best: Value, weights: Value, candidates: Value, logits: Value, counts: Value,
    token_map: Value, order: Value, width: Count, AS_LOGITS: constexpr, STRIDE: constexpr, RANKS: constexpr,
    BLOCKS: constexpr,
) -> None:  # fmt: skip
    """Without `counts`, it ranks drafts. Without `candidates`, `order` holds each row's sorted columns."""
    wait_for_inputs()
    row, places = this_row(), tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    count = _num_ranked(counts, width, BLOCKS)
    tokens, scores = tl.full((RANKS,), -1, tl.int64), tl.full((RANKS,), -INF, tl.float32)
    if count > 0:
        peak, offset = joined_softmax(best, weights, BLOCKS)
        is_ranked = (places < count) & is_finite(peak)
        if candidates is None:
            columns = tl.load(order + row * BLOCKS.width + places, is_ranked, 0)
            keys = key_of(tl.load(logits + row * STRIDE + columns), columns)
        else:
            keys = _merged(candidates, count, RANKS, BLOCKS)
        if counts is None:
            is_ranked &= value_of(keys) > -INF
            scores = tl.where(is_finite(peak), scores, float("nan"))
        if token_map is None:
            tokens = tl.where(is_ranked, index_of(keys), tokens)
        else:
            tokens = tl.load(token_map + index_of(keys), is_ranked, -1)
        scores = tl.where(is_ranked, _score(value_of(keys), peak, offset, AS_LOGITS), scores)
    tl.store(ids + row * width + places, tokens, places < width)
    tl.store(logprobs + row * width + places, scores, places < width)


def _ranked(
    logits: Tensor, width: int, counts: Tensor | None, token_map: Tensor | None, *, as_logits: bool = False
) -> tuple[Tensor, Tensor]:
    """A request's logprobs take one binary for all widths that are searched, so that none waits to be compiled."""
    ids, logprobs = logits.new_empty(len(logits), width, dtype=torch.int64), logits.new_empty(len(logits), width)
    blocks, ranks = Blocks.of(logits), min(lanes(width, 1), _MOST_SEARCHED) if counts is None else _MOST_SEARCHED
    sizes = {"STRIDE": stride(logits), "RANKS": ranks, "BLOCKS": blocks}
    warps = min(cdiv(blocks.lanes * ranks, 512), 8)

    def rank(rows: slice, candidates: Tensor | None, order: Tensor | None) -> None:
        part = logits[rows]
        tensors = block_table(part), block_table(part), candidates, part, None if counts is None else counts[rows]
        launch(_rank_blocks, (len(part), blocks.number), *tensors, width, **sizes)
        arguments = ids[rows], logprobs[rows], *tensors, token_map, order, width, as_logits
        launch(_rank, (len(part), cdiv(width, ranks)), *arguments, **sizes, num_warps=warps)

    if width > _MOST_SEARCHED:
        for start in range(0, len(logits), _SORTED_AT_ONCE):
            rows = slice(start, start + _SORTED_AT_ONCE)
            # Adding zero turns -0 into 0, which the sort would tell apart.
            rank(rows, None, (logits[rows] + 0).argsort(dim=1, descending=True, stable=True))
    elif width:
        rank(slice(None), block_table(logits, ranks), None)
    return ids, logprobs


@implements(ops.top_logprobs, sized_by="ranked")
def top_logprobs(logits: Tensor, counts: Tensor, as_logits: bool, ranked: int | None = None) -> tuple[Tensor, Tensor]:
    width = max(counts.tolist(), default=0) if ranked is None else ranked
    return _ranked(logits, width, counts, None, as_logits=as_logits)


@implements(ops.rank_drafts)
def rank_drafts(logits: Tensor, token_map: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    return _ranked(logits, count, None, token_map)


@triton.jit
def _scored_token(counts: Value, chosen: Value, given: Value, nodes: Value, BLOCKS: constexpr) -> tuple[Value, Value]:
    """This row's token, and whether its logprob is wanted."""
    row = this_row()
    token = tl.load(chosen + row, row < nodes, 0) + tl.load(given + row - nodes, row >= nodes, 0)
    return token, (tl.load(counts + row) > 0) & (token >= 0) & (token < BLOCKS.width)


@kernel
def _score_blocks(
    best: Value, weights: Value, ahead: Value, logits: Value, counts: Value, chosen: Value, given: Value, nodes: Count,
    STRIDE: constexpr, BLOCKS: constexpr,
) -> None:  # fmt: skip
    """`ahead` counts the block's entries that rank no lower than the token."""
    wait_for_inputs()
    token, is_wanted = _scored_token(counts, chosen, given, nodes, BLOCKS)
    if is_wanted:
        values, keys = load_block(logits, STRIDE, BLOCKS)
        own_key = key_of(tl.load(logits + this_row() * STRIDE + token), token)
        store_softmax(best, weights, values, keys, BLOCKS)
        tl.store(ahead + this_block(BLOCKS), tl.sum((keys >= own_key).to(tl.int32)))


@kernel
def _token_logprobs(
    logprobs: Value, ranks: Value, best: Value, weights: Value, ahead: Value, logits: Value, counts: Value,
    chosen: Value, given: Value, nodes: Count, STRIDE: constexpr, AS_LOGITS: constexpr, BLOCKS: constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    row, logprob, rank = this_row(), -INF, tl.zeros((), tl.int64)
    token, is_wanted = _scored_token(counts, chosen, given, nodes, BLOCKS)
    if is_wanted:
        peak, offset = joined_softmax(best, weights, BLOCKS)
        if is_finite(peak):
            logprob = _score(tl.load(logits + row * STRIDE + token), peak, offset, AS_LOGITS)
            rank = tl.sum(load_blocks(ahead, 0, BLOCKS))
    tl.store(logprobs + row, logprob)
    tl.store(ranks + row, rank)


@implements(ops.token_logprobs, sized_by="needs")
def token_logprobs(
    logits: Tensor, counts: Tensor, chosen: Tensor, given: Tensor, as_logits: bool, needs: Needs = Needs.ALL
) -> tuple[Tensor, Tensor]:
    """Unless it `needs` logprobs, the results have no rows."""
    count, blocks = len(counts) if needs & Needs.LOGPROBS else 0, Blocks.of(logits)
    results = logits.new_empty(count), counts.new_empty(count)
    tables = [block_table(logits[:count]) for _ in range(3)]
    arguments = *tables, logits, counts, chosen, given, len(chosen), stride(logits)
    launch(_score_blocks, (count, blocks.number), *arguments, BLOCKS=blocks)
    launch(_token_logprobs, (count,), *results, *arguments, as_logits, BLOCKS=blocks, num_warps=1)
    return results
