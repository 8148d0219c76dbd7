"""Serialises a graph as JSON and tensors, and reads it back. A stored graph can name ops, but never run code."""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from autodeploy.kernels.private_torch import OpOverload
from autodeploy.transforms.ir.graph import IDLE_LAYERS
from autodeploy.transforms.lower.isolate_fallbacks import PerRow

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def _encode(item: Any) -> Any:
    if isinstance(item, Node):
        return {"node": item.name}
    if isinstance(item, torch.Tensor):
        return {"meta_tensor": [list(item.shape), _encode(item.dtype)]}
    if isinstance(item, _TORCH_CONSTANTS):
        return {"torch": str(item).removeprefix("torch.")}
    if isinstance(item, torch.device):
        return {"device": str(item)}
    if isinstance(item, OpOverload):
        return {"op": str(item)}
    if item is operator.getitem:
        return {"getitem": None}
    if isinstance(item, tuple):
        return {"tuple": [_encode(part) for part in item]}
    if isinstance(item, dict):
        return {"dict": {key: _encode(part) for key, part in item.items()}}
    if isinstance(item, list):
        return [_encode(part) for part in item]
    if item is None or isinstance(item, int | float | str):
        return item
    raise ValueError(f"{item!r} cannot be stored")


def _decode(item: Any, nodes: dict[str, Node]) -> Any:
    if isinstance(item, list):
        return [_decode(part, nodes) for part in item]
    match item:
        case {"node": name}:
            return nodes[name]
        case {"tuple": parts}:
            return tuple(_decode(parts, nodes))
        case {"dict": parts}:
            return {key: _decode(part, nodes) for key, part in parts.items()}
        case {"meta_tensor": [shape, dtype]}:
            return torch.empty(shape, dtype=_decode(dtype, nodes), device="meta")
        case {"torch": name} if isinstance(getattr(torch, name), _TORCH_CONSTANTS):
            return getattr(torch, name)
        case {"device": name}:
            return torch.device(name)
        case {"op": name}:
            namespace, op, overload = name.split(".")
            return getattr(getattr(getattr(torch.ops, namespace), op), overload)
        case {"getitem": None}:
            return operator.getitem
    return item


def dump(module: GraphModule) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Returns the graph as JSON data, and its constants. Weights not yet loaded appear only as meta tensors."""
    nodes = []
    for node in module.graph.nodes:
        meta = {key: node.meta[key] for key in ("val", "static", "module", "place_among_heads") if key in node.meta}
        nodes.append([node.op, node.name, *_encode([node.target, node.args, node.kwargs, meta])])
    bodies = {name: dump(part.body)[0] for name, part in module.named_children() if isinstance(part, PerRow)}
    attributes = {node.target: module.get_buffer(node.target) for node in module.graph.find_nodes(op="get_attr")}
    constants = {name: tensor.contiguous().clone() for name, tensor in attributes.items() if not tensor.is_meta}
    return {"nodes": nodes, "bodies": bodies, IDLE_LAYERS: module.meta.get(IDLE_LAYERS, [])}, constants


def load(description: dict[str, Any], constants: dict[str, torch.Tensor]) -> GraphModule:
    """Rebuilds a graph from what `dump` returned."""
    graph = Graph()
    nodes: dict[str, Node] = {}
    attributes: dict[str, Any] = {name: PerRow(load(body, {})) for name, body in description["bodies"].items()}
    for op, name, *encoded in description["nodes"]:
        target, args, kwargs, meta = _decode(encoded, nodes)
        nodes[name] = graph.create_node(op, target, args, kwargs, name)
        nodes[name].meta = meta
        if op == "get_attr":
            attributes[target] = constants.get(target, meta["val"])
    module = GraphModule(attributes, graph)
    module.meta[IDLE_LAYERS] = description[IDLE_LAYERS]
    return module
