"""Products with tiled weights.

The weights are the left operand, 64 outputs at a time, and the rows the right one. So one row and a full prefill use
the same tensor core instruction, along the inputs in the same order. Activations are rounded to the weights' type, or
to bfloat16 for quantised ones, and sums are float32.
"""

from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels import ops
from autodeploy.kernels.ops import packing
from autodeploy.kernels.triton.decode import PANEL, decode_run, layout_of
from autodeploy.kernels.triton.launch import Count, Value, cdiv, implements, kernel, lanes, launch, stride
from autodeploy.kernels.triton.pointwise import apply
from triton.language import constexpr

TILE = constexpr(packing.TILE)
# Three programs for each multiprocessor of a large GPU. A constant, since the order of summing follows from it.
_PROGRAMS = 384
_LEAST_BLOCKS = 8
_FEW_ROWS = 64
_TICKETS: dict[Any, Tensor] = {}


def split_count(tiles: int, blocks: int) -> int:
    """The parts along the inputs that are summed apart. They let a narrow matrix fill the chip at one row."""
    return max(min(cdiv(_PROGRAMS, tiles), blocks // _LEAST_BLOCKS), 1)


@triton.jit
def _float_product(
    x_rows: Value, is_row: Value, weight: Value, outputs: Value, first: Value, last: Value, INPUTS: constexpr,
    ROWS: constexpr, STAGES: constexpr,
) -> Value:  # fmt: skip
    panels = weight + (outputs // TILE).to(tl.int64) * ((INPUTS + TILE - 1) // TILE * TILE * TILE)
    across = tl.arange(0, TILE)
    values = panels[:, None] + (outputs % TILE * TILE)[:, None] + across[None, :]
    total = tl.zeros((TILE, ROWS), tl.float32)
    for block in tl.range(first, last, num_stages=STAGES):
        inputs = block * TILE + across
        present = is_row[None, :]
        if INPUTS // TILE * TILE < INPUTS:
            present = present & (inputs < INPUTS)[:, None]
        x = tl.load(x_rows[None, :] + inputs[:, None], present, 0.0)
        w = tl.load(values + block * TILE * TILE)
        total = tl.dot(w, x.to(w.dtype), total, input_precision="ieee")
    return total


@triton.jit
def _quantized_product(
    x_rows: Value, is_row: Value, weight: Value, outputs: Value, first: Value, last: Value, INPUTS: constexpr,
    ROWS: constexpr, STAGES: constexpr, LAYOUT: constexpr,
) -> Value:  # fmt: skip
    """Bfloat16 holds the codes' values exactly, and NF4's as a sum of two. Scales apply to each run's sums."""
    RUN: constexpr = LAYOUT.run
    total = tl.zeros((TILE, ROWS), tl.float32)
    for start in tl.range(first * TILE, tl.minimum(last * TILE, INPUTS), RUN, num_stages=STAGES):
        inputs = start + tl.arange(0, RUN)
        x = tl.load(x_rows[None, :] + inputs[:, None], is_row[None, :] & (inputs < INPUTS)[:, None], 0.0)
        x = x.to(tl.bfloat16)
        values, scales, offsets = decode_run(weight, outputs, start, INPUTS, LAYOUT)
        rounded = values.to(tl.bfloat16)
        sums = tl.dot(rounded, x)
        if LAYOUT.codes == "nf4":
            sums = tl.dot((values - rounded.to(tl.float32)).to(tl.bfloat16), x, sums)
        total += sums * scales[:, None]
        if LAYOUT.offsets >= 0:  # A dot product sums in one order for any number of rows, and `tl.sum` may not.
            total += tl.dot(tl.full((TILE, RUN), 1.0, tl.float32).to(tl.bfloat16), x) * offsets[:, None]
    return total


@triton.jit
def product(
    x_rows: Value, is_row: Value, weight: Value, outputs: Value, first: Value, last: Value, INPUTS: constexpr,
    ROWS: constexpr, STAGES: constexpr, LAYOUT: constexpr,
) -> Value:  # fmt: skip
    """`[TILE, ROWS]`, summed over the blocks of `TILE` inputs from `first` up to `last`."""
    if LAYOUT is None:
        total = _float_product(x_rows, is_row, weight, outputs, first, last, INPUTS, ROWS, STAGES)
    else:
        total = _quantized_product(x_rows, is_row, weight, outputs, first, last, INPUTS, ROWS, STAGES, LAYOUT)
    return total


@triton.jit
def finish(
    out_rows: Value, is_row: Value, total: Value, bias: Value, tile: Value, WIDTH: constexpr, GATED: constexpr,
    ACTIVATION: constexpr, ROWS: constexpr,
) -> None:  # fmt: skip
    if GATED:
        total, up = tl.split(tl.permute(tl.reshape(total, (TILE // PANEL // 2, 2, PANEL, ROWS)), (0, 2, 3, 1)))
        total, up = tl.reshape(total, (TILE // 2, ROWS)), tl.reshape(up, (TILE // 2, ROWS))
    outputs = tile * total.shape[0] + tl.arange(0, total.shape[0])
    if bias is not None:
        total += tl.load(bias + outputs, outputs < WIDTH, 0.0)[:, None]
        if GATED:
            up += tl.load(bias + WIDTH + outputs, outputs < WIDTH, 0.0)[:, None]
    total = apply(total, ACTIVATION)
    if GATED:
        total *= up
    tl.store(out_rows[None, :] + outputs[:, None], total, is_row[None, :] & (outputs < WIDTH)[:, None])


@kernel
def _linear(
    out: Value, x: Value, weight: Value, bias: Value, parts: Value, tickets: Value, count: Count, STRIDE: constexpr,
    INPUTS: constexpr, WIDTH: constexpr, GATED: constexpr, ACTIVATION: constexpr, SPLITS: constexpr, STORED: constexpr,
    ROWS: constexpr, STAGES: constexpr, LAYOUT: constexpr,
) -> None:  # fmt: skip
    """With `parts`, a program sums one split, and the last to finish adds them up. Without, it does all in turn."""
    BLOCKS: constexpr = (INPUTS + TILE - 1) // TILE
    rows, tile = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64), tl.program_id(1)
    x_rows, is_row, outputs = x + rows * STRIDE, rows < count, tile * TILE + tl.arange(0, TILE)
    if LAYOUT is not None:  # Its panels may end within the last tile.
        outputs = tl.minimum(outputs, STORED - 1)
    total = tl.zeros((TILE, ROWS), tl.float32)
    if SPLITS == 1:
        total = product(x_rows, is_row, weight, outputs, 0, BLOCKS, INPUTS, ROWS, STAGES, LAYOUT)
    elif parts is None:
        for split in range(SPLITS):
            first, last = split * BLOCKS // SPLITS, (split + 1) * BLOCKS // SPLITS
            total += product(x_rows, is_row, weight, outputs, first, last, INPUTS, ROWS, STAGES, LAYOUT)
    else:
        split = tl.program_id(2)
        first, last = split * BLOCKS // SPLITS, (split + 1) * BLOCKS // SPLITS
        part = product(x_rows, is_row, weight, outputs, first, last, INPUTS, ROWS, STAGES, LAYOUT)
        cells = parts + (tile * SPLITS * ROWS + tl.arange(0, ROWS))[None, :] * TILE + tl.arange(0, TILE)[:, None]
        tl.store(cells + split * ROWS * TILE, part, is_row[None, :])
        tl.debug_barrier()  # One thread takes the ticket, for the stores of all.
        if tl.atomic_add(tickets + tile, 1, sem="acq_rel") < SPLITS - 1:
            return
        tl.debug_barrier()
        tl.store(tickets + tile, 0)
        for other in tl.static_range(SPLITS):
            total += tl.load(cells + other * ROWS * TILE, is_row[None, :], 0.0, cache_modifier=".cg")
    finish(out + rows * WIDTH, is_row, total, bias, tile, WIDTH, GATED, ACTIVATION, ROWS)


def _tickets(like: Tensor) -> Tensor:
    """Zeros, which each kernel leaves as zeros for the next one on its stream."""
    key = like.device, like.is_cuda and torch.cuda.current_stream(like.device).cuda_stream
    if key in _TICKETS:
        return _TICKETS[key]
    tickets = like.new_zeros(_PROGRAMS, dtype=torch.int32)
    if not (like.is_cuda and torch.cuda.is_current_stream_capturing()):
        _TICKETS[key] = tickets
    return tickets


def tiling_for(x: Tensor, rows: int, weight: Tensor, weight_format: str) -> tuple[Tensor, dict[str, Any]]:
    """Many rows are rounded beforehand, as the kernel would round them, so that each tile has less to read."""
    layout = layout_of(weight_format)
    if not (weight.shape[2] == layout.block_bytes if layout else packing.is_tiled(weight)):
        raise ValueError("a GPU kernel needs weights that were packed as tiles, or quantised in the format given")
    tile = min(lanes(rows), 32 if weight.dtype == torch.float32 else 128)
    if tile > 16 and weight.dtype != torch.float32:
        x = x.to(torch.bfloat16 if layout else weight.dtype)
    return x, {"ROWS": tile, "STAGES": 3 if tile > 64 or weight.dtype == torch.float32 else 5, "LAYOUT": layout}


@implements(ops.packed_linear)
def packed_linear(
    x: Tensor, weight: Tensor, weight_format: str, width: int, gated: bool, bias: Tensor | None, activation: str
) -> Tensor:
    out = x.new_empty(len(x), width)
    stored = len(weight) * (packing.TILE if packing.is_tiled(weight) else packing.PANEL)
    tiles, blocks = cdiv(stored, packing.TILE), cdiv(x.shape[1], packing.TILE)
    x, tiling = tiling_for(x, len(x), weight, weight_format)
    splits, row_tiles = split_count(tiles, blocks), cdiv(len(x), tiling["ROWS"])
    is_shared = splits > 1 and row_tiles == 1 and len(x) <= _FEW_ROWS
    scratch = (out.new_empty(tiles, splits, tiling["ROWS"], packing.TILE), _tickets(out)) if is_shared else (None, None)
    sizes = stride(x), x.shape[1], width, gated, activation, splits, stored
    launch(
        _linear,
        (row_tiles, tiles, splits if is_shared else 1),
        out,
        x,
        weight,
        bias,
        *scratch,
        len(x),
        *sizes,
        **tiling,
    )
    return out


@kernel
def _embed(out: Value, ids: Value, weight: Value, COUNT: constexpr, WIDTH: constexpr, BLOCK: constexpr) -> None:
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.minimum(tl.maximum(tl.load(ids + row), 0), COUNT - 1)
    blocks = weight + (token // TILE * ((WIDTH + TILE - 1) // TILE) + at // TILE) * TILE * TILE
    values = tl.load(blocks + token % TILE * TILE + at % TILE, at < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + at, values, at < WIDTH)


@kernel
def _embed_quantized(
    out: Value, ids: Value, weight: Value, COUNT: constexpr, WIDTH: constexpr, LAYOUT: constexpr
) -> None:
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * LAYOUT.run
    token = tl.minimum(tl.maximum(tl.load(ids + row + tl.arange(0, 1)), 0), COUNT - 1)
    values, scales, offsets = decode_run(weight, token, start, WIDTH, LAYOUT)
    at = start + tl.arange(0, LAYOUT.run)[None, :]
    tl.store(out + row * WIDTH + at, values * scales[:, None] + offsets[:, None], at < WIDTH)


@implements(ops.packed_embedding)
def packed_embedding(ids: Tensor, weight: Tensor, weight_format: str, count: int, width: int) -> Tensor:
    out = ids.new_empty(len(ids), width, dtype=torch.float32)
    if layout := layout_of(weight_format):
        launch(_embed_quantized, (len(ids), cdiv(width, layout.run)), out, ids, weight, count, width, layout)
    else:
        block = min(lanes(width), 1024)
        launch(_embed, (len(ids), cdiv(width, block)), out, ids, weight, count, width, block)
    return out
