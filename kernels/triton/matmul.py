"""Products with dense matrices: their bias, activation, gate and tail, and the adding of their splits."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels import ops
from autodeploy.kernels.ops.gpu_matrix import Matrix
from autodeploy.kernels.ops.operand import Operand
from autodeploy.kernels.triton import libraries
from autodeploy.kernels.triton.decode import PANEL
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.launch import Count, Value, cdiv, implements, kernel, lanes, launch, stride
from autodeploy.kernels.triton.parts import Parts, load_sum
from autodeploy.kernels.triton.pointwise import added, apply
from autodeploy.kernels.triton.product import (
    coded_sums,
    gates_and_ups,
    launch_options,
    paired_columns,
    prefetch_weights,
    whole_sums,
)
from autodeploy.kernels.triton.regions.tails import tail_function
from autodeploy.kernels.triton.rounding import rounded
from autodeploy.kernels.triton.tiles import Tile, grid, tile_for
from triton.language import constexpr


@triton.jit
def _bias_of(bias: Value, outputs: Value, WIDTH: constexpr, GATED: constexpr) -> Value:
    """For the matrix's own outputs, among which panels of gates and ups take turns."""
    columns, places = outputs, outputs
    if GATED:
        columns, is_up = paired_columns(outputs)
        places = columns + is_up * WIDTH
    return tl.load(bias + places, columns < WIDTH, 0.0)


@triton.jit
def _store(
    out: Value, result: Value, operand: Value, rows: Value, columns: Value, is_inside: Value, WIDTH: constexpr,
    TAIL: constexpr, OPERAND_STRIDE: constexpr,
) -> None:  # fmt: skip
    if operand is not None:
        result = TAIL(result, tl.load(operand + rows * OPERAND_STRIDE + columns, is_inside, 0.0))
    elif TAIL is not None:
        result = TAIL(result, result)
    tl.store(out + rows * WIDTH + columns, result, is_inside)


@kernel
def _linear(
    out: Value, x: Value, weight: Value, bias: Value, operand: Value, count: Count, TAIL: constexpr,
    OPERAND_STRIDE: constexpr, STRIDE: constexpr, X_WIDTH: constexpr, WIDTH: constexpr, GATED: constexpr,
    ACTIVATION: constexpr, STORED: constexpr, SPLIT: constexpr, APART: constexpr, ROWS: constexpr, OUTPUTS: constexpr,
    TURN: constexpr, STAGES: constexpr, LEFT: constexpr, ROUNDS: constexpr, INPUTS: constexpr, LAYOUT: constexpr,
    PTX: constexpr,
) -> None:  # fmt: skip
    """With `APART`, a program stores the sums of one split. Either way, the bias is added to those of the first."""
    SPLITS: constexpr = (INPUTS + SPLIT - 1) // SPLIT
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    wanted = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    outputs = wanted if STORED % OUTPUTS == 0 else tl.minimum(wanted, STORED - 1)
    split = tl.program_id(2)
    if ROWS == 16:
        prefetch_weights(weight, outputs, split * SPLIT, INPUTS, LAYOUT, PTX)
    wait_for_inputs()
    x_rows, is_row = x + rows * STRIDE, rows < count
    if APART:
        length = SPLIT if INPUTS % SPLIT == 0 else tl.minimum(SPLIT, INPUTS - split * SPLIT)
        sums = coded_sums(
            None, x_rows, is_row, weight, outputs, split * SPLIT, length, X_WIDTH, INPUTS, SPLIT, TURN, LAYOUT, PTX
        )
        if bias is not None:
            sums = added(sums, tl.where(split == 0, _bias_of(bias, outputs, WIDTH, GATED), 0.0)[:, None])
        cells = out + ((rows * SPLITS + split) * STORED)[None, :] + wanted[:, None]
        tl.store(cells, sums, is_row[None, :] & (wanted < STORED)[:, None])
    else:
        if SPLITS > 1:
            sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
            if bias is not None:
                sums += _bias_of(bias, outputs, WIDTH, GATED)[:, None]
            sums = coded_sums(
                sums, x_rows, is_row, weight, outputs, 0, INPUTS, X_WIDTH, INPUTS, SPLIT, TURN, LAYOUT, PTX
            )
        else:
            sums = whole_sums(
                x_rows, is_row, weight, outputs, X_WIDTH, STORED, INPUTS, TURN, STAGES, LEFT, ROUNDS, LAYOUT, PTX
            )
            if bias is not None:
                sums = added(sums, _bias_of(bias, outputs, WIDTH, GATED)[:, None])
        if GATED:
            gates, ups = gates_and_ups(sums)
            result = apply(gates, ACTIVATION) * ups
        else:
            result = apply(sums, ACTIVATION)
        columns = (tl.program_id(1) * result.shape[0] + tl.arange(0, result.shape[0]))[:, None]
        is_inside = is_row[None, :] & (columns < WIDTH)
        _store(out, result, operand, rows[None, :], columns, is_inside, WIDTH, TAIL, OPERAND_STRIDE)


@kernel
def _finish(
    out: Value, sums: Value, bias: Value, operand: Value, TAIL: constexpr, OPERAND_STRIDE: constexpr, STRIDE: constexpr,
    PARTS: constexpr, PART_STRIDE: constexpr, WIDTH: constexpr, GATED: constexpr, ACTIVATION: constexpr,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """Ends a product whose sums a library has made, or several programs."""
    wait_for_inputs()
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    outputs = columns
    if GATED:
        outputs = tl.max_contiguous(tl.multiple_of(columns // PANEL * (2 * PANEL) + columns % PANEL, PANEL), PANEL)
    is_inside = columns < WIDTH
    result = load_sum(sums + row * STRIDE + outputs, is_inside, PARTS, PART_STRIDE)
    if bias is not None:
        result += tl.load(bias + columns, is_inside)
    result = apply(result, ACTIVATION)
    if GATED:
        ups = load_sum(sums + row * STRIDE + PANEL + outputs, is_inside, PARTS, PART_STRIDE)
        if bias is not None:
            ups += tl.load(bias + WIDTH + columns, is_inside)
        result *= ups
    _store(out, result, operand, row, columns, is_inside, WIDTH, TAIL, OPERAND_STRIDE)


@implements(ops.packed_linear)
def packed_linear(
    x: Tensor, weight: Tensor, weight_format: str, width: int, gated: bool, bias: Tensor | None, activation: str,
    *, dtype: torch.dtype = torch.float32, in_parts: bool = False, tail: str | None = None,
    operand: Tensor | None = None, feeds_gate: bool = False, tile: Tile | None = None, by_library: bool = False,
) -> Tensor:  # fmt: skip
    """`x` may already be rounded to the matrix's `Operand`.

    `tile` or `by_library` overrule what the start-up check has chosen. The other keywords are the fused form's.
    """
    matrix = Matrix.of(weight, weight_format)
    x = rounded(x, Operand.of(matrix.layout))
    rows = len(x)
    of_the_tail = tail_function(tail), 0 if operand is None else stride(operand)

    def result() -> Tensor:
        return x.new_empty(rows, width, dtype=dtype)

    def run(out: Tensor, tile: Tile) -> Tensor:
        sizes = stride(x), x.shape[1], width, gated, activation, matrix.outputs, matrix.split_inputs
        options = launch_options(x.device, matrix, tile, gated=gated or feeds_gate)
        tensors = out, x, weight, bias, operand
        launch(_linear, grid(matrix, tile, rows), *tensors, rows, *of_the_tail, *sizes, tile.shares_splits, **options)
        return out

    wanted = matrix.sums_dtype(gated=gated or feeds_gate)
    if by_library or (tile is None and libraries.is_chosen(x, matrix, wanted)):
        sums = libraries.dense_sums(x, weight, matrix, wanted)[..., None]
    elif (tile := tile or tile_for(x.device, matrix, rows)).shares_splits:
        sums = run(x.new_empty(rows, matrix.splits, matrix.outputs, dtype=torch.float32), tile).mT
        bias = None
    else:
        return run(result(), tile)[..., None] if in_parts else run(result(), tile)

    if not gated and bias is None and activation == "none" and tail is None:
        if in_parts:
            return sums[:, :width]
        if sums.shape[1:] == (width, 1) and sums.dtype == dtype:
            return sums[..., 0]
    out, block = result(), min(lanes(width), 1024)
    sizes = *of_the_tail, *Parts.of(sums), width, gated, activation, block
    launch(_finish, (rows, cdiv(width, block)), out, sums, bias, operand, *sizes)
    return out[..., None] if in_parts else out
