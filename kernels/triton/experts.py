"""Products with the experts that each row has chosen. `routes` says how their slots are found, without the host."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels import ops
from autodeploy.kernels.ops.gpu_matrix import Matrix
from autodeploy.kernels.ops.operand import Operand
from autodeploy.kernels.triton import libraries
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.launch import Count, Value, cdiv, implements, kernel, lanes, launch, stride
from autodeploy.kernels.triton.pointwise import added
from autodeploy.kernels.triton.product import gates_and_ups, launch_options, paired_columns, whole_sums
from autodeploy.kernels.triton.regions.tails import tail_function
from autodeploy.kernels.triton.rounding import rounded
from autodeploy.kernels.triton.routes import Choices, count_tiles, find_tile, group_of, slots_at, sorted_routes, way_for
from autodeploy.kernels.triton.tiles import Tile, tile_for
from triton.language import constexpr

_COPIED_AT_ONCE = 2048


class _Inputs(NamedTuple):
    """Where the slots' inputs lie."""

    row_stride: int
    slot_stride: int  # 0 if a row's slots share one.
    width: int

    @classmethod
    def of(cls, x: Tensor, inputs: int) -> "_Inputs":
        return cls(stride(x), inputs * (x.shape[1] > inputs), inputs)


class _Results(NamedTuple):
    """A slot's column `c` comes from the expert's output `first + c * step`, and if `paired`, also `second`'s."""

    outputs: int  # An expert's.
    width: int
    paired: bool
    first: int
    second: int
    step: int
    fills_strays: bool  # Whether a slot that names no expert is given NaN, or is left as it is.


@triton.jit
def _input_rows(x: Value, slots: Value, X: constexpr, CHOICES: constexpr) -> Value:
    return x + (slots // CHOICES.slots).to(tl.int64) * X.row_stride + slots % CHOICES.slots * X.slot_stride


@kernel
def _skip_zeros(
    out: Value, needed: Value, x: Value, chosen: Value, bias: Value, X: constexpr, CHOICES: constexpr,
    WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Copies each choice to `needed`. A slot that needs no weights gets -1 there, and its result."""
    wait_for_inputs()
    slot, at = tl.program_id(0), tl.arange(0, BLOCK)
    expert = group_of(chosen, slot, tl.num_programs(0), CHOICES)
    inputs = tl.load(_input_rows(x, slot, X, CHOICES) + at, at < X.width, 0.0).to(tl.float32)
    is_valid = expert < CHOICES.experts
    is_needed = is_valid & (tl.max((inputs != 0).to(tl.int32)) > 0)
    tl.store(needed + slot, tl.where(is_needed, expert, -1))
    if not is_needed:
        result = tl.zeros((BLOCK,), tl.float32)
        if bias is not None:
            result = tl.load(bias + expert * WIDTH + at, is_valid & (at < WIDTH))
        tl.store(out + slot.to(tl.int64) * WIDTH + at, tl.where(is_valid, result, float("nan")), at < WIDTH)


@triton.jit
def _with_bias(sums: Value, bias: Value, group: Value, outputs: Value, RESULTS: constexpr, CHOICES: constexpr) -> Value:
    is_expert = group < CHOICES.experts
    if bias is not None:
        sums = added(sums, tl.load(bias + group * RESULTS.outputs + outputs, is_expert, 0.0))
    return tl.where(is_expert, sums, float("nan"))


@kernel
def _experts(
    out: Value, x: Value, weight: Value, bias: Value, chosen: Value, routes: Value, count: Count, X: constexpr,
    CHOICES: constexpr, RESULTS: constexpr, TAIL: constexpr, WAY: constexpr, STACKED: constexpr, STORED: constexpr,
    ROWS: constexpr, OUTPUTS: constexpr, TURN: constexpr, STAGES: constexpr, LEFT: constexpr, ROUNDS: constexpr,
    INPUTS: constexpr, LAYOUT: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """An expert has `STACKED` of the `STORED` outputs. Neighbouring programs take the same slots."""
    COLUMNS: constexpr = OUTPUTS // 2 if RESULTS.paired else OUTPUTS
    PIECES: constexpr = (RESULTS.width + COLUMNS - 1) // COLUMNS
    wait_for_inputs()
    tile, first_column = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES * COLUMNS
    is_tile, group, slots, is_slot = find_tile(chosen, routes, tile, count, WAY, ROWS, CHOICES)
    if not RESULTS.fills_strays:
        is_tile &= group < CHOICES.experts
    if not is_tile:
        return
    outputs = first_column + tl.arange(0, OUTPUTS)
    if RESULTS.paired:
        columns, is_second = paired_columns(tl.arange(0, OUTPUTS))
        outputs = (first_column + columns) * RESULTS.step + RESULTS.first + is_second * (RESULTS.second - RESULTS.first)
    if RESULTS.width % COLUMNS != 0:
        outputs = tl.minimum(outputs, RESULTS.outputs - 1)
    stored = tl.minimum(group, CHOICES.experts - 1) * STACKED + outputs
    x_rows = _input_rows(x, slots, X, CHOICES)
    sums = whole_sums(x_rows, is_slot, weight, stored, X.width, STORED, INPUTS, TURN, STAGES, LEFT, ROUNDS, LAYOUT, PTX)
    result = _with_bias(sums, bias, group, outputs[:, None], RESULTS, CHOICES)
    if RESULTS.paired:
        firsts, seconds = gates_and_ups(result)
        result = TAIL(firsts, seconds)
    elif TAIL is not None:
        result = TAIL(result, result)
    columns = (first_column + tl.arange(0, COLUMNS))[:, None]
    cells = out + slots.to(tl.int64)[None, :] * RESULTS.width + columns
    tl.store(cells, result, is_slot[None, :] & (columns < RESULTS.width))


@kernel
def _gather(out: Value, x: Value, routes: Value, X: constexpr, CHOICES: constexpr, BLOCK: constexpr) -> None:
    """Puts the inputs in the order of their experts."""
    wait_for_inputs()
    place, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inputs = tl.load(_input_rows(x, slots_at(routes, place, True, CHOICES), X, CHOICES) + at, at < X.width)
    tl.store(out + place.to(tl.int64) * X.width + at, inputs, at < X.width)


@kernel
def _scatter(
    out: Value, sums: Value, bias: Value, chosen: Value, routes: Value, STRIDE: constexpr, CHOICES: constexpr,
    RESULTS: constexpr, TAIL: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Finishes a library's sums, and takes them back to their slots."""
    wait_for_inputs()
    place, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = slots_at(routes, place, True, CHOICES)
    group = group_of(chosen, slot, tl.num_programs(0), CHOICES)
    sums += place.to(tl.int64) * STRIDE
    outputs = (at if RESULTS.width % BLOCK == 0 else tl.minimum(at, RESULTS.width - 1)) * RESULTS.step
    firsts = outputs + RESULTS.first
    result = _with_bias(tl.load(sums + firsts).to(tl.float32), bias, group, firsts, RESULTS, CHOICES)
    other = result
    if RESULTS.paired:
        seconds = outputs + RESULTS.second
        other = _with_bias(tl.load(sums + seconds).to(tl.float32), bias, group, seconds, RESULTS, CHOICES)
    if TAIL is not None:
        result = TAIL(result, other)
    is_stored = at < RESULTS.width
    if not RESULTS.fills_strays:
        is_stored &= group < CHOICES.experts
    tl.store(out + slot.to(tl.int64) * RESULTS.width + at, result, is_stored)


def _rounded_inputs(x: Tensor, slots: int, inputs: int, operand: Operand) -> tuple[Tensor, _Inputs]:
    """In FP8, each slot's input has its own scales."""
    if not operand.is_fp8:
        x = rounded(x, operand)
        return x, _Inputs.of(x, inputs)
    is_shared = x.shape[1] == inputs
    x = rounded(x.reshape(-1, inputs), operand)
    return x, _Inputs(stride(x) * (1 if is_shared else slots), 0 if is_shared else stride(x), x.shape[1])


def _without_zeros(out: Tensor, x: Tensor, chosen: Tensor, bias: Tensor | None, experts: int, inputs: int) -> Tensor:
    """The choices that still need their weights."""
    needed, width = chosen.new_empty(len(x), chosen.shape[-1]), out.shape[1]
    layouts = _Inputs.of(x, inputs), Choices.of(chosen, experts)
    launch(_skip_zeros, (len(out),), out, needed, x, chosen, bias, *layouts, width, lanes(max(inputs, width)))
    return needed


def rows_for_an_expert(rows: int, slots: int, experts: int) -> int:
    """What its tile is chosen for: twice its share."""
    return min(2 * rows * slots // experts + 1, rows)


@implements(ops.packed_expert_linear)
def packed_expert_linear(
    x: Tensor, chosen: Tensor, weight: Tensor, weight_format: str, experts: int, width: int, inputs: int,
    bias: Tensor | None, *, skips_zeros: bool = True, routes: Tensor | None = None, tail: str | None = None,
    pairs: Sequence[int] | None = None, dtype: torch.dtype = torch.float32, tile: Tile | None = None,
    by_library: bool = False,
) -> Tensor:  # fmt: skip
    """`tile` or `by_library` overrule what the start-up check has chosen. The other keywords are the fused form's."""
    if skips_zeros and (tail or routes is not None):
        raise ValueError("a product that skips zeros takes neither a tail nor routes")
    matrix = Matrix.of(weight, weight_format, experts)
    rows, slots = len(x), chosen.shape[-1]
    count = rows * slots
    first, second, step = pairs or (0, 0, 1)
    results = _Results(width, width // 2 if pairs else width, bool(pairs), first, second, step, not skips_zeros)
    out = x.new_empty(count, results.width, dtype=dtype)
    if skips_zeros:
        chosen = _without_zeros(out, x, chosen, bias, experts, inputs)
    x, layout = _rounded_inputs(x, slots, inputs, Operand.of(matrix.layout))
    choices, way, function = Choices.of(chosen, experts), way_for(chosen), tail_function(tail)

    by_library = by_library or (tile is None and libraries.was_chosen(x.device, matrix, matrix.sums_dtype(), count))
    if not by_library and way != "sorted":
        routes = None
    elif routes is None or not len(routes):
        routes = sorted_routes(chosen, count, experts)
    if by_library:
        assert routes is not None
        in_order, block = x.new_empty(count, inputs), min(lanes(inputs), _COPIED_AT_ONCE)
        launch(_gather, (count, cdiv(inputs, block)), in_order, x, routes, layout, choices, block)
        sums = libraries.grouped_sums(in_order, weight, matrix, routes[:experts])
        block = min(lanes(results.width), _COPIED_AT_ONCE)
        constants = stride(sums), choices, results, function, block
        launch(_scatter, (count, cdiv(results.width, block)), out, sums, bias, chosen, routes, *constants)
    else:
        tile = tile or tile_for(x.device, matrix, rows_for_an_expert(rows, slots, experts))
        programs = count_tiles(way, rows, tile.rows, choices) * cdiv(results.width, tile.outputs // (1 + bool(pairs)))
        shapes = layout, choices, results, function, way, matrix.outputs, len(weight)
        options = launch_options(x.device, matrix, tile)
        launch(_experts, (programs,), out, x, weight, bias, chosen, routes, count, *shapes, **options)
    return out.view(rows, slots * results.width)
