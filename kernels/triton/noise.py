"""Gumbel sampling, with the numbers of `ops/noise.py`."""

from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels import ops
from autodeploy.kernels.ops.sampling import Needs
from autodeploy.kernels.triton import tables as t
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.launch import Value, implements, kernel, launch, stride
from autodeploy.kernels.triton.ranking import INF, index_of, is_finite, value_of
from autodeploy.kernels.triton.tables import described
from autodeploy.kernels.triton.vocabulary import Blocks, best_keys, block_columns, row_key, this_block, this_row
from triton.language import constexpr
from triton.language.extra import libdevice


@triton.jit
def _mix(a: Value, b: Value, BITS: constexpr) -> tuple[Value, Value]:
    a += b
    return a, (b << BITS | b >> 32 - BITS) ^ a


@triton.jit
def _threefry(first: Value, second: Value, a: Value, b: Value) -> tuple[Value, Value]:
    """On uint32, with the key `first, second`."""
    third = first ^ second ^ 0x1BD11BDA
    a, b = a + first, b + second
    for group in tl.static_range(1, 6):
        a, b = _mix(a, b, 13 if group % 2 else 17)
        a, b = _mix(a, b, 15 if group % 2 else 29)
        a, b = _mix(a, b, 26 if group % 2 else 16)
        a, b = _mix(a, b, 6 if group % 2 else 24)
        first, second, third = second, third, first
        a, b = a + first, b + second + group
    return a, b


@triton.jit
def random_words(record: Value, setting: Value, tokens: Value) -> tuple[Value, Value]:
    """For the position of the row that `record` describes."""
    seed, sample = tl.load(setting + t.SEED), tl.load(setting + t.SAMPLE).to(tl.uint32)
    first, second = _threefry(seed.to(tl.uint32), (seed >> 32).to(tl.uint32), sample, sample * 0)
    position = tl.load(setting + t.LENGTH) + tl.load(record + t.OFFSET)
    return _threefry(first, second, position.to(tl.uint32), tokens.to(tl.uint32))


@kernel
def _add_noise(
    best: Value, logits: Value, rows: Value, settings: Value, factors: Value, token_map: Value, STRIDE: constexpr,
    DRAFTING: constexpr, BLOCKS: constexpr,
) -> None:  # fmt: skip
    """A block in which no token is possible would stay as it is. Top-k and top-p leave many of those."""
    wait_for_inputs()
    record, setting, _, temperature = described(rows, settings, factors, this_row())
    peak, is_possible = value_of(row_key(best, BLOCKS)), value_of(tl.load(best + this_block(BLOCKS))) > -INF
    if (temperature > 0) & ((tl.load(setting + t.RULE) == t.EXACT) | DRAFTING) & is_finite(peak) & is_possible:
        columns = block_columns(BLOCKS)
        x, is_inside = logits + this_row() * STRIDE + columns, columns < BLOCKS.width
        values = tl.load(x, is_inside)
        tokens = columns if token_map is None else tl.load(token_map + columns, is_inside)
        bits = random_words(record, setting, tokens)[0]
        uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
        gumbel = -libdevice.log(-libdevice.log1p(-uniform))
        tl.store(x, values - peak + temperature * gumbel, is_inside)


@kernel
def _keep_drawn(
    best: Value, logits: Value, rows: Value, settings: Value, factors: Value, STRIDE: constexpr, BLOCKS: constexpr
) -> None:
    wait_for_inputs()
    _, setting, _, temperature = described(rows, settings, factors, this_row())
    drawn = row_key(best, BLOCKS)
    if (temperature > 0) & (tl.load(setting + t.RULE) == t.RATIO_TEST) & is_finite(value_of(drawn)):
        columns = block_columns(BLOCKS)
        tl.store(logits + this_row() * STRIDE + columns, -INF, (columns < BLOCKS.width) & (columns != index_of(drawn)))


@implements(ops.add_noise, sized_by="needs")
def add_noise(
    logits: Tensor,
    rows: Tensor,
    settings: Tensor,
    factors: Tensor,
    token_map: Tensor | None,
    drafting: bool,
    needs: Needs = Needs.ALL,
) -> None:
    if not needs & Needs.NOISE:
        return
    blocks = Blocks.of(logits)
    grid, tensors = (len(logits), blocks.number), (logits, rows, settings, factors)
    warps = min(max(blocks.size // 256, 4), 16)
    arguments = best_keys(logits), *tensors, token_map, stride(logits), drafting
    launch(_add_noise, grid, *arguments, BLOCKS=blocks, num_warps=warps)
    if drafting and needs & Needs.RATIO_TEST:
        launch(_keep_drawn, grid, best_keys(logits), *tensors, stride(logits), BLOCKS=blocks)
