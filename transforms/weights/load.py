"""Loads the weights, and constant-folds all that depends only on them, one result at a time."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from autodeploy.base import progress
from autodeploy.base.uploads import upload
from autodeploy.kernels import memory
from autodeploy.kernels.ops import packing
from autodeploy.kernels.weight_format import WeightFormat
from autodeploy.transforms.ir.context import Context, PackedMatrix
from autodeploy.transforms.ir.edit import add_attribute
from autodeploy.transforms.ir.graph import arguments, call_with, is_static, numel, shape, value
from autodeploy.transforms.ir.operands import note_operands
from autodeploy.transforms.ir.stored_weights import LAYOUT_OPS, evaluate, is_from_quantized


def _matrix(node: Node, module: GraphModule, context: Context) -> Any:
    """Computes a matrix to pack. Stored floats go to a GPU unchanged, and are concatenated there."""
    if is_from_quantized(node, module, context):
        return evaluate(node, module, context, widen=False)
    if node.target in LAYOUT_OPS:
        return call_with(node, lambda source: _matrix(source, module, context))
    return upload(evaluate(node, module, context, widen=False), context.gpu)


def _label(node: Node) -> str:
    """Names a loaded tensor after the first weight that went into it."""
    source = node
    while source.all_input_nodes:
        source = source.all_input_nodes[0]
    name = str(source.target).replace(".", "_") if source.op == "get_attr" else "constant"
    return f"{name}_{node.name}" if node.op != "get_attr" else f"{name}_loaded"


def _packed_name(node: Node) -> str:
    """The name of the stored matrix that the node packs unchanged, or "" if there is none."""
    is_whole = node.target is packing.pack and node.all_input_nodes[0].op == "get_attr"
    return str(node.all_input_nodes[0].target) if is_whole else ""


def packed_matrices(module: GraphModule) -> dict[str, PackedMatrix]:
    """The matrices that a loaded graph packed unchanged, by stored name. Another graph can share these."""
    nodes = [node for node in module.graph.find_nodes(op="get_attr") if node.meta.get("packs")]
    return {node.meta["packs"]: PackedMatrix(module.get_buffer(node.target), node.meta["format"]) for node in nodes}


def static_inputs(module: GraphModule) -> list[Node]:
    """The static nodes that the per-token ops read."""
    return [node for node in module.graph.nodes if is_static(node) and not all(map(is_static, node.users))]


def load_weights(module: GraphModule, context: Context) -> int:
    note_operands(module, context)
    needed = static_inputs(module)
    originals = {str(node.target).split(".")[0] for node in module.graph.find_nodes(op="get_attr")}
    matrices = [node for node in needed if node.target is packing.pack and _packed_name(node) not in context.shared]
    specs = [(shape(node), value(node).dtype) for node in matrices]
    arena = memory.allocate(specs, huge_pages=True, on_meta=context.on_meta, gpu=context.gpu)
    destinations = dict(zip(matrices, arena, strict=True))

    def load(node: Node) -> Any:
        if context.on_meta:
            return value(node).contiguous()
        if node in destinations:
            weight, *form = arguments(node)
            return packing.pack(_matrix(weight, module, context), *form, out=destinations[node])
        if node.target is packing.pack:
            return context.shared[_packed_name(node)].tensor
        # Copying releases the file's memory map.
        whole = evaluate(node, module, context, widen=True)
        return whole.to(context.gpu, copy=True, memory_format=torch.contiguous_format)

    loaded = {}
    with progress.stage(f"Loading the {context.graph}'s weights", sum(map(numel, needed))) as stage:
        # The largest go first, while there is room for their temporary copies.
        for node in sorted(needed, key=numel, reverse=True):
            loaded[node] = load(node)
            stage.advance(numel(node))
    for node in needed:
        first_use = min(user for user in node.users if not is_static(user))
        attribute = add_attribute(module, first_use, _label(node), loaded[node])
        attribute.meta["packs"] = _packed_name(node)
        if node.target is packing.pack:
            attribute.meta["format"] = WeightFormat.of(arguments(node)[1])
        node.replace_all_uses_with(attribute, delete_user_cb=lambda user: not is_static(user))
    module.graph.eliminate_dead_code()
    for name in originals:
        delattr(module, name)
    return len(needed)
