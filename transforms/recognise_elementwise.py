"""Puts the remaining sums, products, column slices and joins into row form, where kernels can run them."""

from typing import Any

from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.transforms.context import Context
from autodeploy.transforms.graph import (
    arguments,
    as_row,
    as_vector,
    aten,
    calls,
    emit,
    emit_filled,
    is_float_activation,
    is_static,
    numel,
    replace,
    shape,
    value,
)

_BINARY: dict[Any, Any] = {aten.add.Tensor: ops.add, aten.mul.Tensor: ops.mul}


def _second_operand(node: Node, operand: Any) -> Node | None:
    if isinstance(operand, int | float):
        return emit_filled(node, numel(node), operand)
    if is_static(operand) and value(operand).dtype == value(node).dtype:
        return as_vector(node, emit(node, aten.expand.default, operand, list(shape(node))))
    return as_row(node, operand) if is_float_activation(operand) and numel(operand) == numel(node) else None


def _rewrite_binary(node: Node) -> bool:
    a, b, *scale = arguments(node)
    if is_static(a):
        a, b = b, a
    if scale not in ([], [1]) or not (is_float_activation(node) and is_float_activation(a)) or numel(a) != numel(node):
        return False
    if (operand := _second_operand(node, b)) is None:
        return False
    replace(node, emit(node, _BINARY[node.target], as_row(node, a), operand))
    return True


def _rewrite_slice(node: Node) -> bool:
    x, dim, start, length = arguments(node)
    if not is_float_activation(x) or any(size != 1 for size in shape(x)[:dim]):
        return False
    stride = numel(x) // shape(x)[dim]
    replace(node, emit(node, aten.narrow.default, as_row(node, x), 1, start * stride, length * stride))
    return True


def _rewrite_join(node: Node) -> bool:
    parts, dim = arguments(node)
    if not all(map(is_float_activation, parts)) or any(size != 1 for size in shape(node)[:dim]):
        return False
    joined, *later = (as_row(node, part) for part in parts)
    for part in later:
        joined = emit(node, ops.concat, joined, part)
    replace(node, joined)
    return True


def recognise_elementwise(module: GraphModule, context: Context) -> int:
    rewrites: dict[Any, Any] = {aten.narrow.default: _rewrite_slice, aten.cat.default: _rewrite_join}
    return sum(rewrites.get(node.target, _rewrite_binary)(node) for node in calls(module, *rewrites, *_BINARY))
