"""Finds products with a weight matrix, however spelled, and lookups in one."""

import torch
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
    is_float_activation,
    is_static,
    numel,
    replace,
    shape,
    value,
)


def _is_matrix(node: Node) -> bool:
    return is_static(node) and len(shape(node)) == 2 and value(node).dtype == torch.float32


def _rewrite_product(node: Node) -> bool:
    if node.target is aten.linear.default:
        x, weight, bias = arguments(node)
    elif node.target is aten.addmm.default:
        bias, x, weight, *scales = arguments(node)
        if scales != [1, 1]:
            return False
    else:
        (x, weight), bias = arguments(node), None
    if not (is_float_activation(x) and _is_matrix(weight) and numel(x) == shape(x)[-1]):
        return False
    if bias is not None and not (is_static(bias) and numel(bias) == numel(node)):
        return False
    if node.target is not aten.linear.default:
        weight = emit(node, aten.t.default, weight)
    replace(node, emit(node, ops.linear, as_row(node, x), weight, as_vector(node, bias), "none"))
    return True


def _rewrite_lookup(node: Node) -> bool:
    weight, ids, *_ = arguments(node)
    if not _is_matrix(weight) or is_static(ids) or numel(ids) != 1 or value(ids).dtype != torch.int64:
        return False
    replace(node, emit(node, ops.embedding, as_vector(node, ids), weight))
    return True


def recognise_linear(module: GraphModule, context: Context) -> int:
    products = calls(module, aten.linear.default, aten.addmm.default, aten.mm.default, aten.matmul.default)
    return sum(map(_rewrite_product, products)) + sum(map(_rewrite_lookup, calls(module, aten.embedding.default)))
