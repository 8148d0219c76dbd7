"""Attention's two kernels. `attention_routes` says which of them a batch takes.

Both follow the kernel that writes the cache, so they read the step's tables before they wait. A program takes a *team*:
up to as many query heads of one key head as it has lanes, and one slice of the values if those are wide. A *cell* is
a query head's number among those of all rows. Programs that have `parking` may take several launches, each from its
`first_program` on.
"""

import triton
import triton.language as tl
from autodeploy.kernels.triton.attention_joined import before_tile, in_registers, no_runs
from autodeploy.kernels.triton.attention_rows import (
    find_request,
    first_row_tile,
    first_seen,
    position_of,
    positions_of,
    read_request,
)
from autodeploy.kernels.triton.attention_softmax import blank, finish, join, load_part, store_part
from autodeploy.kernels.triton.attention_tiles import (
    gather_tile,
    load_query,
    open_cache,
    take_range,
    take_ranges,
    take_scores,
)
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.key_runs import TILE, first_tile, run_of
from autodeploy.kernels.triton.launch import Count, Real, Value, kernel
from triton.language import constexpr

_PARTS_IN_FLIGHT = constexpr(4)


@triton.jit
def _read_program(
    parking: Value, first_program: Value, MEMBERS: constexpr, LAYER: constexpr
) -> tuple[Value, Value, Value, Value]:
    """The number of its row or tile of rows, its key head, the first member of that one's group, and its slice."""
    TEAMS: constexpr = (LAYER.group + MEMBERS - 1) // MEMBERS
    program = tl.program_id(0) if parking is None else first_program + tl.program_id(0)
    team = program // LAYER.slices
    head = team // TEAMS
    return head // LAYER.heads, head % LAYER.heads, team % TEAMS * MEMBERS, program % LAYER.slices


@triton.jit
def _lane_cells(
    first: Value, end: Value, first_member: Value, LANES: constexpr, LAYER: constexpr
) -> tuple[Value, Value]:
    """Each lane's cell, from the first lane's on, and whether its row lies from `first` up to `end` in the tile."""
    MEMBERS: constexpr = min(LAYER.group, LANES)
    offsets = tl.arange(0, LANES) // MEMBERS
    members = tl.arange(0, LANES) % MEMBERS
    is_inside = (offsets >= first) & (offsets < tl.minimum(end, LANES // MEMBERS))
    return offsets * (LAYER.heads * LAYER.group) + members, is_inside & (first_member + members < LAYER.group)


@triton.jit
def _place(part: Value, cell: Value, value_slice: Value, rows: Value, LAYER: constexpr) -> Value:
    """Parts are stored as `[parts, slices, cells]`."""
    return (part * LAYER.slices + value_slice).to(tl.int64) * rows * (LAYER.heads * LAYER.group) + cell


@triton.jit
def _among_last_rows(
    cell: Value, request: Value, end_row: Value, rows: Value, requests: Value, last_rows: Value, LAYER: constexpr
) -> tuple[Value, Value]:
    """The cell's number among the rows that have parts, and their count. `end_row` follows the request's last."""
    if last_rows > 0:
        cell -= (end_row - (request + 1) * last_rows).to(tl.int64) * (LAYER.heads * LAYER.group)
        rows = requests * last_rows
    return cell, rows


@triton.jit
def _score_scale(scale: Value, cache_scales: Value, head: Value) -> Value:
    if cache_scales is not None:
        scale = tl.load(cache_scales + head) * scale
    return scale


@triton.jit
def _result(
    joined: tl.tuple, state: tl.tuple, sinks: Value, cache_scales: Value, head: Value, members: Value, LAYER: constexpr
) -> Value:
    result = finish(join(in_registers(joined, LAYER.value_slice), state), sinks, head * LAYER.group + members)
    if cache_scales is not None:
        result *= tl.load(cache_scales + head + (0 if LAYER.is_latent else LAYER.heads))
    return result


@triton.jit
def _store_result(
    out: Value, first_cell: Value, cells: Value, dims: Value, result: Value, is_stored: Value, LAYER: constexpr
) -> None:
    pointers = out + first_cell * LAYER.value_dim + (cells[:, None] * LAYER.value_dim + dims)
    tl.store(pointers, result, is_stored[:, None] & (dims < LAYER.value_dim))


@kernel
def attend_together(
    out: Value, parts: Value, stats: Value, q: Value, k_cache: Value, v_cache: Value, cache_scales: Value, sinks: Value,
    spans: Value, parents: Value, pages: Value, rows: Count, requests: Count, nodes: Count, columns: Count,
    blocks: Count, runs: Count, last_rows: Count, scale: Real, parking: Value, first_program: Count, LAYER: constexpr,
    KIND: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """A tile of one request's rows, which read each tile of keys once.

    For "runs" it takes one run, of the tiles before each row's last or its root's, and stores that part. For "chains"
    it takes all runs and finishes its rows, but for a tree's drafts: they stop at the root's tile, and store two parts.
    """
    MEMBERS: constexpr = min(LAYER.group, LANES)
    ROWS: constexpr = LANES // MEMBERS
    row_tile, head, first_member, value_slice = _read_program(parking, first_program, MEMBERS, LAYER)
    request = find_request(spans, requests, row_tile, ROWS)
    first_row, count, first_index, tree_start = read_request(spans, request, nodes)
    room = tl.load(spans + (request + 1) * 4, request + 1 < requests, rows).to(tl.int32) - first_row
    # A request's last rows see the most, so they go first.
    start = (tl.cdiv(room, ROWS) - 1 - row_tile + first_row_tile(first_row, request, ROWS)) * ROWS
    first_cell = (first_row + start).to(tl.int64) * (LAYER.heads * LAYER.group) + head * LAYER.group + first_member
    cache = open_cache(k_cache, v_cache, blocks, head, value_slice, pages + request * columns, columns, LAYER)
    wait_for_inputs()
    if start < 0:
        return
    if KIND == "chains" and count < tl.minimum(start + ROWS, room):
        padding = _lane_cells(count - start, room - start, first_member, LANES, LAYER)
        _store_result(out, first_cell, padding[0], cache[2], 0.0, padding[1], LAYER)
    if start >= count:
        return

    live_rows = tl.minimum(count - start, ROWS)
    offsets = tl.minimum(tl.arange(0, LANES) // MEMBERS, live_rows - 1)  # Idle lanes repeat the last row.
    indices = first_index + start + offsets
    positions = indices
    if LAYER.window or LAYER.chunk:
        positions = positions_of(indices, tree_start, parents + request * nodes)
    low = first_seen(positions, LAYER)
    high = indices + 1 if LAYER.causal else indices * 0 + first_index + count
    left = tl.minimum(high - 1, tree_start) // TILE * TILE  # What a row may leave to `attend_apart`.
    high = tl.where(indices > tree_start, left, high) if KIND == "chains" else left
    first = tl.min(low) // TILE
    end = tl.cdiv(tl.max(high), TILE)
    if KIND == "runs":
        run = run_of(first, LAYER.doublings) + tl.program_id(1)
        first = tl.maximum(first, first_tile(run, LAYER.doublings))
        end = tl.minimum(end, first_tile(run + 1, LAYER.doublings))
        if first >= end:
            return

    members = tl.minimum(tl.arange(0, LANES) % MEMBERS, LAYER.group - 1 - first_member)
    scale = _score_scale(scale, cache_scales, head)
    query = load_query(q, first_cell, offsets * (LAYER.heads * LAYER.group) + members, scale, LAYER)
    joined = no_runs(parking, first, LANES, LAYER.value_slice)
    state = blank(LANES, LAYER.value_slice)
    joined, state = take_ranges(joined, state, query, cache, first, end, low, high, KIND == "chains", LAYER)

    if KIND == "runs":
        cells, is_live = _lane_cells(0, live_rows, first_member, LANES, LAYER)
        store_part(parts, stats, _place(run % runs, first_cell, value_slice, rows, LAYER), cells, is_live, state)
    else:
        plain_rows = tl.minimum(tree_start + 1 - first_index - start, live_rows)
        cell, rows = _among_last_rows(first_cell, request, first_row + count, rows, requests, last_rows, LAYER)
        if plain_rows < live_rows:
            cells, is_draft = _lane_cells(plain_rows, live_rows, first_member, LANES, LAYER)
            if parking is None:
                store_part(parts, stats, _place(0, cell, value_slice, rows, LAYER), cells, is_draft, joined)
            store_part(parts, stats, _place(1, cell, value_slice, rows, LAYER), cells, is_draft, state)
        result = _result(joined, state, sinks, cache_scales, head, first_member + members, LAYER)
        cells, is_stored = _lane_cells(0, plain_rows, first_member, LANES, LAYER)
        _store_result(out, first_cell, cells, cache[2], result, is_stored, LAYER)
        if parking is not None and plain_rows < live_rows:  # Only now have the registers room for it.
            cells, is_draft = _lane_cells(plain_rows, live_rows, first_member, LANES, LAYER)
            earlier = in_registers(joined, LAYER.value_slice)
            store_part(parts, stats, _place(0, cell, value_slice, rows, LAYER), cells, is_draft, earlier)


@triton.jit
def _load_runs(
    parts: Value, stats: Value, place: Value, stride: Value, members: Value, is_live: Value, runs: Value, first: Value,
    end: Value, LAYER: constexpr,
) -> tuple[tl.tuple, tl.tuple]:  # fmt: skip
    """Those of the tiles from `first` up to `end`: all but the last joined, and the last."""
    DIMS: constexpr = LAYER.value_slice
    first_run = run_of(first, LAYER.doublings)
    last_run = run_of(tl.maximum(end - 1, first), LAYER.doublings)
    state = load_part(parts, stats, place + last_run % runs * stride, members, is_live & (first < end), DIMS)
    joined = blank(members.shape[0], DIMS)
    for batch in tl.range(first_run, last_run, _PARTS_IN_FLIGHT, num_stages=1):
        for offset in tl.static_range(_PARTS_IN_FLIGHT):
            run = batch + offset
            part = load_part(parts, stats, place + run % runs * stride, members, is_live & (run < last_run), DIMS)
            joined = join(joined, part)
    return joined, state


@kernel
def attend_apart(
    out: Value, parts: Value, stats: Value, q: Value, k_cache: Value, v_cache: Value, cache_scales: Value, sinks: Value,
    spans: Value, parents: Value, pages: Value, rows: Count, requests: Count, nodes: Count, columns: Count,
    blocks: Count, runs: Count, last_rows: Count, scale: Real, parking: Value, first_program: Count, LAYER: constexpr,
    KIND: constexpr, LANES: constexpr, GATHERS: constexpr,
) -> None:  # fmt: skip
    """Finishes one row. For "rows" it reads all of the row's keys, and else it goes on from the stored parts.

    Programs take every row, or if `last_rows` is set, only so many at the end of each request, which alone have parts.
    Where "rows" can have no drafts, it spares the registers that it `GATHERS` them with.
    """
    row, head, first_member, value_slice = _read_program(parking, first_program, LANES, LAYER)
    request = row // last_rows if last_rows > 0 else find_request(spans, requests, row, 1)
    first_row, count, first_index, tree_start = read_request(spans, request, nodes)
    if last_rows > 0:
        row = first_row + count - 1 - row % last_rows
    is_row = (row >= first_row) & (row < first_row + count)
    index = tl.where(is_row, first_index + row - first_row, 0)
    node = index - tree_start
    if KIND == "chains":
        wait_for_inputs()
        if node <= 0:
            return
    parents += request * nodes
    position = position_of(index, tree_start, parents)
    low = first_seen(position, LAYER)
    high = position + 1 if LAYER.causal else tl.where(is_row, first_index + count, 1)
    tile = tl.minimum(high - 1, tree_start) // TILE  # The first that is gathered.
    is_live = first_member + tl.arange(0, LANES) < LAYER.group
    members = tl.minimum(tl.arange(0, LANES), LAYER.group - 1 - first_member)
    first_cell = row.to(tl.int64) * (LAYER.heads * LAYER.group) + head * LAYER.group + first_member
    cell = first_cell
    if KIND == "chains":
        cell, rows = _among_last_rows(cell, request, first_row + count, rows, requests, last_rows, LAYER)
    place = _place(0, cell, value_slice, rows, LAYER)
    stride = _place(1, cell, value_slice, rows, LAYER) - place
    cache = open_cache(k_cache, v_cache, blocks, head, value_slice, pages + request * columns, columns, LAYER)
    if KIND == "rows":
        wait_for_inputs()
    query = load_query(q, first_cell, members, _score_scale(scale, cache_scales, head), LAYER)
    if KIND == "runs":  # The queries and the cache are two launches old.
        if not LAYER.is_sliced:
            scores, values = gather_tile(query, cache, tile, low, high, node, tree_start, parents, LAYER)
        wait_for_inputs()
    if not is_row:
        _store_result(out, first_cell, members, cache[2], 0.0, is_live, LAYER)
        return

    if KIND == "rows":
        tile = tl.where(node > 0, tile, tl.cdiv(high, TILE))
        joined = no_runs(parking, low // TILE, LANES, LAYER.value_slice)
        joined, state = take_range(joined, blank(LANES, LAYER.value_slice), query, cache, tile, low, high, LAYER)
    elif KIND == "chains":
        joined = load_part(parts, stats, place, members, is_live, LAYER.value_slice)
        state = load_part(parts, stats, place + stride, members, is_live, LAYER.value_slice)
    else:
        joined, state = _load_runs(parts, stats, place, stride, members, is_live, runs, low // TILE, tile, LAYER)
        if not LAYER.is_sliced:
            joined, state = before_tile(joined, state, tile, LAYER)
            state = take_scores(state, query, scores, values, LAYER)
            tile += 1
    if GATHERS:
        for turn in tl.range(tl.cdiv(high, TILE) - tile, num_stages=1, disable_licm=True):
            joined, state = before_tile(joined, state, tile + turn, LAYER)
            gathered = gather_tile(query, cache, tile + turn, low, high, node, tree_start, parents, LAYER)
            state = take_scores(state, query, gathered[0], gathered[1], LAYER)
    result = _result(joined, state, sinks, cache_scales, head, first_member + members, LAYER)
    _store_result(out, first_cell, members, cache[2], result, is_live, LAYER)
