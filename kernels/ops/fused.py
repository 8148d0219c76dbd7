"""The fused forms of ops, in which a GPU kernel also does a neighbour's work, with the same bits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autodeploy.kernels.ops.dense import packed_expert_linear, packed_linear
from autodeploy.kernels.ops.lora import add_lora
from autodeploy.kernels.ops.paged import paged_attention
from autodeploy.kernels.ops.registry import define_fused
from autodeploy.kernels.ops.rowwise import rope
from autodeploy.kernels.ops.tail import run_tail


def _whole(x: Any) -> Any:
    """Rows that came in parts, added in order. Any other argument is left as it is."""
    return functools.reduce(torch.add, x.float().unbind(2)) if isinstance(x, Tensor) and x.ndim == 3 else x


def _product(
    call: Callable[..., Any], op: Any, x: Tensor, *args: Any, dtype: torch.dtype | None = None, in_parts: bool = False,
    tail: str | None = None, operand: Tensor | None = None, feeds_gate: bool = False,
) -> Tensor:  # fmt: skip
    """`x` may be rounded already. The result goes through `tail`, whose `y` is `operand`, and is rounded to `dtype`.

    With `in_parts` it is `[rows, width, parts]`, for its readers to add. A kernel leaves as many parts as suits it.
    With `feeds_gate`, a kernel rounds its sums as it would a gated product's.
    """
    result = call(op, x.float(), *args)
    result = (run_tail(call, tail, result, operand) if tail else result).to(dtype)
    return result[..., None] if in_parts else result


def _experts(
    call: Callable[..., Any], op: Any, x: Tensor, chosen: Tensor, *args: Any, skips_zeros: bool = True,
    routes: Tensor | None = None, tail: str | None = None, pairs: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """`routes` come from `route_slots`. They and `skips_zeros` change only the speed.

    With `pairs`, the tail's `x` and `y` are half of each expert's outputs each: those from the first number on, and
    those from the second, in steps of the third.
    """
    first = second = result = call(op, x.float(), chosen, *args)
    if pairs:
        *starts, step = pairs
        by_slot = result.unflatten(1, (chosen.shape[-1], -1))
        halves = (by_slot[..., start::step][..., : by_slot.shape[2] // 2] for start in starts)
        first, second = (half.flatten(1).contiguous() for half in halves)
    return (run_tail(call, tail, first, second) if tail else result).to(dtype)


def _attention(
    call: Callable[..., Any], op: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any,
    angles: Sequence[Tensor] | None = None, dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """`q`, `k` and `v` may come in parts. With `angles`, the first two go through `rope`."""
    q, k = (call(rope, _whole(x), *angles) if angles else _whole(x) for x in (q, k))
    return call(op, q, k, _whole(v), *args).to(dtype)


def _lora(
    call: Callable[..., Any], op: Any, y: Tensor, x: Tensor, *args: Any, dtype: torch.dtype | None = None
) -> Tensor:  # fmt: skip
    """`y` may come in parts, and it and `x` may be rounded already."""
    return call(op, _whole(y).float(), x.float() if x.is_floating_point() else x, *args).to(dtype)


FUSED = {
    packed_linear: define_fused(
        packed_linear,
        "ScalarType? dtype=None, bool in_parts=False, str? tail=None, Tensor? operand=None, bool feeds_gate=False",
        _product,
    ),
    packed_expert_linear: define_fused(
        packed_expert_linear,
        "bool skips_zeros=True, Tensor? routes=None, str? tail=None, int[]? pairs=None, ScalarType? dtype=None",
        _experts,
    ),
    paged_attention: define_fused(paged_attention, "Tensor[]? angles=None, ScalarType? dtype=None", _attention),
    add_lora: define_fused(add_lora, "ScalarType? dtype=None", _lora),
}
