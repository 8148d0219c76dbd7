"""Edits a graph, and keeps each node's example value, module name and static flag up to date."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.transforms.ir.graph import aten, call_with, calls, numel, shape, unshaped, value
from autodeploy.transforms.ir.module_names import module_name


def mark_static(node: Node) -> None:
    """Sets the flag that `is_static` reads, from the node's inputs."""
    inputs_static = all(source.meta["static"] for source in node.all_input_nodes)
    node.meta["static"] = node.op in ("get_attr", "call_function") and inputs_static


def emit(before: Node, op: Any, *args: Any, val: Any = None, **kwargs: Any) -> Node:
    """Inserts a call in front of `before`. Its example value is `val`, or else computed on the meta device."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    node.meta["val"] = call_with(node, value) if val is None else val
    node.meta["nn_module_stack"] = before.meta.get("nn_module_stack", {})
    node.meta["module"] = module_name(before)
    mark_static(node)
    return node


def emit_filled(before: Node, length: int, fill: float) -> Node:
    """Inserts a constant vector."""
    return emit(before, aten.full.default, [length], float(fill), val=torch.empty(length, device="meta"))


def emit_range(before: Node, length: int) -> Node:
    """Inserts the vector of floats 0, 1, 2 and so on."""
    return emit(before, aten.arange.default, length, dtype=torch.float32, val=torch.empty(length, device="meta"))


def outputs_of(before: Node, call: Node) -> list[Node]:
    """Inserts a `getitem` for each result of a call that returns a tuple."""
    return [emit(before, operator.getitem, call, index) for index in range(len(value(call)))]


def reshaped(before: Node, node: Node, sizes: Iterable[int]) -> Node:
    source = unshaped(node)
    sizes = tuple(sizes)
    return source if shape(source) == sizes else emit(before, aten.reshape.default, source, list(sizes))


def as_row(before: Node, node: Node) -> Node:
    """The node reshaped to `[1, width]`."""
    return reshaped(before, node, (1, numel(node)))


def as_vector(before: Node, node: Node | None) -> Node | None:
    return None if node is None else reshaped(before, node, (numel(node),))


def replace(old: Node, new: Node) -> None:
    """Gives the users of `old` the values of `new`, in the shape that they expect."""
    old.replace_all_uses_with(reshaped(old, new, shape(old)))
    old.graph.erase_node(old)


def make_fused(node: Node, **keywords: Any) -> None:
    """Turns a call into one of its op's fused form, with these keywords."""
    node.target = ops.FUSED.get(node.target, node.target)
    node.kwargs = {**node.kwargs, **keywords}


def add_input(module: GraphModule, name: str, *sizes: int, dtype: torch.dtype = torch.int64) -> Node:
    """Appends an argument to the graph, unless an earlier pass has."""
    if found := module.graph.find_nodes(op="placeholder", target=name):
        return found[0]
    with module.graph.inserting_after(module.graph.find_nodes(op="placeholder")[-1]):
        node = module.graph.placeholder(name)
    node.meta.update(val=torch.empty(sizes, dtype=dtype, device="meta"), static=False)
    return node


def add_attribute(module: GraphModule, before: Node, name: str, tensor: torch.Tensor) -> Node:
    """Registers a tensor on the module, and inserts a node that reads it."""
    if hasattr(module, name):
        raise RuntimeError(f"the graph already has an attribute {name}")
    module.register_buffer(name, tensor)
    with module.graph.inserting_before(before):
        node = module.graph.get_attr(name)
    node.meta.update(val=torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), static=True)
    return node


def tidy(module: GraphModule) -> None:
    """Collapses chains of reshapes and removes dead nodes, which makes consecutive row ops adjacent."""
    for node in module.graph.nodes:
        if node.op == "call_function" and "val" not in node.meta:
            node.meta["val"] = call_with(node, value)
        if node.op == "call_function" and "module" not in node.meta:  # Plain FX has added it.
            node.meta["module"] = module_name(max(node.all_input_nodes, default=node.next))
        mark_static(node)
    for node in calls(module, aten.reshape.default):
        source = unshaped(node)
        if shape(source) == shape(node):
            node.replace_all_uses_with(source)
        else:
            node.update_arg(0, source)
    module.graph.eliminate_dead_code()
