"""Order as integers, so that the best of many values is an exact maximum in whatever order it is found."""

import triton
import triton.language as tl
from autodeploy.kernels.triton.launch import Value
from triton.language import constexpr

INF = constexpr(float("inf"))  # NaN cannot be a global: Triton would find that it differs from itself.
LOWEST = constexpr(-(2**63) + 1)
HIGHEST = constexpr(2**63 - 1)
_MAGNITUDE = constexpr(0x7FFFFFFF)


@triton.jit
def ordered(x: Value) -> Value:
    """An int32 that compares as the float does. NaN is the largest."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    return tl.where(x != x, _MAGNITUDE, bits ^ ((bits >> 31) & _MAGNITUDE))


@triton.jit
def unordered(order: Value) -> Value:
    return (order ^ ((order >> 31) & _MAGNITUDE)).to(tl.float32, bitcast=True)


@triton.jit
def key_of(x: Value, index: Value) -> Value:
    """Ties go to the lower index."""
    return (ordered(x).to(tl.int64) << 32) | (index ^ _MAGNITUDE).to(tl.int64)


@triton.jit
def index_of(key: Value) -> Value:
    return key.to(tl.int32) ^ _MAGNITUDE


@triton.jit
def value_of(key: Value) -> Value:
    return unordered((key >> 32).to(tl.int32))


@triton.jit
def is_finite(x: Value) -> Value:
    return tl.abs(x) < INF


@triton.jit
def next_key(keys: Value, above: Value) -> Value:
    """The largest that is less than `above`."""
    return tl.max(tl.where(keys < above, keys, LOWEST))
