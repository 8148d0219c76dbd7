"""The fused forms of ops, in which a GPU kernel also does a neighbour's work, with the same bits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autodeploy.kernels.ops.dense import packed_linear
from autodeploy.kernels.ops.paged import paged_attention
from autodeploy.kernels.ops.registry import define_fused
from autodeploy.kernels.ops.rowwise import add_layer_norm, add_rms_norm, layer_norm, rms_norm, rope


def _rounded(call: Callable[..., Any], op: Any, x: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
    """The first result is rounded to `dtype`. A product's `x` may itself be such a result."""
    result = call(op, x.float(), *args)
    return (result[0].to(dtype), *result[1:]) if isinstance(result, tuple) else result.to(dtype)


def _rotated(
    call: Callable[..., Any], op: Any, q: Tensor, k: Tensor, *args: Any, angles: Sequence[Tensor] | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """With `angles`, `q` and `k` first go through `rope`."""
    q, k = (call(rope, x, *angles) if angles else x for x in (q, k))
    return _rounded(call, op, q, k, *args, dtype=dtype)


FUSED = {
    op: define_fused(op, "ScalarType? dtype=None", _rounded)
    for op in (rms_norm, layer_norm, add_rms_norm, add_layer_norm, packed_linear)
}
FUSED[paged_attention] = define_fused(paged_attention, "Tensor[]? angles=None, ScalarType? dtype=None", _rotated)
