"""RoPE within attention's kernels, with the bits that the op `rope` has alone or in a region."""

import functools

import triton
import triton.language as tl
from autodeploy.kernels import ops, table
from autodeploy.kernels.triton.launch import Value
from autodeploy.kernels.triton.parts import load_sum
from triton.language import constexpr

rope = functools.partial(table.run, ops.rope, table.GPU)


@triton.jit
def rotated(
    source: Value, dims: Value, is_inside: Value, cos: Value, sin: Value, HEAD: constexpr, PARTS: constexpr = 1,
    PART_STRIDE: constexpr = 0,
) -> Value:  # fmt: skip
    """`source` points to elements of a row's heads, and `dims` are their places in those."""
    partner = load_sum(source + tl.where(dims < HEAD // 2, HEAD // 2, -(HEAD // 2)), is_inside, PARTS, PART_STRIDE)
    turned = tl.where(dims < HEAD // 2, -partner, partner) * tl.load(sin + dims, dims < HEAD)
    return load_sum(source, is_inside, PARTS, PART_STRIDE) * tl.load(cos + dims, dims < HEAD) + turned
