"""Cuts a context into runs of tiles of keys, by position alone. Attention sums each run apart, and joins them in order.

The first 32 runs have four tiles each. After those, runs double in length whenever the position does, so that 131,072
keys make 96 runs. A layer with a window stops that doubling, at `DOUBLINGS`, to keep several runs in each window.
"""

import triton
import triton.language as tl
from autodeploy.kernels.triton.launch import Value
from triton.language import constexpr

_SHORTEST = constexpr(2)  # The logarithm of its tiles.
_PER_DOUBLING = constexpr(16)
_EVEN_BITS = constexpr(7)  # Tiles whose numbers have up to this many bits lie in the shortest runs.
ANY_DOUBLINGS = 24


def doublings_at(tile: int) -> int:
    return max(tile.bit_length() - _EVEN_BITS.value, 0)


def count_runs(tiles: int, most_doublings: int) -> int:
    """The runs that the first `tiles` tiles lie in."""
    last = max(tiles - 1, 0)
    doublings = min(doublings_at(last), most_doublings)
    return (last >> (_SHORTEST.value + doublings)) + _PER_DOUBLING.value * doublings + 1


@triton.jit
def run_of(tile: Value, DOUBLINGS: constexpr) -> Value:
    bits = (tile.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 126
    doublings = tl.minimum(tl.maximum(bits - _EVEN_BITS, 0), DOUBLINGS)
    return (tile >> (doublings + _SHORTEST)) + doublings * _PER_DOUBLING


@triton.jit
def first_tile(run: Value, DOUBLINGS: constexpr) -> Value:
    doublings = tl.minimum(tl.maximum(run // _PER_DOUBLING - 1, 0), DOUBLINGS)
    return (run - doublings * _PER_DOUBLING) << (doublings + _SHORTEST)
