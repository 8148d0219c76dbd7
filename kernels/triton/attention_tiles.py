"""Reads tiles of keys and values from the paged cache, and takes them into a softmax.

`LAYER` is an `attention_routes.Layer`. `query` is a tuple: the lanes' queries, or their first slice if the head is
wide; pointers to them, or their rest if it is taken whole; and the scale of their scores. `cache` is another: a head's
keys, its values, the dimensions of those that the program takes, the request's page table, and that table's length.
"""

import triton
import triton.language as tl
from autodeploy.kernels.triton.attention_joined import before_tile
from autodeploy.kernels.triton.attention_latent import finite_or_nan, gather_whole, load_whole, whole_scores
from autodeploy.kernels.triton.attention_softmax import LOG2_E, take_tile
from autodeploy.kernels.triton.fp8_cache import widened
from autodeploy.kernels.triton.key_runs import TILE
from autodeploy.kernels.triton.kv_cache import BLOCK, key_start, slots_of
from autodeploy.kernels.triton.launch import Value
from autodeploy.kernels.triton.ranking import INF
from triton.language import constexpr
from triton.language.extra import libdevice

# Which entries of a tile the lanes see.
_ALL = constexpr(0)
_THE_SAME = constexpr(1)
_EACH_ITS_RANGE = constexpr(2)


@triton.jit
def load_query(q: Value, first: Value, heads: Value, scale: Value, LAYER: constexpr) -> tuple[Value, Value, Value]:
    """Each lane takes one of the query heads of all rows, which `heads` counts from the `first`."""
    dims = tl.arange(0, LAYER.key_slice)[None, :]
    pointers = q + first * LAYER.key_dim + heads[:, None] * LAYER.key_dim
    first_slice = tl.load(pointers + dims, dims < LAYER.key_dim, 0.0)
    if LAYER.key_rest:
        rest = LAYER.key_slice + tl.arange(0, LAYER.key_rest)[None, :]
        return first_slice, tl.load(pointers + rest, rest < LAYER.key_dim, 0.0), scale
    else:
        return first_slice, pointers, scale


@triton.jit
def open_cache(
    k_cache: Value, v_cache: Value, blocks: Value, head: Value, value_slice: Value, table: Value, columns: Value,
    LAYER: constexpr,
) -> tuple[Value, Value, Value, Value, Value]:  # fmt: skip
    first_slot = head.to(tl.int64) * blocks * BLOCK
    keys = k_cache + first_slot * LAYER.key_dim
    values = keys if LAYER.is_latent else v_cache + first_slot * LAYER.stored_dim
    return keys, values, value_slice * LAYER.value_slice + tl.arange(0, LAYER.value_slice)[None, :], table, columns


@triton.jit
def _tile_slots(cache: tl.tuple, tile: Value, LAYER: constexpr) -> tuple[Value, Value]:
    """The slots of a tile's cache indices, and where their keys start."""
    if LAYER.page_size % BLOCK.value == 0:
        firsts = slots_of(cache[3], cache[4], tile * TILE + tl.arange(0, TILE // BLOCK) * BLOCK, LAYER.page_size)
        firsts = tl.reshape(tl.broadcast_to(firsts[:, None], (TILE // BLOCK, BLOCK)), (TILE,))
        within = tl.arange(0, TILE) % BLOCK
        slots = firsts + within
        starts = firsts.to(tl.int64) * LAYER.key_dim + within
        starts = tl.max_contiguous(tl.multiple_of(starts, BLOCK), BLOCK)
    else:
        slots = slots_of(cache[3], cache[4], tile * TILE + tl.arange(0, TILE), LAYER.page_size)
        starts = key_start(slots, LAYER.key_dim)
    return slots, starts


@triton.jit
def _capped(scores: Value, scale: Value, LAYER: constexpr) -> Value:
    if LAYER.scales_early:
        scores *= scale
    if LAYER.softcap != 0:
        scores = libdevice.tanh(scores * (1 / LAYER.softcap)) * LAYER.softcap
    return scores


@triton.jit
def _scores(query: tl.tuple, cache: tl.tuple, starts: Value, LAYER: constexpr) -> Value:
    first_slice, queries, scale = query
    keys = (cache[0] + starts)[None, :]
    dims = tl.arange(0, LAYER.key_slice)[:, None]
    key_slice = widened(tl.load(keys + dims * BLOCK, dims < LAYER.key_dim, 0.0))
    scores = tl.dot(first_slice, key_slice, input_precision="ieee")
    if LAYER.key_slice < LAYER.key_dim:
        for first_dim in range(LAYER.key_slice, LAYER.key_dim, LAYER.key_slice):
            later = first_dim + tl.arange(0, LAYER.key_slice)
            query_slice = tl.load(queries + later[None, :], later[None, :] < LAYER.key_dim, 0.0)
            key_slice = widened(tl.load(keys + later[:, None] * BLOCK, later[:, None] < LAYER.key_dim, 0.0))
            scores = tl.dot(query_slice, key_slice, scores, input_precision="ieee")
    return _capped(finite_or_nan(scores) if LAYER.is_latent else scores, scale, LAYER)


@triton.jit
def _values(cache: tl.tuple, slots: Value, starts: Value, is_read: Value, LAYER: constexpr) -> Value:
    """Zeros for the slots that `is_read`, if given, leaves out."""
    dims = cache[2]
    is_inside = dims < LAYER.stored_dim
    if LAYER.is_latent:  # Its vectors run along the slots, so a mask on those would break them up.
        values = widened(tl.load(cache[1] + starts[:, None] + dims * BLOCK, is_inside, 0.0))
        if is_read is not None:
            values = tl.where(is_read[:, None], values, tl.zeros_like(values))
    else:
        if is_read is not None:
            is_inside = is_inside & is_read[:, None]
        values = widened(tl.load(cache[1] + (slots.to(tl.int64) * LAYER.stored_dim)[:, None] + dims, is_inside, 0.0))
    return values


@triton.jit
def take_scores(
    state: tl.tuple, query: tl.tuple, scores: Value, values: Value, LAYER: constexpr
) -> tuple[Value, Value, Value]:
    return take_tile(state, scores, values, LOG2_E if LAYER.scales_early else query[2] * LOG2_E)


@triton.jit
def _in_range(scores: Value, tile: Value, low: Value, high: Value, LAYER: constexpr) -> Value:
    within = tl.arange(0, TILE)[None, :]
    is_seen = within < (high - tile * TILE)[:, None]
    if LAYER.window or LAYER.chunk:
        is_seen &= within >= (low - tile * TILE)[:, None]
    return tl.where(is_seen, scores, -INF)


@triton.jit
def _take_whole_tiles(
    joined: tl.tuple, state: tl.tuple, query: tl.tuple, cache: tl.tuple, first: Value, end: Value, JOINS: constexpr,
    LAYER: constexpr,
) -> tuple[tl.tuple, tl.tuple]:  # fmt: skip
    """All lanes see all of them. Shared memory has room for two, and the registers for no address that is hoisted."""
    for turn in tl.range(end - first, num_stages=2, disable_licm=True):
        starts = _tile_slots(cache, first + turn, LAYER)[1]
        leading, rest = load_whole(cache[0] + starts, LAYER)
        # The branch is always taken. Triton fetches the next tile before it, but without it only after the products.
        if tl.num_programs(1) > 0:
            if JOINS:
                joined, state = before_tile(joined, state, first + turn, LAYER)
            keys = widened(leading)
            scores = _capped(whole_scores(query, keys, rest), query[2], LAYER)
            state = take_scores(state, query, scores, tl.trans(keys), LAYER)
    return joined, state


@triton.jit
def _take_tiles(
    joined: tl.tuple, state: tl.tuple, query: tl.tuple, cache: tl.tuple, first: Value, end: Value, low: Value,
    high: Value, SEEN: constexpr, JOINS: constexpr, LAYER: constexpr,
) -> tuple[tl.tuple, tl.tuple]:  # fmt: skip
    IS_RARE: constexpr = SEEN == _EACH_ITS_RANGE  # Stages for those few tiles would spill registers.
    PARKS: constexpr = joined[2].dtype.is_ptr()  # Then so would any address that is hoisted.
    # From Triton 3.7 on, a loop that starts at `first` loses its vector loads.
    for turn in tl.range(end - first, num_stages=1 if IS_RARE else None, disable_licm=IS_RARE or PARKS):
        if JOINS:
            joined, state = before_tile(joined, state, first + turn, LAYER)
        slots, starts = _tile_slots(cache, first + turn, LAYER)
        if SEEN == _ALL:
            scores = _scores(query, cache, starts, LAYER)
            values = _values(cache, slots, starts, None, LAYER)
        elif SEEN == _THE_SAME:
            start = (first + turn) * TILE
            within = tl.arange(0, TILE)
            is_seen = (within >= low - start) & (within < high - start)
            scores = tl.where(is_seen[None, :], _scores(query, cache, starts, LAYER), -INF)
            values = _values(cache, slots, starts, is_seen, LAYER)
        else:
            # A weight of 0 would not hide a value that is not finite. It is zeroed, and its score becomes NaN instead.
            if LAYER.key_rest:
                leading, rest = load_whole(cache[0] + starts, LAYER)
                keys = widened(leading)
                values = tl.trans(tl.where(tl.abs(keys) < INF, keys, tl.zeros_like(keys)))
                scores = _capped(whole_scores(query, keys, rest), query[2], LAYER)
            else:
                values = _values(cache, slots, starts, None, LAYER)
                spoilt = tl.sum(values.to(tl.float32) * 0.0, 1)
                values = tl.where((spoilt == 0)[:, None], values, tl.zeros_like(values))
                scores = _scores(query, cache, starts, LAYER) + spoilt[None, :]
            scores = _in_range(scores, first + turn, low, high, LAYER)
        state = take_scores(state, query, scores, values, LAYER)
    return joined, state


@triton.jit
def take_ranges(
    joined: tl.tuple, state: tl.tuple, query: tl.tuple, cache: tl.tuple, first: Value, end: Value, low: Value,
    high: Value, JOINS: constexpr, LAYER: constexpr,
) -> tuple[tl.tuple, tl.tuple]:  # fmt: skip
    """The tiles from `first` up to `end`, of which each lane sees the cache indices from its `low` up to its `high`."""
    if LAYER.window or LAYER.chunk:
        cut = tl.minimum(tl.maximum(tl.cdiv(tl.max(low), TILE), first), end)
        joined, state = _take_tiles(joined, state, query, cache, first, cut, low, high, _EACH_ITS_RANGE, JOINS, LAYER)
        first = cut
    cut = tl.minimum(tl.maximum(tl.min(high) // TILE, first), end)
    if LAYER.key_rest:
        joined, state = _take_whole_tiles(joined, state, query, cache, first, cut, JOINS, LAYER)
    else:
        joined, state = _take_tiles(joined, state, query, cache, first, cut, low, high, _ALL, JOINS, LAYER)
    return _take_tiles(joined, state, query, cache, cut, end, low, high, _EACH_ITS_RANGE, JOINS, LAYER)


@triton.jit
def take_range(
    joined: tl.tuple, state: tl.tuple, query: tl.tuple, cache: tl.tuple, end: Value, low: Value, high: Value,
    LAYER: constexpr,
) -> tuple[tl.tuple, tl.tuple]:  # fmt: skip
    """The tiles before `end`, of which all lanes see the cache indices from `low` up to `high`."""
    if LAYER.key_rest:  # To mask every tile, it would have to pass through registers.
        lanes = tl.zeros(state[0].shape, tl.int32)
        return take_ranges(joined, state, query, cache, low // TILE, end, low + lanes, high + lanes, True, LAYER)
    else:
        return _take_tiles(joined, state, query, cache, low // TILE, end, low, high, _THE_SAME, True, LAYER)


@triton.jit
def gather_tile(
    query: tl.tuple, cache: tl.tuple, tile: Value, low: Value, high: Value, node: Value, tree_start: Value,
    parents: Value, LAYER: constexpr,
) -> tuple[Value, Value]:  # fmt: skip
    """One row's scores and values for a tile of positions. If it is a tree's `node`, its ancestors take theirs.

    A head that is taken whole is gathered only for drafts.
    """
    at = tile * TILE + tl.arange(0, TILE)
    is_seen = (at >= low) & (at < high)
    indices = at
    ancestor = node
    for depth in range(tl.where(node > 0, high - 1 - tree_start, 0)):
        indices = tl.where(at == high - 1 - depth, tree_start + ancestor, indices)
        ancestor = tl.load(parents + ancestor).to(tl.int32)
    if LAYER.key_rest:  # Masks would spill. The draft's own key stands in, and is finite unless the draft is spoilt.
        indices = tl.where(is_seen, indices, tree_start + node)
    slots = slots_of(cache[3], cache[4], indices, LAYER.page_size)
    starts = key_start(slots, LAYER.key_dim)
    if LAYER.key_rest:
        leading, rest = gather_whole(cache[0] + starts, LAYER)
        keys = widened(leading)
        scores = tl.where(is_seen[None, :], _capped(whole_scores(query, keys, rest), query[2], LAYER), -INF)
        values = tl.trans(keys)
    else:
        values = _values(cache, slots, starts, is_seen, LAYER)
        # Keys are transposed, and would be gathered two bytes at a time. So tiles are scored, and scores gathered.
        scores = tl.full((query[0].shape[0], TILE), -INF, tl.float32)
        places = tl.broadcast_to((indices % TILE)[None, :], scores.shape)
        tiles = tl.where(node > 0, (tree_start + node) // TILE - tile, 0) + 1
        for turn in tl.range(tiles, num_stages=1, disable_licm=True):
            scored = _scores(query, cache, _tile_slots(cache, tile + turn, LAYER)[1], LAYER)
            is_here = is_seen & (indices // TILE == tile + turn)
            scores = tl.where(is_here[None, :], tl.gather(scored, places, 1), scores)
    return scores, values
