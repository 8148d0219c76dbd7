"""Loads the weights, and constant-folds all that depends only on them, one result at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from autodeploy.base import progress
from autodeploy.kernels import memory
from autodeploy.kernels.ops import packing
from autodeploy.kernels.weight_format import WeightFormat
from autodeploy.transforms.ir.context import Context, PackedMatrix
from autodeploy.transforms.ir.edit import add_attribute
from autodeploy.transforms.ir.graph import arguments, is_static, numel, shape, value
from autodeploy.transforms.ir.operands import note_operands
from autodeploy.transforms.ir.stored_weights import evaluate
from autodeploy.transforms.weights.compute import matrix_of, pack_into, pieces_of
from autodeploy.transforms.weights.recipe import Recipe, input_orders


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


def take_recipe(module: GraphModule) -> Recipe | None:
    """That of a graph that has just been loaded. `None` on the meta device."""
    return module.meta.pop("recipe", None)


def load_weights(module: GraphModule, context: Context) -> int:
    note_operands(module, context)
    needed = static_inputs(module)
    originals = {str(node.target).split(".")[0] for node in module.graph.find_nodes(op="get_attr")}
    matrices = [node for node in needed if node.target is packing.pack and _packed_name(node) not in context.shared]
    specs = [(shape(node), value(node).dtype) for node in matrices]
    arena = memory.allocate(specs, huge_pages=True, on_meta=context.on_meta, gpu=context.gpu)
    destinations = dict(zip(matrices, arena, strict=True))

    orders = {}

    def rows(node: Node) -> Iterator[packing.PlacedRows]:
        for piece, places in pieces_of(node):
            matrix = matrix_of(piece, module, context)
            if (order := input_orders(matrix)) is not None:
                orders[piece] = order
            yield places, matrix

    def load(node: Node) -> Any:
        if context.on_meta:
            return value(node).contiguous()
        if node in destinations:
            pack_into(destinations[node], node, rows(node))
            return destinations[node]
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
    if not context.on_meta:
        own = {node: loaded[node] for node in needed if node in destinations or node.target is not packing.pack}
        module.meta["recipe"] = Recipe(module, context, own, orders)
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
