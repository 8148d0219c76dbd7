"""Gives each matmul and lookup its weight in the kernels' layout and storage type. Tied weights stay shared."""

import functools

import torch
from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.kernels.ops import packing
from autodeploy.transforms.context import Context
from autodeploy.transforms.graph import arguments, aten, calls, emit, replace, shape

# These move values without changing them, so their results are exact in the checkpoint's type.
LAYOUT_OPS = (aten.cat.default, aten.t.default, aten.reshape.default, aten.narrow.default, packing.interleave)


def _exact_dtype(node: Node, module: GraphModule, context: Context) -> torch.dtype:
    if node.op == "get_attr" and module.get_buffer(str(node.target)).is_meta:
        stored = context.weights.dtype(str(node.target))
        return stored if stored in (torch.float16, torch.bfloat16) else torch.float32
    if node.target in LAYOUT_OPS:
        return functools.reduce(torch.promote_types, (_exact_dtype(n, module, context) for n in node.all_input_nodes))
    return torch.float32


def pack_weights(module: GraphModule, context: Context) -> int:
    packed: dict[Node, Node] = {}

    def pack(before: Node, weight: Node) -> Node:
        if weight not in packed:
            dtype = context.weight_dtype or _exact_dtype(weight, module, context)
            if weight.op == "get_attr" and weight.target in context.shared:
                dtype = context.shared[str(weight.target)].dtype
            packed[weight] = emit(before, packing.pack, weight, dtype)
        return packed[weight]

    for node in calls(module, ops.embedding, ops.linear, ops.gated_linear):
        x, weight, *rest = arguments(node)
        outputs, inputs = shape(weight)
        if node.target is ops.embedding:
            replace(node, emit(node, ops.packed_embedding, x, pack(node, weight), outputs, inputs))
            continue
        gated = node.target is ops.gated_linear
        if gated:
            weight = emit(node, packing.interleave, weight, rest.pop(0))
        replace(node, emit(node, ops.packed_linear, x, pack(node, weight), outputs, gated, *rest))
    return len(packed)
