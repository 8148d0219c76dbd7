"""Recognises linear layers, however they are written, MoE expert GEMMs and embedding lookups."""

import torch
from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import as_row, as_vector, emit, emit_filled, emit_range, replace, reshaped
from autodeploy.transforms.ir.graph import arguments, aten, calls, is_float_activation, is_static, numel, shape, value


def _is_matrix(node: Node) -> bool:
    return is_static(node) and len(shape(node)) == 2 and value(node).dtype == torch.float32


def _rewrite_gemm(node: Node) -> bool:
    if node.target is aten.linear.default:
        x, weight, bias = arguments(node)
    elif node.target is aten.addmm.default:
        bias, x, weight, *scales = arguments(node)
        if scales != [1, 1]:
            return False
    else:
        x, weight = arguments(node)
        bias = None
    if not (is_float_activation(x) and _is_matrix(weight) and numel(x)):
        return False
    if bias is not None and not (is_static(bias) and numel(bias) == shape(node)[-1]):
        return False
    if node.target is not aten.linear.default:
        weight = emit(node, aten.t.default, weight)
    if (count := numel(x) // shape(x)[-1]) == 1:
        replace(node, emit(node, ops.linear, as_row(node, x), weight, as_vector(node, bias), "none"))
    else:  # Several vectors per token are treated as that many slots of a single expert.
        expert = reshaped(node, weight, (1, *shape(weight))), bias and as_row(node, bias)
        replace(node, emit(node, ops.expert_linear, as_row(node, x), emit_filled(node, count, 0), *expert))
    return True


def _rewrite_matrix_first(node: Node) -> bool:
    """Rewrites `weight @ x`, where x is a column."""
    weight, x = arguments(node)
    if not (_is_matrix(weight) and is_float_activation(x) and numel(x) == shape(weight)[1]):
        return False
    replace(node, emit(node, ops.linear, as_row(node, x), weight, None, "none"))
    return True


def _rewrite_experts(node: Node) -> bool:
    """Rewrites a batched GEMM over all experts. The router zeroes the unchosen ones, which the kernel skips."""
    x, weights = arguments(node)
    if not (is_float_activation(x) and is_static(weights) and len(shape(weights)) == 3):
        return False
    count, inputs, _ = shape(weights)
    if shape(x)[-3:] != (count, 1, inputs) or numel(x) != count * inputs:
        return False
    chosen = emit_range(node, count)
    row = as_row(node, x)
    replace(node, emit(node, ops.expert_linear, row, chosen, emit(node, aten.transpose.int, weights, 1, 2), None))
    return True


def _rewrite_embedding(node: Node) -> bool:
    weight, ids, *_ = arguments(node)
    if not _is_matrix(weight) or is_static(ids) or numel(ids) != 1 or value(ids).dtype != torch.int64:
        return False
    replace(node, emit(node, ops.embedding, as_vector(node, ids), weight))
    return True


def recognise_linear(module: GraphModule, context: Context) -> int:
    experts = sum(map(_rewrite_experts, calls(module, aten.bmm.default, aten.matmul.default)))
    columns = sum(map(_rewrite_matrix_first, calls(module, aten.matmul.default)))
    gemms = calls(module, aten.linear.default, aten.addmm.default, aten.mm.default, aten.matmul.default)
    embeddings = sum(map(_rewrite_embedding, calls(module, aten.embedding.default)))
    return experts + columns + sum(map(_rewrite_gemm, gemms)) + embeddings
