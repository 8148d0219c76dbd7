"""One token's arithmetic on some columns of a head's state, which a program keeps in registers.

Each bit of a key's index is an axis of the tile, so every sum is a sum of two, and no layout can change a bit. Operands
are loaded in shapes that Triton deals to the threads just as it does the state, so none passes through shared memory.

On a GPU, each of a slot's tiles holds its `[key_dim, STATE_TILE]` matrix transposed. A column is thus contiguous.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from autodeploy.kernels.ops.recurrent import STATE_TILE
from autodeploy.kernels.triton.launch import Value, cdiv, lanes
from triton.language import constexpr

WARPS = 4
_THREADS = constexpr(32 * WARPS)
_VECTOR = 4  # The floats of one load.
_MOST_LANES = 16  # Each doubling adds a shuffle to every sum.
_LOG2_E = constexpr(1.4426950408889634)


class Place(NamedTuple):
    """Where a tile's share of an operand lies in a row."""

    offsets: Value
    inside: Value


class Places(NamedTuple):
    k: Place
    v: Place
    decay: Place
    beta: Place


class Token(NamedTuple):
    """The operands that advance a state, or pointers to their rows. Without beta, the decay stands in for it."""

    k: Value
    v: Value
    decay: Value
    beta: Value


def _bits(size: int, extent: int = 2) -> tuple[int, ...]:
    return (extent,) * (size.bit_length() - 1)


@dataclass(frozen=True, repr=False)
class Tile:
    """A layer's rule, and a program's share of its state. Kernels take it as a constant.

    Some `lanes` share a column, and each holds `loads` vectors of it. A thread has `depth` neighbouring columns.
    """

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    decays_by: str  # "head", "key" or "value"
    has_beta: bool
    depth: int = 1

    def __repr__(self) -> str:
        """Triton names functions after their constants."""
        return "_".join(map(str, vars(self).values()))

    @property
    def keys(self) -> int:
        return lanes(self.key_dim)

    @property
    def lanes(self) -> int:
        return min(self.keys // _VECTOR, _MOST_LANES)

    @property
    def inner(self) -> int:
        return self.lanes * _VECTOR

    @property
    def loads(self) -> int:
        return self.keys // self.inner

    @property
    def across(self) -> int:
        return 32 * WARPS // self.lanes

    @property
    def columns(self) -> int:
        return self.depth * self.across

    @property
    def key_shape(self) -> tuple[int, ...]:
        return 1, *_bits(self.loads), self.across, *_bits(self.inner)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.depth, *self.key_shape[1:]

    @property
    def thread_shape(self) -> tuple[int, ...]:
        return 1, *_bits(self.loads, 1), self.across, *_bits(self.lanes), *_bits(_VECTOR, 1)

    @property
    def value_shape(self) -> tuple[int, ...]:
        return self.depth, *self.thread_shape[1:]

    @property
    def summed_axes(self) -> tuple[int, ...]:
        """First those within a thread."""
        across, rank = self.loads.bit_length(), len(self.shape)
        return rank - 1, rank - 2, *range(1, across), *range(across + 1, rank - 2)

    @property
    def in_a_head(self) -> int:
        return cdiv(self.value_dim, self.columns)

    @property
    def in_a_state(self) -> int:
        return self.heads * self.in_a_head

    @property
    def head_size(self) -> int:
        return cdiv(self.value_dim, STATE_TILE) * STATE_TILE * self.key_dim

    @property
    def decay_width(self) -> int:
        return self.heads * {"head": 1, "key": self.key_dim, "value": self.value_dim}[self.decays_by]

    @property
    def draft_width(self) -> int:
        return self.key_heads * self.key_dim + self.heads * (self.value_dim + self.has_beta) + self.decay_width

    @property
    def state_registers(self) -> int:
        return self.depth * self.loads * _VECTOR

    @property
    def token_registers(self) -> int:
        """What a thread holds of one token's operands, with its query."""
        keys = self.loads * _VECTOR
        return 2 * keys + self.depth + {"head": 1, "key": keys, "value": self.depth}[self.decays_by] + self.has_beta


@triton.jit
def _head(TILE: constexpr) -> Value:
    return tl.program_id(0) // TILE.in_a_head


@triton.jit
def _first_column(TILE: constexpr) -> Value:
    return tl.program_id(0) % TILE.in_a_head * TILE.columns


@triton.jit
def _key_of(cell: Value, TILE: constexpr) -> Value:
    return cell // (TILE.across * TILE.inner) % TILE.loads * TILE.inner + cell % TILE.inner


@triton.jit
def _below(indices: Value, LIMIT: constexpr, BLOCK: constexpr) -> Value:
    """A mask that the compiler drops where `LIMIT` is a whole number of blocks."""
    return (indices < LIMIT) | (LIMIT % BLOCK == 0)


@triton.jit
def _cells(TILE: constexpr) -> tuple[Value, Value, Value]:
    """Each cell's column and key, and whether it exists."""
    cell = tl.arange(0, TILE.columns * TILE.keys)
    columns = _first_column(TILE) + cell // TILE.inner % TILE.across * TILE.depth + cell // (TILE.across * TILE.keys)
    keys = _key_of(cell, TILE)
    return columns, keys, _below(keys, TILE.key_dim, TILE.keys) & _below(columns, TILE.value_dim, TILE.columns)


@triton.jit
def load_state(states: Value, slot: Value, TILE: constexpr) -> Value:
    """Slot -1 holds zeros."""
    columns, keys, inside = _cells(TILE)
    states += (slot * TILE.heads + _head(TILE)) * TILE.head_size
    return tl.reshape(tl.load(states + (columns * TILE.key_dim + keys), inside & (slot >= 0), 0), TILE.shape)


@triton.jit
def store_state(states: Value, slot: Value, state: Value, TILE: constexpr) -> None:
    columns, keys, inside = _cells(TILE)
    states += (slot * TILE.heads + _head(TILE)) * TILE.head_size
    tl.store(states + (columns * TILE.key_dim + keys), tl.reshape(state, keys.shape), inside)


@triton.jit
def load_rates(rates: Value, TILE: constexpr) -> Value:
    """For powers of two. A rule without rates gets a constant."""
    if rates is None:
        tile = 0.0
    else:
        columns, keys, inside = _cells(TILE)
        cells = rates + (_head(TILE) * TILE.key_dim + keys) * TILE.value_dim + columns
        tile = tl.reshape(tl.load(cells, inside, 0), TILE.shape) * _LOG2_E
    return tile


@triton.jit
def operand_places(TILE: constexpr) -> Places:
    """Keys are repeated for each column across, values for each lane, and a head's scalars for each thread."""
    head, threads = _head(TILE), tl.arange(0, _THREADS)[:, None]
    keys = _key_of(tl.arange(0, TILE.across * TILE.keys), TILE)
    columns = _first_column(TILE) + threads // TILE.lanes * TILE.depth + tl.arange(0, TILE.depth)[None, :]
    k = Place(head // (TILE.heads // TILE.key_heads) * TILE.key_dim + keys, _below(keys, TILE.key_dim, TILE.keys))
    v = Place(head * TILE.value_dim + columns, _below(columns, TILE.value_dim, TILE.columns))
    # No grid has a third axis. If the assembler knew that, it would wait at each load to fill a uniform register.
    heads = head + threads * tl.program_id(2)
    beta = Place(heads, _below(heads, TILE.heads, 1))
    if TILE.decays_by == "key":
        decay = Place(head * TILE.key_dim + keys, k.inside)
    else:
        decay = beta if TILE.decays_by == "head" else v
    return Places(k, v, decay, beta)


@triton.jit
def load_operand(row: Value, place: Place) -> Value:
    return tl.load(row + place.offsets, place.inside, 0)


@triton.jit
def store_operand(row: Value, place: Place, values: Value) -> None:
    tl.store(row + place.offsets, values, place.inside)


@triton.jit
def load_token(rows: Token, places: Places, TILE: constexpr) -> Token:
    k, v = load_operand(rows.k, places.k), load_operand(rows.v, places.v)
    decay = load_operand(rows.decay, places.decay)
    return Token(k, v, decay, load_operand(rows.beta, places.beta) if TILE.has_beta else decay)


@triton.jit
def store_token(rows: Token, places: Places, token: Token, TILE: constexpr) -> None:
    """What a head's tiles share is left to the first."""
    k, v, decay, beta = token
    store_operand(rows.v, places.v, v)
    if TILE.decays_by == "value":
        store_operand(rows.decay, places.decay, decay)
    if _first_column(TILE) == 0:
        store_operand(rows.k, places.k, k)
        if TILE.decays_by != "value":
            store_operand(rows.decay, places.decay, decay)
        if TILE.has_beta:
            store_operand(rows.beta, places.beta, beta)


@triton.jit
def _by_thread(loaded: Value, TILE: constexpr) -> Value:
    return tl.reshape(tl.trans(loaded), TILE.value_shape if loaded.shape[1] > 1 else TILE.thread_shape)


@triton.jit
def _column_sums(terms: Value, TILE: constexpr) -> Value:
    for level in tl.static_range(len(TILE.summed_axes)):
        terms = tl.sum(terms, TILE.summed_axes[level], keep_dims=True)
    return terms


@triton.jit
def read_state(state: Value, q: Value, TILE: constexpr) -> Value:
    """In the shape in which values are loaded."""
    sums = tl.broadcast_to(_column_sums(state * tl.reshape(q, TILE.key_shape), TILE), TILE.value_shape)
    return tl.trans(tl.reshape(sums, (TILE.depth, _THREADS)))


@triton.jit
def advance(state: Value, token: Token, rates: Value, TILE: constexpr) -> Value:
    k, v, decay, beta = token
    k, update = tl.reshape(k, TILE.key_shape), _by_thread(v, TILE)
    if TILE.decays_by == "value":
        decay = tl.exp2(_by_thread(decay, TILE) * rates)
    elif TILE.decays_by == "key":
        decay = tl.reshape(decay, TILE.key_shape)
    else:
        decay = _by_thread(decay, TILE)
    state *= decay
    if TILE.has_beta:
        update = _by_thread(beta, TILE) * (update - _column_sums(state * k, TILE))
    return tl.fma(tl.broadcast_to(k, TILE.shape), tl.broadcast_to(update, TILE.shape), state)
