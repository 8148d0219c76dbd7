"""The loop of a product with packed weights, for dense matrices and for experts.

One float32 accumulator goes along the inputs in order. So no tile, row count or order of operands changes a bit, and
cuBLASLt gives the same ones while it does not split the inputs. The start-up check tests both.
"""

from typing import Any

import torch

import triton
import triton.language as tl
from autodeploy.kernels.ops.gpu_matrix import Matrix
from autodeploy.kernels.triton import features
from autodeploy.kernels.triton.decode import BLOCK, PANEL, at_full_size, decode, first_records
from autodeploy.kernels.triton.launch import Value
from autodeploy.kernels.triton.pointwise import added
from autodeploy.kernels.triton.ptx import drained, prefetch
from autodeploy.kernels.triton.tiles import Tile
from triton.language import constexpr, target_info

_LINE = constexpr(128)  # The bytes of a cache line.
_PREFETCHED = constexpr(32768)  # Bytes of a program's weights.


@triton.jit
def paired_columns(outputs: Value) -> tuple[Value, Value]:
    """Where panels of gates and of ups take turns: each output's column in the result, and 1 for an up."""
    return outputs // (2 * PANEL) * PANEL + outputs % PANEL, outputs // PANEL % 2


@triton.jit
def gates_and_ups(sums: Value) -> tuple[Value, Value]:
    """Of such `[outputs, rows]`."""
    HALF: constexpr = sums.shape[0] // 2
    ROWS: constexpr = sums.shape[1]
    gates, ups = tl.split(tl.permute(tl.reshape(sums, (HALF // PANEL, 2, PANEL, ROWS)), (0, 2, 3, 1)))
    return tl.reshape(gates, (HALF, ROWS)), tl.reshape(ups, (HALF, ROWS))


@triton.jit
def _activations(x_rows: Value, is_row: Value, start: Value, X_WIDTH: constexpr, TURN: constexpr) -> Value:
    inputs = start + tl.arange(0, TURN)[None, :]
    is_present = is_row[:, None]
    if X_WIDTH % TURN != 0:
        is_present &= inputs < X_WIDTH
    return tl.load(x_rows[:, None] + inputs, is_present, 0.0)


@triton.jit
def _float_sums(
    x_rows: Value, is_row: Value, weight: Value, outputs: Value, X_WIDTH: constexpr, INPUTS: constexpr,
    TURN: constexpr, LEFT: constexpr,
) -> Value:  # fmt: skip
    weight_rows = (weight + outputs.to(tl.int64) * INPUTS)[:, None]
    ROWS: constexpr = x_rows.shape[0]
    sums = tl.zeros((outputs.shape[0], ROWS) if LEFT else (ROWS, outputs.shape[0]), tl.float32)
    for turn in range((X_WIDTH + TURN - 1) // TURN):
        x = _activations(x_rows, is_row, turn * TURN, X_WIDTH, TURN)
        inputs = turn * TURN + tl.arange(0, TURN)[None, :]
        if INPUTS % TURN == 0:
            weights = tl.load(weight_rows + inputs)
        else:
            weights = tl.load(weight_rows + inputs, inputs < INPUTS, 0.0)
        if LEFT:
            sums = tl.dot(weights, x.T, sums, input_precision="ieee")
        else:
            sums = tl.dot(x, weights.T, sums, input_precision="ieee")
    return sums if LEFT else sums.T


@triton.jit
def fp8_scales(weight: Value, STORED: constexpr, INPUTS: constexpr) -> Value:
    return (weight + tl.full((), STORED, tl.int64) * INPUTS).to(tl.pointer_type(tl.float32))


@triton.jit
def _fp8_sums(
    x_rows: Value, is_row: Value, weight: Value, outputs: Value, STORED: constexpr, INPUTS: constexpr, TURN: constexpr,
    STAGES: constexpr, BY_BLOCK: constexpr,
) -> Value:  # fmt: skip
    """Hopper and Ada truncate their sums of FP8, so they move to float32 after each block, as in CUTLASS."""
    weight_rows = (weight + outputs.to(tl.int64) * INPUTS)[:, None]
    weight_scales = fp8_scales(weight, STORED, INPUTS) + outputs
    x_scales = (x_rows + INPUTS).to(tl.pointer_type(tl.float32))
    sums = tl.zeros((outputs.shape[0], x_rows.shape[0]), tl.float32)
    for turn in tl.range(INPUTS // TURN, num_stages=STAGES):  # Named here, the stages fetch the scales ahead too.
        x = _activations(x_rows, is_row, turn * TURN, INPUTS, TURN)
        weights = tl.load(weight_rows + turn * TURN + tl.arange(0, TURN)[None, :])
        if BY_BLOCK:
            scales = tl.load(weight_scales + turn * STORED)[:, None] * tl.load(x_scales + turn, is_row, 0.0)[None, :]
            sums = tl.fma(tl.dot(weights, x.T), scales, sums)
        elif target_info.cuda_capability_geq(9):
            sums = tl.dot(weights, x.T, sums, max_num_imprecise_acc=BLOCK)
        else:  # Triton ignores that keyword here, so a turn is one block.
            sums = added(tl.dot(weights, x.T), sums)
    if not BY_BLOCK:  # In the order of `torch._scaled_mm`.
        sums = sums * tl.load(weight_scales)[:, None] * tl.load(x_scales, is_row, 0.0)[None, :]
    return sums


@triton.jit
def coded_sums(
    total: Value, x_rows: Value, is_row: Value, weight: Value, outputs: Value, first: Value, count: Value,
    X_WIDTH: constexpr, INPUTS: constexpr, SPLIT: constexpr, TURN: constexpr, LAYOUT: constexpr, PTX: constexpr,
) -> Value:  # fmt: skip
    """Over `count` inputs from `first` on. A `total` is given the sums of each `SPLIT` inputs in turn."""
    firsts = first_records(weight, outputs, INPUTS, LAYOUT)
    sums = tl.zeros((outputs.shape[0], x_rows.shape[0]), tl.float32)
    for turn in range(count // TURN):
        start = first + turn * TURN
        x = _activations(x_rows, is_row, start, X_WIDTH, TURN)
        weights = decode(firsts, outputs, start // BLOCK, TURN // BLOCK, LAYOUT, PTX)
        sums = drained(tl.dot(weights, x.T, sums), PTX)
        if total is not None:  # noqa: SIM102 (one is known when compiling)
            if (start + TURN) % SPLIT == 0:
                total += at_full_size(sums, LAYOUT)
                sums = tl.zeros_like(sums)
    sums = at_full_size(sums, LAYOUT)
    if total is not None:
        sums = total + sums if INPUTS % SPLIT != 0 else total
    return sums


@triton.jit
def whole_sums(
    x_rows: Value, is_row: Value, weight: Value, outputs: Value, X_WIDTH: constexpr, STORED: constexpr,
    INPUTS: constexpr, TURN: constexpr, STAGES: constexpr, LEFT: constexpr, ROUNDS: constexpr, LAYOUT: constexpr,
    PTX: constexpr,
) -> Value:  # fmt: skip
    """`[outputs, rows]`, for a matrix of `STORED` x `INPUTS` that is not split, `TURN` inputs at a time."""
    if LAYOUT.kind == "floats":
        sums = _float_sums(x_rows, is_row, weight, outputs, X_WIDTH, INPUTS, TURN, LEFT)
    elif LAYOUT.kind == "fp8":
        sums = _fp8_sums(x_rows, is_row, weight, outputs, STORED, INPUTS, TURN, STAGES, LAYOUT.groups > 0)
    else:
        sums = coded_sums(None, x_rows, is_row, weight, outputs, 0, INPUTS, X_WIDTH, INPUTS, INPUTS, TURN, LAYOUT, PTX)
    return sums.to(tl.bfloat16).to(tl.float32) if ROUNDS else sums


@triton.jit
def prefetch_weights(
    weight: Value, outputs: Value, first: Value, INPUTS: constexpr, LAYOUT: constexpr, PTX: constexpr
) -> None:
    """From the input `first` on. That keeps the memory busy while the kernel before this one ends."""
    lines = tl.arange(0, _PREFETCHED // _LINE // outputs.shape[0])[None, :]
    if LAYOUT.kind == "coded":
        RECORD: constexpr = PANEL * (4 * LAYOUT.bits + LAYOUT.scale_words)
        words = first // BLOCK * RECORD + (lines * PANEL + (outputs % PANEL)[:, None]) * (_LINE // 4)
        firsts = first_records(weight, outputs, INPUTS, LAYOUT)[:, None]
        prefetch(firsts + tl.minimum(words, INPUTS // BLOCK * RECORD - 1), PTX)
    else:
        inputs = tl.minimum(lines * (8 * _LINE // LAYOUT.bits), INPUTS - 1)
        prefetch((weight + outputs.to(tl.int64) * INPUTS)[:, None] + inputs, PTX)


def launch_options(device: torch.device, matrix: Matrix, tile: Tile, *, gated: bool = False) -> dict[str, Any]:
    return {
        "ROWS": tile.rows,
        "OUTPUTS": tile.outputs,
        "TURN": tile.inputs,
        "STAGES": tile.stages,
        "LEFT": tile.weights_left,
        "ROUNDS": matrix.sums_dtype(gated=gated) == torch.bfloat16,
        "INPUTS": matrix.inputs,
        "LAYOUT": matrix.layout,
        "PTX": features.uses(device, features.INLINE_PTX),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
