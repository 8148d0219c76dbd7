"""A product's *tail*: pointwise ops that a GPU applies to its result before storing it.

It is written as an expression of `x`, `y` and numbers, such as `mul(silu(x), y)`. Its functions are `add`, `mul`,
`where`, and the kinds that `activation`, `unary` and `binary` take.
"""

import ast
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from autodeploy.kernels.ops.pointwise import ACTIVATIONS, BINARY, UNARY, activation, add, binary, mul, unary, where

T = TypeVar("T")

_OPS = {"add": add, "mul": mul, "where": where}
_OPS_WITH_A_KIND = dict.fromkeys(ACTIVATIONS, activation) | dict.fromkeys(UNARY, unary) | dict.fromkeys(BINARY, binary)


def fold_tail(tail: str, x: T, y: T, number: Callable[[float], T], function: Callable[[str, list[T]], T]) -> T:
    """Works the expression out from its leaves, with these meanings for its numbers and its functions."""

    def fold(node: ast.expr) -> T:
        match node:
            case ast.Name("x"):
                return x
            case ast.Name("y"):
                return y
            case ast.Call(ast.Name(name), operands, []) if name in _OPS or name in _OPS_WITH_A_KIND:
                return function(name, list(map(fold, operands)))
        return number(float(ast.unparse(node)))

    return fold(ast.parse(tail, mode="eval").body)


def run_tail(call: Callable[..., Any], tail: str, x: Tensor, y: Any) -> Tensor:
    """In plain ops, each of which is given to `call` with its arguments."""

    def function(name: str, operands: list[Tensor]) -> Tensor:
        return call(_OPS[name], *operands) if name in _OPS else call(_OPS_WITH_A_KIND[name], *operands, name)

    return fold_tail(tail, x, y, lambda number: torch.full_like(x, number), function)
