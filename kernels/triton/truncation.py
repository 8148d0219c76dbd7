"""Min-p, top-k and top-p, with each row spread over the chip.

The upper half of a threshold's bits is found four at a time. In each step a program weighs one block of a row against
the 16 candidates, and adds its sums to the row's as integers, which no order of programs can change. Every candidate
is summed in the same order, so a higher one never weighs more. The few entries that share those bits are then
gathered, and one program settles the rest. Where top-p follows top-k, it does so among all that top-k may keep.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels.triton import tables as t
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.launch import Count, Value, kernel, lanes, launch
from autodeploy.kernels.triton.ranking import INF, is_finite, ordered, unordered, value_of
from autodeploy.kernels.triton.tables import described
from autodeploy.kernels.triton.vocabulary import (
    UNIT,
    Blocks,
    block_columns,
    block_table,
    load_block,
    row_key,
    this_block,
    this_row,
)
from triton.language import constexpr

_DIGIT = constexpr(4)
_CANDIDATES = constexpr(16)
_STEPS = constexpr(4)
_TOTALS = constexpr(_STEPS.value * _CANDIDATES.value)  # Of one row.
_OPEN_BITS = constexpr(2 ** (32 - _STEPS.value * _DIGIT.value) - 1)  # Those that the steps leave.
_LEAST, _MOST = constexpr(-(2**31)), constexpr(2**31 - 1)
_WEIGHED_AT_ONCE = constexpr(512)
_MOST_GATHERED = 16384  # A row with more is read whole, which gives the same threshold slowly.
_MOST_TALLIED = 1024  # At once.


@kernel
def _begin(best: Value, totals: Value, counts: Value, logits: Value, BLOCKS: constexpr) -> None:
    wait_for_inputs()
    tl.store(best + this_block(BLOCKS), tl.max(load_block(logits, BLOCKS.width, BLOCKS)[1]))
    if tl.program_id(1) == 0:
        tl.store(totals + this_row() * _TOTALS + tl.arange(0, _TOTALS), 0)
        tl.store(counts + this_row(), 0)


@triton.jit
def _limits(
    best: Value, rows: Value, settings: Value, factors: Value, BLOCKS: constexpr
) -> tuple[Value, Value, Value, Value, Value]:
    """This row's peak and temperature, then min-p's floor, top-k and top-p, which are -inf, 0 and 1 if unused."""
    _, setting, numbers, temperature = described(rows, settings, factors, this_row())
    peak, top_k = value_of(row_key(best, BLOCKS)), tl.load(setting + t.TOP_K)
    floor = tl.minimum(peak + temperature * tl.log(tl.load(numbers + t.MIN_P)), peak)
    is_cut = (temperature > 0) & is_finite(peak)
    top_k = tl.where(is_cut & (top_k > 0) & (top_k < BLOCKS.width), top_k, 0)
    return peak, temperature, tl.where(is_cut, floor, -INF), top_k, tl.where(is_cut, tl.load(numbers + t.TOP_P), 1.0)


@triton.jit
def _shift(step: Value) -> Value:
    """The place of the digit that a step settles."""
    return 32 - (step + 1) * _DIGIT


@triton.jit
def _reaches(held: Value, wanted: Value) -> Value:
    return (held.to(tl.float32) >= wanted) & (held > 0)


@triton.jit
def _found(totals: Value, done: Value, top_k: Value, top_p: Value) -> tuple[Value, Value, Value]:
    """The lowest threshold that `done` steps leave, ordered; the weight above the highest; and the weight wanted."""
    steps, digits = tl.arange(0, _STEPS), tl.arange(0, _CANDIDATES)[None, :]
    held = tl.load(totals + this_row() * _TOTALS + steps[:, None] * _CANDIDATES + digits, steps[:, None] < done, 0)
    wanted = tl.where(top_k > 0, top_k.to(tl.float32) * UNIT, top_p * tl.max(held).to(tl.float32))
    chosen = tl.max(tl.where(_reaches(held, wanted), digits, 0), 1)
    lowest = (tl.sum(chosen.to(tl.int64) << _shift(steps)) + _LEAST).to(tl.int32)
    return lowest, tl.max(tl.where(digits > chosen[:, None], held, 0)), wanted


@triton.jit
def _is_left(values: Value, floor: Value) -> Value:
    return (values >= floor) & (values > -INF)


@triton.jit
def _weights(values: Value, peak: Value, temperature: Value, is_counted: Value) -> Value:
    return tl.where(is_counted, 1.0, tl.exp((values - peak) / temperature))


@triton.jit
def _block_reaches(best: Value, lowest: Value, floor: Value, BLOCKS: constexpr) -> Value:
    peak = value_of(tl.load(best + this_block(BLOCKS)))
    return _is_left(peak, floor) & (ordered(peak) >= lowest)


@kernel
def _weigh(
    best: Value, totals: Value, logits: Value, rows: Value, settings: Value, factors: Value, step: Count,
    BLOCKS: constexpr,
) -> None:  # fmt: skip
    """It counts entries for top-k, and weighs them for top-p alone."""
    wait_for_inputs()
    peak, temperature, floor, top_k, top_p = _limits(best, rows, settings, factors, BLOCKS)
    if (top_k > 0) | (top_p < 1):
        lowest = _found(totals, step, top_k, top_p)[0]
        if _block_reaches(best, lowest, floor, BLOCKS):
            digits = tl.arange(0, _CANDIDATES)
            candidates = (lowest + (digits.to(tl.int64) << _shift(step))).to(tl.int32)
            SIZE: constexpr = BLOCKS.size
            LANES: constexpr = min(SIZE, _WEIGHED_AT_ONCE)
            held = tl.zeros((_CANDIDATES, LANES), tl.float32)
            for start in tl.static_range(0, SIZE, LANES):
                at = tl.program_id(1) * SIZE + start + tl.arange(0, LANES)[None, :]
                values = tl.load(logits + this_row() * BLOCKS.width + at, at < BLOCKS.width, -INF)
                weights = tl.where(_is_left(values, floor), _weights(values, peak, temperature, top_k > 0), 0.0)
                held += tl.where(ordered(values) >= candidates[:, None], weights, 0.0)
            cells = totals + this_row() * _TOTALS + step * _CANDIDATES + digits
            tl.atomic_add(cells, (tl.sum(held, 1) * UNIT).to(tl.int64), sem="relaxed")


@triton.jit
def _highest_gathered(lowest: Value, top_k: Value, top_p: Value) -> Value:
    return tl.where((top_k > 0) & (top_p < 1), _MOST, lowest + _OPEN_BITS)


@kernel
def _gather(
    gathered: Value, counts: Value, best: Value, totals: Value, logits: Value, rows: Value, settings: Value,
    factors: Value, ROOM: constexpr, BLOCKS: constexpr,
) -> None:  # fmt: skip
    """In no fixed order."""
    wait_for_inputs()
    _, _, floor, top_k, top_p = _limits(best, rows, settings, factors, BLOCKS)
    if (top_k > 0) | (top_p < 1):
        lowest = _found(totals, _STEPS, top_k, top_p)[0]
        if _block_reaches(best, lowest, floor, BLOCKS):
            values = load_block(logits, BLOCKS.width, BLOCKS)[0]
            is_taken = (ordered(values) >= lowest) & (ordered(values) <= _highest_gathered(lowest, top_k, top_p))
            is_taken &= _is_left(values, floor)
            first = tl.atomic_add(counts + this_row(), tl.sum(is_taken.to(tl.int32)), sem="relaxed")
            places = first + tl.cumsum(is_taken.to(tl.int32), 0) - 1
            tl.store(gathered + this_row() * ROOM + places, values, is_taken & (places < ROOM))


@triton.jit
def _tally(entries: Value, threshold: Value, is_counted: Value, LANES: constexpr) -> tuple[Value, Value, Value]:
    """The weight of the entries that reach a threshold, the lowest of those, and the highest of the others.

    `entries` says where they lie and how many they are, bounds those that count, and gives what weighs them.
    """
    source, count, highest, floor, peak, temperature = entries
    held = tl.zeros((LANES,), tl.int64)
    next_up, next_down = tl.full((LANES,), _MOST, tl.int32), tl.full((LANES,), _LEAST, tl.int32)
    for start in range(0, count, LANES):
        at = start + tl.arange(0, LANES)
        values = tl.load(source + at, at < count, -INF)
        order = ordered(values)
        is_left = _is_left(values, floor) & (order <= highest)
        is_held = is_left & (order >= threshold)
        held += (tl.where(is_held, _weights(values, peak, temperature, is_counted), 0.0) * UNIT).to(tl.int64)
        next_up = tl.where(is_held, tl.minimum(next_up, order), next_up)
        next_down = tl.where(is_left & (order < threshold), tl.maximum(next_down, order), next_down)
    return tl.sum(held), tl.min(next_up), tl.max(next_down)


@triton.jit
def _bisected(
    entries: Value, low: Value, high: Value, above: Value, wanted: Value, is_counted: Value, LANES: constexpr
) -> Value:
    """The highest threshold from `low` to `high` that keeps enough. A bound that moves goes on to the next entry."""
    while low < high:
        middle = ((low.to(tl.int64) + high + 1) >> 1).to(tl.int32)
        held, next_up, next_down = _tally(entries, middle, is_counted, LANES)
        is_enough = _reaches(above + held, wanted)
        low, high = tl.where(is_enough, tl.minimum(next_up, high), low), tl.where(is_enough, high, next_down)
    return low


@triton.jit
def _raised(floor: Value, found: Value) -> Value:
    return tl.where(found > ordered(floor), unordered(found), floor)


@kernel
def _settle(
    floors: Value, gathered: Value, counts: Value, best: Value, totals: Value, logits: Value, rows: Value,
    settings: Value, factors: Value, ROOM: constexpr, LANES: constexpr, BLOCKS: constexpr,
) -> None:  # fmt: skip
    """Finds the least logit that a row keeps."""
    wait_for_inputs()
    peak, temperature, floor, top_k, top_p = _limits(best, rows, settings, factors, BLOCKS)
    if (top_k > 0) | (top_p < 1):
        source, count = gathered + this_row() * ROOM, tl.load(counts + this_row())
        if count > ROOM:
            source, count = logits + this_row() * BLOCKS.width, tl.full((), BLOCKS.width, tl.int32)
        lowest, above, wanted = _found(totals, _STEPS, top_k, top_p)
        highest, has_both = _highest_gathered(lowest, top_k, top_p), (top_k > 0) & (top_p < 1)
        entries = source, count, highest, floor, peak, temperature
        above = tl.where(has_both, 0, above)
        floor = _raised(floor, _bisected(entries, lowest, lowest + _OPEN_BITS, above, wanted, top_k > 0, LANES))
        if has_both:
            wanted = top_p * _tally(entries, ordered(floor), False, LANES)[0].to(tl.float32)
            floor = _raised(floor, _bisected(entries, ordered(floor), ordered(peak), above, wanted, False, LANES))
    tl.store(floors + this_row(), floor)


@kernel
def _cut(logits: Value, floors: Value, BLOCKS: constexpr) -> None:
    wait_for_inputs()
    floor, columns = tl.load(floors + this_row()), block_columns(BLOCKS)
    if floor > -INF:
        x = logits + this_row() * BLOCKS.width + columns
        tl.store(x, -INF, tl.load(x, columns < BLOCKS.width, INF) < floor)


def truncate(logits: Tensor, rows: Tensor, settings: Tensor, factors: Tensor) -> None:
    """In place, on contiguous logits."""
    count, blocks = len(logits), Blocks.of(logits)
    grid, room = (count, blocks.number), min(blocks.width, _MOST_GATHERED)
    best, totals = block_table(logits), logits.new_empty(count, _TOTALS.value, dtype=torch.int64)
    gathered, counts = logits.new_empty(count, room), logits.new_empty(count, dtype=torch.int32)
    launch(_begin, grid, best, totals, counts, logits, BLOCKS=blocks)
    tensors = best, totals, logits, rows, settings, factors
    for step in range(_STEPS.value):
        launch(_weigh, grid, *tensors, step, BLOCKS=blocks)
    launch(_gather, grid, gathered, counts, *tensors, room, BLOCKS=blocks)
    floors, tallied = logits.new_empty(count), min(lanes(room, 256), _MOST_TALLIED)
    launch(_settle, (count,), floors, gathered, counts, *tensors, room, tallied, BLOCKS=blocks, num_warps=8)
    launch(_cut, grid, logits, floors, BLOCKS=blocks)
