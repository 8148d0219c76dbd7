"""Recognises RMSNorm, LayerNorm and the L2 norm over a tensor's last dimension."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import as_row, as_vector, emit, emit_filled, replace
from autodeploy.transforms.ir.graph import arguments, aten, calls, is_float_activation, is_static, numel, shape
from autodeploy.transforms.ir.pattern import Call, add, match, mul, only_user

_MEAN_SQUARE = add(Call(aten.mean.dim, Call(aten.pow.Tensor_Scalar, "x", 2), [-1], True), "eps")
_RMS = (mul("x", Call(aten.rsqrt.default, _MEAN_SQUARE)), mul("x", Call(aten.pow.Tensor_Scalar, _MEAN_SQUARE, -0.5)))
_L2 = mul("x", Call(aten.rsqrt.default, add(Call(aten.sum.dim_IntList, mul("x", "x"), [-1], True), "eps")))


def _fits(x: Node, parameter: Any) -> bool:
    return is_static(parameter) and shape(parameter)[-1:] == shape(x)[-1:] == (numel(parameter),)


def _rewrite(node: Node, op: Any, x: Node, weight: Node | None, bias: Node | None, eps: Any) -> bool:
    parameters_fit = all(given is None or _fits(x, given) for given in (weight, bias))
    if not (is_float_activation(x) and parameters_fit and isinstance(eps, int | float)):
        return False
    scale = as_vector(node, weight) or emit_filled(node, shape(x)[-1], 1)
    replace(node, emit(node, op, as_row(node, x), scale, as_vector(node, bias), float(eps)))
    return True


def _rewrite_handwritten(node: Node) -> bool:
    found = match(_RMS[0], node) or match(_RMS[1], node)
    if not found:
        return False
    weight = None
    if user := only_user(node, aten.mul.Tensor):
        other = next((factor for factor in user.args if factor is not node), None)
        if isinstance(other, Node) and _fits(node, other) and is_float_activation(user):
            node = user
            weight = other
    return _rewrite(node, ops.rms_norm, found["x"], weight, None, found["eps"])


def _rewrite_l2(node: Node) -> bool:
    """It is an RMSNorm with a constant weight, which also takes in a division that follows."""
    found = match(_L2, node)
    if not (found and is_float_activation(found["x"]) and isinstance(found["eps"], float)):
        return False
    width = shape(node)[-1]
    scale = width**-0.5
    if (user := only_user(node, aten.div.Tensor)) and isinstance(divisor := user.args[1], float):
        node = user
        scale /= divisor
    return _rewrite(node, ops.rms_norm, found["x"], emit_filled(node, width, scale), None, found["eps"] / width)


def _rewrite_builtin(node: Node) -> bool:
    if node.target is aten.layer_norm.default:
        x, dims, weight, bias, eps, _ = arguments(node)
        return len(dims) == 1 and _rewrite(node, ops.layer_norm, x, weight, bias, eps)
    x, dims, weight, eps = arguments(node)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return len(dims) == 1 and _rewrite(node, ops.rms_norm, x, weight, None, eps)


def recognise_norms(module: GraphModule, context: Context) -> int:
    builtin = sum(map(_rewrite_builtin, calls(module, aten.layer_norm.default, aten.rms_norm.default)))
    products = calls(module, aten.mul.Tensor)
    return builtin + sum(_rewrite_handwritten(node) or _rewrite_l2(node) for node in products if node.users)
