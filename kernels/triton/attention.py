"""Paged tree attention, whose order of summing follows from logical positions alone.

A row's last 64 keys, which hold all of its ancestors in a tree, are *near*: it gathers them for itself. The earlier
ones are *far*, and the same for a request's rows, which read them together. Far keys come in tiles of 64 positions,
dealt in turn to a number of splits that depends only on the heads, so that one row fills the chip at a long context.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels import ops
from autodeploy.kernels.ops import paged
from autodeploy.kernels.triton.launch import Count, Real, Value, cdiv, implements, kernel, lanes, launch, stride
from autodeploy.kernels.triton.ranking import INF
from autodeploy.kernels.triton.spans import read_span, request_lanes
from triton.language import constexpr
from triton.language.extra import libdevice

KEYS = constexpr(64)
BLOCK = constexpr(paged.BLOCK)
_FLOOR = constexpr(-1e30)  # Below every score, but finite, so that a row that has seen nothing yields no NaN.
_NEVER = constexpr(2**30)
_PROGRAMS, _MOST_SPLITS = 256, 32


@triton.jit
def _request_of(spans: Value, requests: Value, tile: Value, ROWS: constexpr, REQUESTS: constexpr) -> Value:
    """Tiles of several rows leave one spare for each request, whose last may be partly empty."""
    at = tl.arange(0, REQUESTS)
    firsts = tl.load(spans + at * 4, at < requests, 0) // ROWS + at * (ROWS > 1)
    return tl.sum(((at < requests) & (firsts <= tile)).to(tl.int32)) - 1


@triton.jit
def _pages(table: Value, columns: Value, indices: Value, PAGE: constexpr) -> Value:
    return tl.load(table + tl.minimum(indices // PAGE, columns - 1)).to(tl.int32)


@triton.jit
def _key_start(slots: Value, KEY: constexpr) -> Value:
    """A key's dimensions lie `BLOCK` apart from here."""
    return (slots // BLOCK).to(tl.int64) * (KEY * BLOCK) + slots % BLOCK


@kernel
def _write(
    k_cache: Value, v_cache: Value, k: Value, v: Value, spans: Value, pages: Value, requests: Count, columns: Count,
    blocks: Count, K_STRIDE: constexpr, V_STRIDE: constexpr, PAGE: constexpr, KEY: constexpr, VALUE: constexpr,
    PADDED: constexpr, DIMS: constexpr, REQUESTS: constexpr,
) -> None:  # fmt: skip
    row, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, DIMS)
    request = _request_of(spans, requests, row, 1, REQUESTS)
    first_row, rows, first_index, _ = read_span(spans, request)
    index = first_index + row - first_row
    page = _pages(pages + request * columns, columns, index, PAGE)
    if (row < first_row + rows) & (page >= 0) & (index < columns * PAGE):
        slot = head * blocks * BLOCK + page * PAGE + index % PAGE
        key = tl.load(k + row * K_STRIDE + head * KEY + dims, dims < KEY)
        value = tl.load(v + row * V_STRIDE + head * VALUE + dims, dims < VALUE, 0.0)
        tl.store(k_cache + _key_start(slot, KEY) + dims * BLOCK, key, dims < KEY)
        tl.store(v_cache + slot * PADDED + dims, value, dims < PADDED)


@implements(ops.write_cache)
def write_cache(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, spans: Tensor, pages: Tensor, page_size: int
) -> None:
    (heads, blocks, key_dim, _), padded = k_cache.shape, v_cache.shape[3]
    sizes = stride(k), stride(v), page_size, key_dim, v.shape[1] // heads, padded, lanes(max(key_dim, padded))
    tables = spans, pages, len(spans), pages.shape[1], blocks
    launch(_write, (len(k), heads), k_cache, v_cache, k, v, *tables, *sizes, request_lanes(spans), num_warps=1)


@triton.jit
def _seen(
    indices: Value, end: Value, tree_start: Value, parents: Value, WINDOW: constexpr, CHUNK: constexpr,
    CAUSAL: constexpr,
) -> tuple[Value, Value]:  # fmt: skip
    """The positions that the rows at these cache indices see: from the first result up to the second."""
    positions = indices
    if parents is not None:
        nodes = indices - tree_start
        positions = tl.minimum(indices, tree_start)
        while tl.max(nodes) > 0:
            positions += (nodes > 0).to(tl.int32)
            nodes = tl.minimum(tl.load(parents + nodes, nodes > 0, 0).to(tl.int32), nodes - 1)
    low = positions * 0
    if CHUNK:
        low = positions // CHUNK * CHUNK
    if WINDOW:
        low = tl.maximum(low, positions + 1 - WINDOW)
    return low, positions + 1 if CAUSAL else low * 0 + end


@triton.jit
def _attend(
    query: Value, keys: Value, values: Value, is_read: Value, visible: Value, state: tl.tuple, scale: Value,
    SOFTCAP: constexpr, KEY: constexpr, PADDED: constexpr,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """Takes a tile of entries, given by pointers, into a running softmax. A row that sees none is left as it was."""
    peak, total, out = state
    key_dims, value_dims = tl.arange(0, query.shape[1])[:, None], tl.arange(0, out.shape[1])[None, :]
    key_tile = tl.load(keys[None, :] + key_dims * BLOCK, key_dims < KEY, 0.0)
    scores = tl.dot(query, key_tile, input_precision="ieee") * scale
    if SOFTCAP != 0:
        scores = libdevice.tanh(scores / SOFTCAP) * SOFTCAP
    scores = tl.where(visible, scores, -INF)
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, kept = tl.exp(scores - higher[:, None]), tl.where(higher == peak, 1.0, tl.exp(peak - higher))
    value_tile = tl.load(values[:, None] + value_dims, is_read[:, None] & (value_dims < PADDED), 0.0)
    out = tl.dot(weights.to(value_tile.dtype), value_tile, out * kept[:, None], input_precision="ieee")
    return higher, total * kept + tl.sum(weights, 1), out


@triton.jit
def _blank(ROWS: constexpr, VALUE_DIMS: constexpr) -> tuple[Value, Value, Value]:
    """Each row's highest score, the sum of its weights, and that of its weighted values."""
    return tl.full((ROWS,), _FLOOR, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, VALUE_DIMS), tl.float32)


@kernel
def _attend_far(
    parts: Value, stats: Value, q: Value, k_cache: Value, v_cache: Value, spans: Value, parents: Value, pages: Value,
    requests: Count, nodes: Count, columns: Count, blocks: Count, used: Count, scale: Real, STRIDE: constexpr,
    PAGE: constexpr, WINDOW: constexpr, CHUNK: constexpr, CAUSAL: constexpr, SOFTCAP: constexpr, HEADS: constexpr,
    GROUP: constexpr, KEY: constexpr, PADDED: constexpr, SPLITS: constexpr, KEY_DIMS: constexpr, VALUE_DIMS: constexpr,
    REQUESTS: constexpr, MEMBERS: constexpr, ROWS: constexpr,
) -> None:  # fmt: skip
    tile, head, split = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    request = _request_of(spans, requests, tile, ROWS, REQUESTS)
    first_row, count, first_index, tree_start = read_span(spans, request)
    start = (tile - first_row // ROWS - request * (ROWS > 1)) * ROWS
    if (start >= count) | (split * KEYS >= first_index + count - KEYS):
        return
    lane = tl.arange(0, ROWS * MEMBERS)
    offsets, members = tl.minimum(start + lane // MEMBERS, count - 1), lane % MEMBERS
    is_live = (start + lane // MEMBERS < count) & (members < GROUP)
    if parents is not None:
        parents += request * nodes
    low, high = _seen(first_index + offsets, first_index + count, tree_start, parents, WINDOW, CHUNK, CAUSAL)
    high -= KEYS
    begin, end = tl.min(tl.where(low < high, low, _NEVER)), tl.max(high)
    first = begin // KEYS + (split + SPLITS - begin // KEYS % SPLITS) % SPLITS
    if first * KEYS >= end:
        return

    rows, q_heads = (first_row + offsets).to(tl.int64), head * GROUP + members
    key_dims, value_dims = tl.arange(0, KEY_DIMS)[None, :], tl.arange(0, VALUE_DIMS)[None, :]
    query = tl.load(q + (rows * STRIDE + q_heads * KEY)[:, None] + key_dims, is_live[:, None] & (key_dims < KEY), 0.0)
    query = query.to(k_cache.dtype.element_ty)
    k_head, v_head = k_cache + head * blocks * (BLOCK * KEY), v_cache + head * blocks * (BLOCK * PADDED)
    state = _blank(ROWS * MEMBERS, VALUE_DIMS)
    for key_tile in range(first, tl.cdiv(end, KEYS), SPLITS):
        at = key_tile * KEYS + tl.arange(0, KEYS)
        slots = tl.maximum(_pages(pages + request * columns, columns, at, PAGE), 0) * PAGE + at % PAGE
        values = v_head + slots.to(tl.int64) * PADDED
        starts = (slots // BLOCK).to(tl.int64) * (KEY * BLOCK) + slots % BLOCK  # A hint on a call's result is lost.
        if PAGE // BLOCK * BLOCK == PAGE:
            starts = tl.max_contiguous(tl.multiple_of(starts, BLOCK), BLOCK)
        is_read, visible = (at >= begin) & (at < end), (at[None, :] >= low[:, None]) & (at[None, :] < high[:, None])
        state = _attend(query, k_head + starts, values, is_read, visible, state, scale, SOFTCAP, KEY, PADDED)
    peak, total, out = state
    cells = (rows * (HEADS * GROUP) + q_heads) * used + split
    tl.store(stats + cells * 2, peak, is_live)
    tl.store(stats + cells * 2 + 1, total, is_live)
    tl.store(parts + cells[:, None] * PADDED + value_dims, out, is_live[:, None] & (value_dims < PADDED))


@triton.jit
def _join_splits(
    parts: Value, stats: Value, cells: Value, low: Value, high: Value, used: Value, SPLITS: constexpr,
    PADDED: constexpr, VALUE_DIMS: constexpr,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """The softmax over the far keys from `low` up to `high`, for a few heads of one row."""
    splits, dims = tl.arange(0, SPLITS), tl.arange(0, VALUE_DIMS)[None, None, :]
    has_keys = ((splits + SPLITS - low // KEYS % SPLITS) % SPLITS < tl.cdiv(high, KEYS) - low // KEYS) & (splits < used)
    cells = cells[:, None] * used + splits[None, :]
    peaks = tl.load(stats + cells * 2, has_keys[None, :], _FLOOR)
    peak = tl.max(peaks, 1)
    shares = tl.exp(peaks - peak[:, None])
    total = tl.sum(shares * tl.load(stats + cells * 2 + 1, has_keys[None, :], 0.0), 1)
    outs = tl.load(parts + cells[:, :, None] * PADDED + dims, has_keys[None, :, None] & (dims < PADDED), 0.0)
    return peak, total, tl.sum(shares[:, :, None] * outs, 1)


@kernel
def _attend_near(
    result: Value, sinks: Value, parts: Value, stats: Value, q: Value, k_cache: Value, v_cache: Value, spans: Value,
    parents: Value, pages: Value, requests: Count, nodes: Count, columns: Count, blocks: Count, used: Count,
    scale: Real, STRIDE: constexpr, PAGE: constexpr, WINDOW: constexpr, CHUNK: constexpr, CAUSAL: constexpr,
    SOFTCAP: constexpr, HEADS: constexpr, GROUP: constexpr, KEY: constexpr, PADDED: constexpr, SPLITS: constexpr,
    KEY_DIMS: constexpr, VALUE_DIMS: constexpr, REQUESTS: constexpr, VALUE: constexpr, MEMBERS: constexpr,
) -> None:  # fmt: skip
    """Finishes `MEMBERS` of the heads that share a key head. The tensor cores need 16, so they are repeated."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    members, value_dims = tl.program_id(2) * MEMBERS + tl.arange(0, MEMBERS), tl.arange(0, VALUE_DIMS)[None, :]
    q_heads = head * GROUP + tl.minimum(members, GROUP - 1)
    cells, is_stored = row * (HEADS * GROUP) + q_heads, (members < GROUP)[:, None] & (value_dims < VALUE)
    request = _request_of(spans, requests, row, 1, REQUESTS)
    first_row, count, first_index, tree_start = read_span(spans, request)
    if row >= first_row + count:
        tl.store(result + cells[:, None] * VALUE + value_dims, 0.0, is_stored)
        return
    index = first_index + tl.program_id(0) - first_row
    if parents is not None:
        parents += request * nodes
    lows, highs = _seen(
        tl.full((1,), 0, tl.int32) + index, first_index + count, tree_start, parents, WINDOW, CHUNK, CAUSAL
    )
    low, high = tl.max(lows), tl.max(highs)
    positions = high - KEYS + tl.arange(0, KEYS)
    indices, visible = tl.maximum(positions, 0), positions >= low
    if parents is not None:
        node = index - tree_start
        for position in range(high - 1, tree_start, -1):
            indices = tl.where(positions == position, tree_start + node, indices)
            node = tl.load(parents + node).to(tl.int32)
    slots = tl.maximum(_pages(pages + request * columns, columns, indices, PAGE), 0) * PAGE + indices % PAGE

    repeated = tl.minimum(tl.program_id(2) * MEMBERS + tl.arange(0, 16) % MEMBERS, GROUP - 1)[:, None]
    key_dims, first_slot = tl.arange(0, KEY_DIMS)[None, :], head * blocks * BLOCK
    query = tl.load(q + row * STRIDE + (head * GROUP + repeated) * KEY + key_dims, key_dims < KEY, 0.0)
    query = query.to(k_cache.dtype.element_ty)
    keys, values = k_cache + _key_start(first_slot + slots, KEY), v_cache + (first_slot + slots) * PADDED
    state = _attend(query, keys, values, visible, visible[None, :], _blank(16, VALUE_DIMS), scale, SOFTCAP, KEY, PADDED)
    peak = tl.max(tl.reshape(state[0], (16 // MEMBERS, MEMBERS)), 0)
    total = tl.max(tl.reshape(state[1], (16 // MEMBERS, MEMBERS)), 0)
    out = tl.max(tl.reshape(state[2], (16 // MEMBERS, MEMBERS, VALUE_DIMS)), 0)
    if low < high - KEYS:
        far_peak, far_total, far = _join_splits(parts, stats, cells, low, high - KEYS, used, SPLITS, PADDED, VALUE_DIMS)
        higher = tl.maximum(peak, far_peak)
        near_share, far_share = tl.exp(peak - higher), tl.exp(far_peak - higher)
        peak, total = higher, total * near_share + far_total * far_share
        out = out * near_share[:, None] + far * far_share[:, None]
    if sinks is not None:
        total += tl.exp(tl.load(sinks + q_heads) - peak)
    tl.store(result + cells[:, None] * VALUE + value_dims, out / total[:, None], is_stored)


@implements(ops.paged_attention)
def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    spans: Tensor,
    parents: Tensor | None,
    pages: Tensor,
    page_size: int,
    scale: float,
    window: int,
    causal: bool,
    chunk: int = 0,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """A tree may be up to 64 nodes deep. Rows that no span covers give zeros."""
    write_cache(k, v, k_cache, v_cache, spans, pages, page_size)
    (heads, blocks, key_dim, _), padded, value_dim = k_cache.shape, v_cache.shape[3], v.shape[1] // len(k_cache)
    group, splits = q.shape[1] // key_dim // heads, min(lanes(cdiv(_PROGRAMS, heads), 4), _MOST_SPLITS)
    used = min(splits, cdiv(pages.shape[1] * page_size, KEYS.value) - 1)  # No context is long enough for the others.
    out, cells = q.new_empty(len(q), heads * group * value_dim), (len(q), heads * group, max(used, 1))
    tensors = q.new_empty(*cells, padded), q.new_empty(*cells, 2), q, k_cache, v_cache, spans, parents, pages
    counts = len(spans), 0 if parents is None else parents.shape[1], pages.shape[1], blocks, used, scale
    options = stride(q), page_size, window, chunk, causal, softcap, heads, group, key_dim, padded, splits
    shared = *tensors, *counts, *options, lanes(key_dim), lanes(padded), request_lanes(spans)

    tile_bytes = KEYS.value * (lanes(key_dim) + lanes(padded)) * k_cache.element_size()
    members = lanes(group, 1)
    rows = max((16 if k_cache.dtype == torch.float32 or tile_bytes > 2**15 else 64) // members, 1)
    tiles = len(q) // rows + len(spans) * (rows > 1)
    launch(_attend_far, (tiles, heads, used), *shared, members, rows, num_stages=3 if tile_bytes <= 2**15 else 1)
    members = min(members, 4)
    launch(_attend_near, (len(q), heads, cdiv(group, members)), out, sinks, *shared, value_dim, members, num_stages=1)
    return out
