"""Paged tree attention, whose order of summing follows from logical positions alone.

A row's last 64 keys, which hold all of its ancestors in a tree, are *near*: it gathers them for itself. The earlier
ones are *far*, and the same for a request's rows, which read them together. Far keys come in tiles of 64 positions,
dealt in turn to a number of splits that depends only on the heads, so that one row fills the chip at a long context.

A *wide* head, such as that of latent attention, does not fit in shared memory. Its scores are summed over slices of the
key, and programs share out its query heads and the dimensions of its value.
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
_PROGRAMS = 256
_MOST_SPLITS = 32
_MOST_DIMS = 256  # A head with a longer key or value is wide.
_WIDE_KEY_DIMS = 64
_WIDE_MEMBERS = 16
_MOST_WIDE_SPLITS = 8  # Each split holds a partial result for every row and query head.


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
        tl.store(k_cache + _key_start(slot, KEY) + dims * BLOCK, key, dims < KEY)
        if PADDED > 0:
            value = tl.load(v + row * V_STRIDE + head * VALUE + dims, dims < VALUE, 0.0)
            tl.store(v_cache + slot * PADDED + dims, value, dims < PADDED)


@implements(ops.write_cache)
def write_cache(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, spans: Tensor, pages: Tensor, page_size: int
) -> None:
    (heads, blocks, key_dim, _), padded = k_cache.shape, v_cache.shape[3]
    sizes = stride(k), stride(v), page_size, key_dim, v.shape[1] // heads, padded, lanes(max(key_dim, padded))
    tables = spans, pages, len(spans), pages.shape[1], blocks
    caches = k_cache, v_cache if padded else k_cache
    launch(_write, (len(k), heads), *caches, k, v, *tables, *sizes, request_lanes(spans), num_warps=1)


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
    query: Value, queries: Value, keys: Value, values: Value, value_dims: Value, is_read: Value, visible: Value,
    state: tl.tuple, scale: Value, SOFTCAP: constexpr, KEY: constexpr, PADDED: constexpr, LATENT: constexpr,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """Takes a tile of entries, given by pointers, into a running softmax. A row that sees none is left as it was.

    `query` holds the first slice of the vectors that `queries` points to, which is all of them unless the head is wide.
    """
    peak, total, out = state
    KEY_DIMS: constexpr = query.shape[1]
    key_dims = tl.arange(0, KEY_DIMS)[:, None]
    key_tile = tl.load(keys[None, :] + key_dims * BLOCK, key_dims < KEY, 0.0)
    scores = tl.dot(query, key_tile, input_precision="ieee")
    if KEY_DIMS < KEY:
        for first_dim in range(KEY_DIMS, KEY, KEY_DIMS):
            dims = first_dim + tl.arange(0, KEY_DIMS)
            query_slice = tl.load(queries + dims[None, :], dims[None, :] < KEY, 0.0).to(query.dtype)
            key_slice = tl.load(keys[None, :] + dims[:, None] * BLOCK, dims[:, None] < KEY, 0.0)
            scores = tl.dot(query_slice, key_slice, scores, input_precision="ieee")
    scores *= scale
    if SOFTCAP != 0:
        scores = libdevice.tanh(scores / SOFTCAP) * SOFTCAP
    scores = tl.where(visible, scores, -INF)
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, kept = tl.exp(scores - higher[:, None]), tl.where(higher == peak, 1.0, tl.exp(peak - higher))
    elements = keys[:, None] + value_dims * BLOCK if LATENT else values[:, None] + value_dims
    value_tile = tl.load(elements, is_read[:, None] & (value_dims < PADDED), 0.0)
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
    REQUESTS: constexpr, LATENT: constexpr, SLICES: constexpr, MEMBERS: constexpr, ROWS: constexpr,
) -> None:  # fmt: skip
    """Takes one split of the far keys, for `MEMBERS` query heads of `ROWS` rows and one of the value's `SLICES`."""
    TEAMS: constexpr = (GROUP + MEMBERS - 1) // MEMBERS
    tile = tl.program_id(0)
    head = (tl.program_id(1) // (TEAMS * SLICES)).to(tl.int64)
    first_member = tl.program_id(1) // SLICES % TEAMS * MEMBERS
    value_slice = tl.program_id(1) % SLICES
    split = tl.program_id(2)
    request = _request_of(spans, requests, tile, ROWS, REQUESTS)
    first_row, count, first_index, tree_start = read_span(spans, request)
    start = (tile - first_row // ROWS - request * (ROWS > 1)) * ROWS
    if (start >= count) | (split * KEYS >= first_index + count - KEYS):
        return
    lane = tl.arange(0, ROWS * MEMBERS)
    offsets = tl.minimum(start + lane // MEMBERS, count - 1)
    members = first_member + lane % MEMBERS
    is_live = (start + lane // MEMBERS < count) & (members < GROUP)
    if parents is not None:
        parents += request * nodes
    low, high = _seen(first_index + offsets, first_index + count, tree_start, parents, WINDOW, CHUNK, CAUSAL)
    high -= KEYS
    begin, end = tl.min(tl.where(low < high, low, _NEVER)), tl.max(high)
    first = begin // KEYS + (split + SPLITS - begin // KEYS % SPLITS) % SPLITS
    if first * KEYS >= end:
        return

    rows = (first_row + offsets).to(tl.int64)
    q_heads = head * GROUP + tl.minimum(members, GROUP - 1)
    key_dims = tl.arange(0, KEY_DIMS)[None, :]
    value_dims = value_slice * VALUE_DIMS + tl.arange(0, VALUE_DIMS)[None, :]
    queries = q + (rows * STRIDE + q_heads * KEY)[:, None]
    query = tl.load(queries + key_dims, is_live[:, None] & (key_dims < KEY), 0.0)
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
        keys = k_head + starts
        state = _attend(
            query, queries, keys, values, value_dims, is_read, visible, state, scale, SOFTCAP, KEY, PADDED, LATENT
        )
    peak, total, out = state
    cells = (rows * (HEADS * GROUP) + q_heads) * used + split
    tl.store(stats + cells * 2, peak, is_live & (value_slice == 0))
    tl.store(stats + cells * 2 + 1, total, is_live & (value_slice == 0))
    tl.store(parts + cells[:, None] * PADDED + value_dims, out, is_live[:, None] & (value_dims < PADDED))


@triton.jit
def _join_splits(
    parts: Value, stats: Value, cells: Value, low: Value, high: Value, used: Value, value_dims: Value,
    SPLITS: constexpr, PADDED: constexpr,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """The softmax over the far keys from `low` up to `high`, for a few heads of one row."""
    splits = tl.arange(0, SPLITS)
    dims = value_dims[:, None, :]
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
    KEY_DIMS: constexpr, VALUE_DIMS: constexpr, REQUESTS: constexpr, LATENT: constexpr, SLICES: constexpr,
    VALUE: constexpr, MEMBERS: constexpr,
) -> None:  # fmt: skip
    """Finishes `MEMBERS` of the heads that share a key head. The tensor cores need 16, so they are repeated."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    first_member = tl.program_id(2) // SLICES * MEMBERS
    members = first_member + tl.arange(0, MEMBERS)
    value_dims = tl.program_id(2) % SLICES * VALUE_DIMS + tl.arange(0, VALUE_DIMS)[None, :]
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

    repeated = tl.minimum(first_member + tl.arange(0, 16) % MEMBERS, GROUP - 1)[:, None]
    key_dims, first_slot = tl.arange(0, KEY_DIMS)[None, :], head * blocks * BLOCK
    queries = q + row * STRIDE + (head * GROUP + repeated) * KEY
    query = tl.load(queries + key_dims, key_dims < KEY, 0.0)
    query = query.to(k_cache.dtype.element_ty)
    keys, values = k_cache + _key_start(first_slot + slots, KEY), v_cache + (first_slot + slots) * PADDED
    state = _blank(16, VALUE_DIMS)
    state = _attend(
        query, queries, keys, values, value_dims, visible, visible[None, :], state, scale, SOFTCAP, KEY, PADDED, LATENT
    )
    peak = tl.max(tl.reshape(state[0], (16 // MEMBERS, MEMBERS)), 0)
    total = tl.max(tl.reshape(state[1], (16 // MEMBERS, MEMBERS)), 0)
    out = tl.max(tl.reshape(state[2], (16 // MEMBERS, MEMBERS, VALUE_DIMS)), 0)
    if low < high - KEYS:
        far_peak, far_total, far = _join_splits(parts, stats, cells, low, high - KEYS, used, value_dims, SPLITS, PADDED)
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
    value_dim = v.shape[1] // len(k_cache)
    options = scale, window, causal, chunk, softcap, sinks
    return attend_to_cache(q, k_cache, v_cache, value_dim, spans, parents, pages, page_size, *options)


def attend_to_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, value_dim: int, spans: Tensor, parents: Tensor | None, pages: Tensor,
    page_size: int, scale: float, window: int, causal: bool, chunk: int = 0, softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    heads, blocks, key_dim, _ = k_cache.shape
    group = q.shape[1] // key_dim // heads
    is_latent = v_cache.shape[3] == 0
    v_cache = k_cache if is_latent else v_cache
    padded = value_dim if is_latent else v_cache.shape[3]
    is_wide = max(key_dim, padded) > _MOST_DIMS
    key_dims = _WIDE_KEY_DIMS if is_wide else lanes(key_dim)
    value_dims = min(lanes(padded), _MOST_DIMS)
    slices = cdiv(padded, value_dims)
    splits = min(lanes(cdiv(_PROGRAMS, heads), 4), _MOST_WIDE_SPLITS if is_wide else _MOST_SPLITS)
    used = min(splits, cdiv(pages.shape[1] * page_size, KEYS.value) - 1)  # No context is long enough for the others.
    out, cells = q.new_empty(len(q), heads * group * value_dim), (len(q), heads * group, max(used, 1))
    tensors = q.new_empty(*cells, padded), q.new_empty(*cells, 2), q, k_cache, v_cache, spans, parents, pages
    counts = len(spans), 0 if parents is None else parents.shape[1], pages.shape[1], blocks, used, scale
    options = stride(q), page_size, window, chunk, causal, softcap, heads, group, key_dim, padded, splits
    shared = *tensors, *counts, *options, key_dims, value_dims, request_lanes(spans), is_latent, slices

    tile_bytes = KEYS.value * (lanes(key_dim) + lanes(padded)) * k_cache.element_size()
    members = min(lanes(group, 1), _WIDE_MEMBERS) if is_wide else lanes(group, 1)
    rows = max((16 if k_cache.dtype == torch.float32 or tile_bytes > 2**15 else 64) // members, 1)
    tiles = len(q) // rows + len(spans) * (rows > 1)
    grid = tiles, heads * cdiv(group, members) * slices, used
    launch(_attend_far, grid, *shared, members, rows, num_stages=3 if tile_bytes <= 2**15 else 1)
    members = min(members, 4)
    grid = len(q), heads, cdiv(group, members) * slices
    launch(_attend_near, grid, out, sinks, *shared, value_dim, members, num_stages=1)
    return out
