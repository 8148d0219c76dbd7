"""A wide latent head, taken *whole*: one copy of a tile in shared memory serves as its keys and as its values.

Triton's tensors have a power of two of columns, so a key is a pair: its leading dimensions, which are the value, and
the rest.
"""

import triton
import triton.language as tl
from autodeploy.kernels.triton.fp8_cache import widened
from autodeploy.kernels.triton.kv_cache import BLOCK
from autodeploy.kernels.triton.launch import Value
from triton.language import constexpr


@triton.jit
def load_whole(keys: Value, LAYER: constexpr) -> tuple[Value, Value]:
    """`keys` point to a tile's, which lie in blocks. They stay in the cache's type."""
    leading = tl.arange(0, LAYER.key_slice)[:, None]
    rest = LAYER.key_slice + tl.arange(0, LAYER.key_rest)[:, None]
    return tl.load(keys[None, :] + leading * BLOCK), tl.load(keys[None, :] + rest * BLOCK, rest < LAYER.key_dim, 0.0)


@triton.jit
def _gather_flat(keys: Value, FIRST: constexpr, DIMS: constexpr, LAYER: constexpr) -> Value:
    """As a vector, for Triton then lays its threads along the slots, as the cache lies."""
    dims = tl.minimum(FIRST + tl.arange(0, DIMS), LAYER.key_dim - 1)[:, None]
    return tl.load(tl.reshape(keys[None, :] + dims * BLOCK, (DIMS * keys.shape[0],)))


@triton.jit
def _gather(keys: Value, FIRST: constexpr, DIMS: constexpr, LAYER: constexpr) -> Value:
    """Two keys share each register."""
    even, odd = tl.split(tl.reshape(keys, (keys.shape[0] // 2, 2)))
    pairs = tl.join(_gather_flat(even, FIRST, DIMS, LAYER), _gather_flat(odd, FIRST, DIMS, LAYER))
    return tl.reshape(pairs, (DIMS, keys.shape[0]))


@triton.jit
def gather_whole(keys: Value, LAYER: constexpr) -> tuple[Value, Value]:
    """As `load_whole`, for keys that lie anywhere. Their last dimension fills any padding, which meets zeros."""
    return _gather(keys, 0, LAYER.key_slice, LAYER), _gather(keys, LAYER.key_slice, LAYER.key_rest, LAYER)


@triton.jit
def finite_or_nan(scores: Value) -> Value:
    """A latent that is not finite then spoils the lanes that see it, whichever slice of the value they take."""
    return tl.fma(scores, 0.0, scores)


@triton.jit
def _product(query: Value, keys: Value, scores: Value) -> Value:
    scores = tl.dot(query, keys, scores)
    # The branch is always taken. It hides from Triton that another product follows, for which it would have each warp
    # group compute all the scores, and not half of them.
    if tl.num_programs(0) > 0:
        scores = finite_or_nan(scores)
    return scores


@triton.jit
def whole_scores(query: tl.tuple, leading: Value, rest: Value) -> Value:
    """`leading` has been widened, to serve as the values too."""
    return _product(query[1], widened(rest), _product(query[0], leading, None))
