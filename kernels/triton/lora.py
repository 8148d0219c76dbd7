"""Adds each row's adapter to a product's result in two launches, of which the second also ends that product.

A program takes 16 rows, whatever the batch, and goes through their slots one after another. Each slot has sums of its
own, of which only its rows are kept, so not even NaN passes from one to another. Where programs are few, *teams* of
them share a tile's slots, and the splits of the inputs have a program each. Neither changes a bit.
"""

import math

import torch
from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels import ops
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.launch import Count, Value, cdiv, implements, kernel, lanes, launch, stride
from autodeploy.kernels.triton.parts import Parts, load_sum
from autodeploy.kernels.triton.pointwise import added, apply
from triton.language import constexpr

_ROWS = constexpr(16)
_RANKS = constexpr(16)  # Those of one product with `up`.
_SPANS = constexpr(64)
_NO_SLOT = constexpr(2**30)
_LEAST_SPLIT = 512  # Inputs.
_MOST_SPLITS = 8
_FULL_CHIP = 128  # Programs that each read much.
_RESIDENT = 1024  # The small programs that a large GPU runs at once.
_SHRINKING_REGISTERS, _EXPANDING_REGISTERS = 248, 168  # Left to itself, the assembler takes fewer and spills.


@kernel
def _row_slots(out: Value, spans: Value, adapter_slots: Value, count: Count, num_spans: Count) -> None:
    wait_for_inputs()
    rows = tl.program_id(0) * _SPANS + tl.arange(0, _SPANS)
    slots = tl.full((_SPANS,), -1, tl.int32)
    for first in range(0, num_spans, _SPANS):
        at = first + tl.arange(0, _SPANS)[None, :]
        offsets = rows[:, None] - tl.load(spans + at * 4, at < num_spans, 0).to(tl.int32)
        is_its_own = (offsets >= 0) & (offsets < tl.load(spans + at * 4 + 1, at < num_spans, 0).to(tl.int32))
        theirs = tl.load(adapter_slots + at, at < num_spans, -1).to(tl.int32)
        slots = tl.maximum(slots, tl.max(tl.where(is_its_own, theirs, -1), 1))
    tl.store(out + rows, slots, rows < count)


@implements(ops.row_slots)
def row_slots(tokens: Tensor, spans: Tensor, adapter_slots: Tensor) -> Tensor:
    out = tokens.new_empty(len(tokens))
    launch(_row_slots, (cdiv(len(out), _SPANS.value),), out, spans, adapter_slots, len(out), len(spans))
    return out


@triton.jit
def _team_rows(slots: Value, count: Value) -> tuple[Value, Value, Value]:
    """The tile's rows, which of them are this program's, and the slots of those that have one."""
    rows = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)
    theirs = tl.zeros((_ROWS,), tl.int32) if slots is None else tl.load(slots + rows, rows < count, -1).to(tl.int32)
    is_own = (rows < count) & (tl.maximum(theirs, 0) % tl.num_programs(2) == tl.program_id(2))
    return rows, is_own, tl.where(is_own & (theirs >= 0), theirs, _NO_SLOT)


@triton.jit
def _next_slot(own_slots: Value, last: Value) -> Value:
    return tl.min(tl.where(own_slots > last, own_slots, _NO_SLOT))


@triton.jit
def _split_sums(
    x_rows: Value, is_row: Value, down_rows: Value, is_rank: Value, split: Value, INPUTS: constexpr, SPLIT: constexpr,
    TURN: constexpr,
) -> Value:  # fmt: skip
    sums = tl.zeros((_ROWS, down_rows.shape[0]), tl.float32)
    for turn in range(SPLIT // TURN):
        inputs = split * SPLIT + turn * TURN + tl.arange(0, TURN)[None, :]
        x = tl.load(x_rows[:, None] + inputs, is_row[:, None] & (inputs < INPUTS), 0.0)
        factor = tl.load(down_rows[:, None] + inputs, is_rank[:, None] & (inputs < INPUTS), 0.0)
        sums = tl.dot(x.to(factor.dtype), factor.T, sums, input_precision="ieee")
    return sums


@kernel
def _shrink(
    low: Value, x: Value, slots: Value, ranks: Value, down: Value, count: Count, STRIDE: constexpr,
    SEGMENT_STRIDE: constexpr, SEGMENTS: constexpr, MAX_RANK: constexpr, INPUTS: constexpr, SPLIT: constexpr,
    PARTS: constexpr, RANKS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """`low` is `[rows, PARTS, SEGMENTS, MAX_RANK]`. A part is one split's sums, or all splits' added in order."""
    SPLITS: constexpr = (INPUTS + SPLIT - 1) // SPLIT
    part, segment = tl.program_id(1) % PARTS, tl.program_id(1) // PARTS % SEGMENTS
    first_rank = tl.program_id(1) // (PARTS * SEGMENTS) * RANKS
    places = first_rank + tl.arange(0, RANKS)
    wait_for_inputs()
    rows, _, own_slots = _team_rows(slots, count)
    x_rows = x + rows * STRIDE + segment * SEGMENT_STRIDE
    cells = low + (((rows * PARTS + part) * SEGMENTS + segment) * MAX_RANK)[:, None] + places[None, :]
    slot = tl.min(own_slots)
    while slot < _NO_SLOT:
        entry = slot.to(tl.int64) * SEGMENTS + segment
        rank = tl.load(ranks + entry)
        if first_rank < rank:
            is_row, is_rank, down_rows = own_slots == slot, places < rank, down + (entry * MAX_RANK + places) * INPUTS
            sums = tl.zeros((_ROWS, RANKS), tl.float32)
            for later in range(SPLITS // PARTS):
                sums = added(_split_sums(x_rows, is_row, down_rows, is_rank, part + later, INPUTS, SPLIT, STEP), sums)
            tl.store(cells, sums, is_row[:, None] & is_rank[None, :])
        slot = _next_slot(own_slots, slot)


@kernel
def _look_up(
    low: Value, ids: Value, slots: Value, ranks: Value, down: Value, SEGMENTS: constexpr, MAX_RANK: constexpr,
    INPUTS: constexpr, RANKS: constexpr,
) -> None:  # fmt: skip
    """As `_shrink`, for one-hot rows."""
    wait_for_inputs()
    row, segment, places = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, RANKS)
    slot = tl.zeros((), tl.int64) if slots is None else tl.load(slots + row)
    if slot >= 0:
        entry = slot * SEGMENTS + segment
        is_rank = places < tl.load(ranks + entry)
        values = tl.load(down + (entry * MAX_RANK + places) * INPUTS + tl.load(ids + row), is_rank)
        tl.store(low + (row * SEGMENTS + segment) * MAX_RANK + places, values.to(tl.float32), is_rank)


def _teams(programs: int, num_slots: int) -> int:
    return min(cdiv(_RESIDENT, max(programs, 1)), num_slots, _ROWS.value)


def _low_rank(x: Tensor, slots: Tensor | None, ranks: Tensor, down: Tensor) -> Tensor:
    """Each row's product with its `down`. The splits of its inputs follow from their number alone."""
    rows, (num_slots, segments, max_rank, inputs) = len(x), down.shape
    if not x.is_floating_point():
        low = down.new_empty(rows, 1, segments, max_rank, dtype=torch.float32)
        launch(_look_up, (rows, segments), low, x, slots, ranks, down, *down.shape[1:], lanes(max_rank), num_warps=1)
        return low
    step, rank_tile = min(256 // down.itemsize, lanes(inputs)), min(lanes(max_rank), 32)
    split = cdiv(min(max(cdiv(inputs, _MOST_SPLITS), _LEAST_SPLIT), inputs), step) * step
    row_tiles, others = cdiv(rows, _ROWS.value), segments * cdiv(max_rank, rank_tile)
    parts = cdiv(inputs, split) if row_tiles * others < _FULL_CHIP else 1
    low = down.new_empty(rows, parts, segments, max_rank, dtype=torch.float32)
    grid = row_tiles, others * parts, _teams(row_tiles * others * parts, num_slots)
    sizes = stride(x), 0 if x.shape[1] == inputs else inputs, *down.shape[1:], split, parts, rank_tile, step
    launch(
        _shrink, grid, low, x, slots, ranks, down, rows, *sizes, num_warps=2, num_stages=4, maxnreg=_SHRINKING_REGISTERS
    )
    return low


@triton.jit
def _segment_of(starts: Value, column: Value, SEGMENTS: constexpr, LANES: constexpr) -> Value:
    later = 1 + tl.arange(0, LANES)
    return tl.sum((tl.load(starts + later, later < SEGMENTS, 2**30) <= column).to(tl.int32))


@triton.jit
def _expanded(
    low_rows: Value, is_row: Value, up_columns: Value, is_column: Value, rank: Value, OUTPUTS: constexpr,
    PARTS: constexpr, PART_STRIDE: constexpr,
) -> Value:  # fmt: skip
    sums = tl.zeros((_ROWS, up_columns.shape[0]), tl.float32)
    for first in range(0, rank, _RANKS):
        places = first + tl.arange(0, _RANKS)
        is_rank = places < rank
        low = load_sum(low_rows[:, None] + places[None, :], is_row[:, None] & is_rank[None, :], PARTS, PART_STRIDE)
        cells = up_columns[None, :] + places.to(tl.int64)[:, None] * OUTPUTS
        factor = tl.load(cells, is_rank[:, None] & is_column[None, :], 0.0)
        sums = tl.dot(low.to(factor.dtype), factor, sums, input_precision="ieee")
    return sums


@triton.jit
def _adapted(
    y: Value, low_rows: Value, own_slots: Value, tables: Value, OFFSET: constexpr, WIDTH: constexpr,
    OUTPUTS: constexpr, SEGMENTS: constexpr, SEGMENT_LANES: constexpr, MAX_RANK: constexpr, PARTS: constexpr,
) -> Value:  # fmt: skip
    """`y` is this program's tile of the `WIDTH` columns from `OFFSET` on. It may reach into several segments."""
    bias, starts, ranks, up, has_gains, gains = tables
    first_column = OFFSET + tl.program_id(1) * y.shape[1]
    columns = first_column + tl.arange(0, y.shape[1])
    is_column = columns < OFFSET + WIDTH
    first_segment = _segment_of(starts, first_column, SEGMENTS, SEGMENT_LANES)
    last_segment = _segment_of(
        starts, tl.minimum(first_column + y.shape[1], OFFSET + WIDTH) - 1, SEGMENTS, SEGMENT_LANES
    )
    slot = tl.min(own_slots)
    while slot < _NO_SLOT:
        is_row, entry = own_slots == slot, slot.to(tl.int64)
        up_columns = up + entry * MAX_RANK * OUTPUTS + columns
        for segment in range(first_segment, last_segment + 1):
            rank = tl.load(ranks + entry * SEGMENTS + segment).to(tl.int32)
            is_in_segment = (columns >= tl.load(starts + segment)) & (columns < tl.load(starts + segment + 1))
            of_segment = low_rows + segment * MAX_RANK
            sums = _expanded(of_segment, is_row, up_columns, is_column, rank, OUTPUTS, PARTS, SEGMENTS * MAX_RANK)
            y = tl.where(is_row[:, None] & (is_in_segment & (rank > 0))[None, :], added(sums, y), y)
        if tl.load(has_gains + entry) != 0:
            gain = tl.load(gains + entry * OUTPUTS + columns, is_column, 1.0)
            scaled = y * gain[None, :]
            if bias is not None:
                scaled += (tl.load(bias + columns, is_column, 0.0) * (1 - gain))[None, :]
            y = tl.where(is_row[:, None], scaled, y)
        slot = _next_slot(own_slots, slot)
    return y


@kernel
def _expand(
    out: Value, y: Value, low: Value, slots: Value, bias: Value, starts: Value, ranks: Value, up: Value,
    has_gains: Value, gains: Value, count: Count, STRIDE: constexpr, Y_PARTS: constexpr, Y_PART_STRIDE: constexpr,
    WIDTH: constexpr, GATED: constexpr, ACTIVATION: constexpr, PARTS: constexpr, SEGMENTS: constexpr,
    MAX_RANK: constexpr, SEGMENT_LANES: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Only `low` comes from the kernel before."""
    OUTPUTS: constexpr = 2 * WIDTH if GATED else WIDTH
    rows, is_own, own_slots = _team_rows(slots, count)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    cells, is_inside = y + rows[:, None] * STRIDE + columns, is_own[:, None] & (columns < WIDTH)
    result = load_sum(cells, is_inside, Y_PARTS, Y_PART_STRIDE)
    wait_for_inputs()
    low_rows, tables = low + rows * (PARTS * SEGMENTS * MAX_RANK), (bias, starts, ranks, up, has_gains, gains)
    result = _adapted(result, low_rows, own_slots, tables, 0, WIDTH, OUTPUTS, SEGMENTS, SEGMENT_LANES, MAX_RANK, PARTS)
    result = apply(result, ACTIVATION)
    if GATED:
        ups = load_sum(cells + WIDTH, is_inside, Y_PARTS, Y_PART_STRIDE)
        result *= _adapted(
            ups, low_rows, own_slots, tables, WIDTH, WIDTH, OUTPUTS, SEGMENTS, SEGMENT_LANES, MAX_RANK, PARTS
        )
    tl.store(out + rows[:, None] * WIDTH + columns, result, is_inside)


@implements(ops.add_lora)
def add_lora(
    y: Tensor, x: Tensor, slots: Tensor | None, bias: Tensor | None, gated: bool, activation: str, starts: Tensor,
    ranks: Tensor, down: Tensor, up: Tensor, has_gains: Tensor, gains: Tensor, *, dtype: torch.dtype = torch.float32,
) -> Tensor:  # fmt: skip
    """`x` and its product with `down` are rounded to the tables' type. `y` may come in parts, or in 16 bits."""
    if not all(table.is_contiguous() for table in (ranks, down, up, gains)):
        raise ValueError("a GPU kernel needs the adapters' tables to be contiguous")
    low, rows, width = _low_rank(x, slots, ranks, down), len(y), y.shape[1] // (1 + gated)
    out, columns = y.new_empty(rows, width, dtype=dtype), min(lanes(width), 128)
    tiles = cdiv(rows, _ROWS.value), cdiv(width, columns)
    tensors = out, y, low, slots, bias, starts, ranks, up, has_gains, gains
    sizes = *Parts.of(y), width, gated, activation, *low.shape[1:], lanes(low.shape[2], 1), columns
    grid = *tiles, _teams(math.prod(tiles), len(down))
    launch(_expand, grid, *tensors, rows, *sizes, num_stages=1, maxnreg=_EXPANDING_REGISTERS)
    return out
