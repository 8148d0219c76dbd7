"""What generated kernels call. Tensors have one dimension, and one of a single lane stands for a constant."""

import triton
import triton.language as tl
from autodeploy.kernels.triton.launch import Value
from autodeploy.kernels.triton.parts import load_sum
from autodeploy.kernels.triton.ranking import ordered, unordered
from triton.language import constexpr

_MOST_HALVINGS = constexpr(20)  # Triton's largest tensor has 2**20 lanes.
_TAKEN = constexpr(-(2**31))  # Below the order of every float.


@triton.jit
def from_bits(BITS: constexpr) -> Value:
    return tl.full((1,), BITS, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def group_sums(x: Value, GROUPS: constexpr) -> Value:
    """Adds neighbours, then neighbouring pairs, and so on. A sum of two has one order, so no layout changes a bit."""
    for _ in tl.static_range(_MOST_HALVINGS):
        if x.shape[0] > GROUPS:
            x = tl.sum(tl.reshape(x, (x.shape[0] // 2, 2)), 1)
    return x


@triton.jit
def group_peaks(x: Value, GROUPS: constexpr) -> Value:
    return unordered(tl.max(tl.reshape(ordered(x), (GROUPS, x.shape[0] // GROUPS)), 1))


@triton.jit
def group_ranking(x: Value, GROUPS: constexpr, SIZE: constexpr, COUNT: constexpr, PLACES: constexpr) -> Value:
    """Each group gets `PLACES` lanes, of which the first `COUNT` hold the places of the largest of its `SIZE`."""
    LANES: constexpr = x.shape[0] // GROUPS
    at, ranks = tl.arange(0, LANES)[None, :], tl.arange(0, PLACES)[None, :]
    order = tl.where(at < SIZE, tl.reshape(ordered(x), (GROUPS, LANES)), _TAKEN)
    places = tl.zeros((GROUPS, PLACES), tl.int32)
    for rank in range(COUNT):
        place = tl.min(tl.where(order == tl.max(order, 1)[:, None], at, LANES), 1)[:, None]
        order = tl.where(at == place, _TAKEN, order)
        places = tl.where(ranks == rank, place, places)
    return tl.reshape(places, (GROUPS * PLACES,)).to(tl.float32)


@triton.jit
def repeated(x: Value, TIMES: constexpr) -> Value:
    return tl.reshape(tl.broadcast_to(x[:, None], (x.shape[0], TIMES)), (x.shape[0] * TIMES,))


@triton.jit
def gathered(x: Value, lanes: Value) -> Value:
    """A lane that `x` lacks gives any of its values."""
    return tl.gather(x, lanes & (x.shape[0] - 1), 0)


@triton.jit
def as_index(x: Value, LIMIT: constexpr) -> tuple[Value, Value]:
    """An index that is held as a float, or 0 if it is not below `LIMIT`; and whether it is."""
    is_valid = (x >= 0) & (x < LIMIT)
    return tl.where(is_valid, x, 0.0).to(tl.int32), is_valid


@triton.jit
def _element(source: Value, index: Value, PARTS: constexpr) -> Value:
    """Of a held vector, or with `PARTS`, of the row in memory that `source` points to."""
    if PARTS is None:
        return gathered(source, tl.full((1,), 0, tl.int32) + index)
    else:
        return load_sum(source + index, True, PARTS.num_parts, PARTS.part_stride)


@triton.jit
def scattered(
    x: Value, at: Value, columns: Value, COLUMNS: constexpr, values: Value, VALUES: constexpr, COUNT: constexpr,
    WIDTH: constexpr, ACCUMULATE: constexpr,
) -> Value:  # fmt: skip
    """`x` holds the columns `at` of a row. It is NaN throughout if one of `columns` lies outside the row."""
    strays = tl.full((1,), 0, tl.int32)
    for index in range(COUNT):
        column, is_valid = as_index(_element(columns, index, COLUMNS), WIDTH)
        value = _element(values, index, VALUES)
        x = tl.where(at == column, x + value if ACCUMULATE else value, x)
        strays += tl.where(is_valid, 0, 1)
    return tl.where(strays == 0, x, float("nan"))
