"""Repacks each GEMM and embedding weight into the kernels' layout and storage dtype. Tied weights stay shared."""

import functools
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.kernels.ops import packing
from autodeploy.transforms.context import Context
from autodeploy.transforms.graph import arguments, as_vector, aten, calls, emit, replace, shape

# These move values without changing them, so their results are exact in the checkpoint's type.
LAYOUT_OPS = (
    *(aten.cat.default, aten.t.default, aten.transpose.int, aten.reshape.default, aten.narrow.default),
    *(packing.interleave, packing.stack_experts),
)


def _exact_dtype(node: Node, module: GraphModule, context: Context) -> torch.dtype:
    """The dtype that holds a static node without rounding: its stored 16-bit one where possible, else float32."""
    if node.op == "get_attr" and module.get_buffer(str(node.target)).is_meta:
        stored = context.weights.dtype(str(node.target))
        return stored if stored in (torch.float16, torch.bfloat16) else torch.float32
    if node.target in LAYOUT_OPS:
        return functools.reduce(torch.promote_types, (_exact_dtype(n, module, context) for n in node.all_input_nodes))
    return torch.float32


def _is_named(node: Node, patterns: Sequence[str]) -> bool:
    if node.op == "get_attr":
        return any(fnmatchcase(str(node.target), pattern) for pattern in patterns)
    return any(_is_named(source, patterns) for source in node.all_input_nodes)


def pack_weights(module: GraphModule, context: Context, *, unrounded: Sequence[str] = ()) -> int:
    """Inserts the packing ops, and switches GEMMs and embeddings to their packed forms.

    The target's weights whose names match a pattern in `unrounded` keep their stored dtype, as do any fused with them.
    """
    if not isinstance(unrounded, list | tuple) or not all(isinstance(pattern, str) for pattern in unrounded):
        raise ValueError(f"unrounded must be a list of patterns, such as ['*.down_proj.weight']; got {unrounded!r:.80}")
    unrounded = unrounded if context.graph == "target" else ()
    for pattern in unrounded:
        if not any(_is_named(node, [pattern]) for node in module.graph.find_nodes(op="get_attr")):
            raise ValueError(f"unrounded has the pattern {pattern!r}, which fits no weight of the target")
    packed: dict[Node, Node] = {}

    def pack(before: Node, weight: Node) -> Node:
        if weight not in packed:
            rounded = None if _is_named(weight, unrounded) else context.weight_dtype
            dtype = rounded or _exact_dtype(weight, module, context)
            if weight.op == "get_attr" and weight.target in context.shared:
                dtype = context.shared[str(weight.target)].dtype
            packed[weight] = emit(before, packing.pack, weight, dtype, context.gpu is not None)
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
    for node in calls(module, ops.expert_linear):
        x, chosen, weights, bias = arguments(node)
        stacked = pack(node, emit(node, packing.stack_experts, weights))
        replace(node, emit(node, ops.packed_expert_linear, x, chosen, stacked, *shape(weights), as_vector(node, bias)))
    return len(packed)
