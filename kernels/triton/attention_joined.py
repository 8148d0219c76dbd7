"""The softmax of a program's earlier runs, which is *joined* with each run that ends.

It lies in registers, as any softmax does, where they hold both it and the latest run's. Otherwise its sums of values
are *parked* in scratch memory of the program's own, and it is a longer tuple: the highest scores, the sums of weights,
a pointer to that memory, whether anything is there yet, and the program's first tile.
"""

import triton
import triton.language as tl
from autodeploy.kernels.triton.attention_softmax import blank, join
from autodeploy.kernels.triton.key_runs import starts_a_run
from autodeploy.kernels.triton.launch import Value
from triton.language import constexpr

_COLUMNS = constexpr(256)  # The most that one warp group's product has.


@triton.jit
def no_runs(parking: Value, first_tile: Value, LANES: constexpr, DIMS: constexpr) -> tl.tuple:
    joined = blank(LANES, DIMS)
    if parking is None:
        return joined
    else:
        return joined[0], joined[1], parking + tl.program_id(0) * (LANES * DIMS), tl.full((), 0, tl.int1), first_tile


@triton.jit
def _by_thread(sums: Value) -> Value:
    """In the order in which `wgmma` deals them to threads, so that they need not pass through shared memory."""
    LANES: constexpr = sums.shape[0]
    DIMS: constexpr = sums.shape[1]
    split = tl.reshape(sums, (LANES // 16, 2, 8, DIMS // _COLUMNS, _COLUMNS // 8, 4, 2))
    return tl.reshape(tl.permute(split, (4, 3, 0, 2, 5, 1, 6)), (LANES * DIMS,))


@triton.jit
def _by_lane(parked: Value, LANES: constexpr, DIMS: constexpr) -> Value:
    """The inverse of `_by_thread`."""
    split = tl.reshape(parked, (_COLUMNS // 8, DIMS // _COLUMNS, LANES // 16, 8, 4, 2, 2))
    return tl.reshape(tl.permute(split, (2, 5, 3, 1, 0, 4, 6)), (LANES, DIMS))


@triton.jit
def in_registers(joined: tl.tuple, DIMS: constexpr) -> tuple[Value, Value, Value]:
    if joined[2].dtype.is_ptr():
        LANES: constexpr = joined[0].shape[0]
        parked = tl.load(joined[2] + tl.arange(0, LANES * DIMS), joined[3], 0.0)
        return joined[0], joined[1], _by_lane(parked, LANES, DIMS)
    else:
        return joined


@triton.jit
def before_tile(joined: tl.tuple, state: tl.tuple, tile: Value, LAYER: constexpr) -> tuple[tl.tuple, tl.tuple]:
    """`state` is the softmax of the latest run, which ends if a new one starts."""
    LANES: constexpr = state[2].shape[0]
    DIMS: constexpr = state[2].shape[1]
    if not joined[2].dtype.is_ptr():
        if starts_a_run(tile, LAYER.doublings):
            joined = join(joined, state)
            state = blank(LANES, DIMS)
    elif starts_a_run(tile, LAYER.doublings) & (tile > joined[4]):
        peak, total, out = join(in_registers(joined, DIMS), state)
        tl.store(joined[2] + tl.arange(0, LANES * DIMS), _by_thread(out))
        joined = peak, total, joined[2], tl.full((), 1, tl.int1), joined[4]
        state = blank(LANES, DIMS)
    return joined, state
