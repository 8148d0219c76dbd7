"""Rewrites complex-valued RoPE as arithmetic on pairs of real numbers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import emit, reshaped
from autodeploy.transforms.ir.graph import arguments, aten, shape
from autodeploy.transforms.lower.inline import inline, trace


def _polar(radius: Tensor, angle: Tensor) -> Tensor:
    return torch.stack([radius * angle.cos(), radius * angle.sin()], -1)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return a * b[..., :1] + a.flip(-1) * torch.cat([-b[..., 1:], b[..., 1:]], -1)


def split_complex(module: GraphModule, context: Context) -> int:
    pairs: dict[Any, Node] = {}
    traces = {}

    def apply(before: Node, function: Callable[..., Tensor], *inputs: Node) -> Node:
        if (key := (function, *map(shape, inputs))) not in traces:
            traces[key] = trace(function, inputs)
        return inline(before, traces[key], inputs)[0]

    matches = 0
    for node in list(module.graph.nodes):
        first, second, *_ = *arguments(node), None, None
        is_split = isinstance(first, Node) and first in pairs
        if node.target is aten.view_as_complex.default:
            pairs[node] = arguments(node)[0]
        elif node.target is aten.polar.default:
            pairs[node] = apply(node, _polar, *arguments(node))
        elif is_split and node.target is aten.reshape.default:
            pairs[node] = reshaped(node, pairs[first], (*shape(node), 2))
        elif is_split and node.target is aten.mul.Tensor and isinstance(second, int | float):
            pairs[node] = emit(node, aten.mul.Tensor, pairs[first], second)
        elif is_split and node.target is aten.mul.Tensor and second in pairs:
            pairs[node] = apply(node, _product, pairs[first], pairs[second])
        elif is_split and node.target is aten.view_as_real.default:
            node.replace_all_uses_with(pairs[first])
            matches += 1
    return matches
