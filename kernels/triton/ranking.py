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
def best_key(row: Value, below: Value, WIDTH: constexpr, BLOCK: constexpr) -> Value:
    """The largest of a row's keys that is less than `below`."""
    best = tl.full((BLOCK,), LOWEST, tl.int64)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        keys = key_of(tl.load(row + at, at < WIDTH, -INF), at)
        best = tl.maximum(best, tl.where(keys < below, keys, best))
    return tl.max(best)


@triton.jit
def total_weight(row: Value, peak: Value, temperature: Value, WIDTH: constexpr, BLOCK: constexpr) -> Value:
    """The softmax's denominator."""
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.exp((tl.load(row + at, at < WIDTH, -INF) - peak) / temperature)
    return tl.sum(total)


def over_vocabulary(width: int) -> dict[str, int]:
    """The options of a kernel in which one program reads a whole row of logits."""
    block = min(triton.next_power_of_2(width), 8192)
    return {"WIDTH": width, "BLOCK": max(block, 32), "num_warps": max(block // 512, 1)}
