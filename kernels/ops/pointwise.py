"""Elementwise ops. An operand is a matrix, or a vector broadcast to all rows. Booleans are 0 and 1."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.kernels.ops.registry import define, like_first

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
# These go by their names in torch.
UNARY = (
    "abs",
    "exp",
    "tanh",
    "sigmoid",
    "sqrt",
    "log",
    "log1p",
    "expm1",
    "cos",
    "sin",
    "erf",
    "floor",
    "trunc",
    "round",
)
BINARY = ("sub", "div", "maximum", "minimum", "pow", "eq", "lt")


def matrix_among(*arguments: Any) -> Tensor:
    return next(x for x in arguments if isinstance(x, Tensor) and x.ndim == 2)


def _like_matrix(*arguments: Any) -> Tensor:
    return like_first(matrix_among(*arguments))


@define(like_first)
def activation(x: Tensor, kind: str) -> Tensor:
    return ACTIVATIONS[kind](x)


@define(_like_matrix)
def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


@define(_like_matrix)
def mul(a: Tensor, b: Tensor) -> Tensor:
    return a * b


@define(like_first)
def unary(x: Tensor, kind: str) -> Tensor:
    """The elementwise function `kind`. The kernel's `exp` is 0 below -87, and grows no further past 88."""
    return getattr(torch, kind)(x)


@define(_like_matrix)
def binary(a: Tensor, b: Tensor, kind: str) -> Tensor:
    return getattr(torch, kind)(a, b).float()


@define(_like_matrix)
def where(flags: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(flags != 0, a, b)
