"""Ops in which each output row depends on one input row."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.kernels.ops.registry import REFERENCES, define, like_first


def _two_like_first(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return like_first(x), like_first(x)


@define(like_first)
def rms_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """Normalises each group of `len(weight)` columns: the whole row, or one attention head."""
    normed = functional.rms_norm(x.unflatten(1, (-1, len(weight))), weight.shape, weight, eps)
    return (normed if bias is None else normed + bias).flatten(1)


@define(like_first)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return functional.layer_norm(x.unflatten(1, (-1, len(weight))), weight.shape, weight, bias, eps).flatten(1)


@define(_two_like_first)
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """The norm of the sum, and the sum."""
    return REFERENCES[rms_norm](x + residual, weight, bias, eps), x + residual


@define(_two_like_first)
def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    return REFERENCES[layer_norm](x + residual, weight, bias, eps), x + residual


def _fake_angles(positions: Tensor, frequencies: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return _two_like_first(frequencies.new_empty(positions.shape[0], 2 * frequencies.shape[0]))


@define(_fake_angles)
def rope_angles(positions: Tensor, frequencies: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The cosines and sines that `rope` takes."""
    angles = torch.outer(positions.float(), frequencies).repeat(1, 2)
    return angles.cos() * scale, angles.sin() * scale


@define(like_first)
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates the two halves of each head, whose width is that of `cos`."""
    heads = x.unflatten(1, (-1, cos.shape[1]))
    first, second = heads.chunk(2, dim=2)
    return (heads * cos[:, None] + torch.cat([-second, first], dim=2) * sin[:, None]).flatten(1)


@define(lambda x, rows: x.new_empty(rows.shape[0], *x.shape[1:]))
def gather_rows(x: Tensor, rows: Tensor) -> Tensor:
    return x[rows]


@define(like_first)
def replace_rows(x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """A copy of `x` with these rows replaced by `values`. Without any `rows`, `values` may have any width."""
    return x.index_copy(0, rows, values) if len(rows) else x.clone()
