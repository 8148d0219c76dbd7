"""Spreads a row of logits over the chip. A program reduces one block of it, and a later kernel joins the blocks.

The blocks follow from the vocabulary alone. What they hand on are integers, so no order of joining can change a bit.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.launch import Value, cdiv, kernel, lanes, launch, stride
from autodeploy.kernels.triton.ranking import INF, LOWEST, is_finite, key_of, value_of
from triton.language import constexpr

_MOST_BLOCKS = 128  # One row then has about a program for each of an H100's multiprocessors.
_LEAST_BLOCK = 1024
UNIT = constexpr(2.0**40)  # A weight of 1.


class Blocks(NamedTuple):
    """How a row is cut. A kernel takes this as one constant."""

    width: int
    size: int
    number: int
    lanes: int  # Those of a tensor with an element for each block.

    @classmethod
    def of(cls, logits: Tensor) -> "Blocks":
        width = logits.shape[1]
        size = min(lanes(cdiv(width, _MOST_BLOCKS), _LEAST_BLOCK), lanes(width, 128))
        number = cdiv(width, size)
        return cls(width, size, number, lanes(number, 1))


@triton.jit
def this_row() -> Value:
    return tl.program_id(0).to(tl.int64)


@triton.jit
def this_block(BLOCKS: constexpr) -> Value:
    """Its place in a table with a cell for each block of each row."""
    return this_row() * BLOCKS.number + tl.program_id(1)


@triton.jit
def block_columns(BLOCKS: constexpr) -> Value:
    return tl.program_id(1) * BLOCKS.size + tl.arange(0, BLOCKS.size)


@triton.jit
def load_block(logits: Value, STRIDE: constexpr, BLOCKS: constexpr) -> tuple[Value, Value]:
    """Its values and their keys. Columns beyond the vocabulary rank last."""
    columns = block_columns(BLOCKS)
    values = tl.load(logits + this_row() * STRIDE + columns, columns < BLOCKS.width, -INF)
    return values, key_of(values, columns)


@triton.jit
def load_blocks(table: Value, other: constexpr, BLOCKS: constexpr) -> Value:
    """What each of this row's blocks has left in its cell."""
    blocks = tl.arange(0, BLOCKS.lanes)
    return tl.load(table + this_row() * BLOCKS.number + blocks, blocks < BLOCKS.number, other)


@triton.jit
def row_key(best: Value, BLOCKS: constexpr) -> Value:
    """That of this row's best entry, or of NaN."""
    return tl.max(load_blocks(best, LOWEST, BLOCKS))


@triton.jit
def store_softmax(best: Value, weights: Value, values: Value, keys: Value, BLOCKS: constexpr) -> Value:
    """This block's best key, which is also returned, and its weight relative to that entry's."""
    key = tl.max(keys)
    peak = value_of(key)
    units = tl.where(is_finite(peak), tl.exp(values - peak) * UNIT, 0.0)
    tl.store(best + this_block(BLOCKS), key)
    tl.store(weights + this_block(BLOCKS), tl.sum(units.to(tl.int64)))
    return key


@triton.jit
def joined_softmax(best: Value, weights: Value, BLOCKS: constexpr) -> tuple[Value, Value]:
    """This row's largest logit and, if that is finite, the logarithm of the row's weight relative to it."""
    keys, units = load_blocks(best, LOWEST, BLOCKS), load_blocks(weights, 0, BLOCKS)
    peak = value_of(tl.max(keys))
    rescaled = tl.where(units > 0, units.to(tl.float32) * tl.exp(value_of(keys) - peak), 0.0)
    return peak, tl.log(tl.sum(rescaled.to(tl.int64)).to(tl.float32) * (1 / UNIT))


def block_table(logits: Tensor, *cell: int) -> Tensor:
    """A cell of that shape for each block of each row."""
    return logits.new_empty(len(logits), Blocks.of(logits).number, *cell, dtype=torch.int64)


@kernel
def _best_keys(best: Value, logits: Value, STRIDE: constexpr, BLOCKS: constexpr) -> None:
    wait_for_inputs()
    _, keys = load_block(logits, STRIDE, BLOCKS)
    tl.store(best + this_block(BLOCKS), tl.max(keys))


def best_keys(logits: Tensor) -> Tensor:
    """The key of each block's best entry, for `row_key`."""
    best = block_table(logits)
    launch(_best_keys, tuple(best.shape), best, logits, stride(logits), BLOCKS=Blocks.of(logits))
    return best
