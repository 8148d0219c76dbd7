"""Decomposes an op that has no kernel into simpler ops, if all of those can be lowered to kernels."""

from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import mark_static
from autodeploy.transforms.ir.graph import call_with, value
from autodeploy.transforms.lower.inline import inline, trace
from autodeploy.transforms.lower.to_rows import is_lowerable


def _traced(node: Node) -> Graph | None:
    def call(*tensors: Any) -> Any:
        return call_with(node, dict(zip(node.all_input_nodes, tensors, strict=True)).get)

    try:
        graph = trace(call, node.all_input_nodes)
    except Exception:  # The op stays, and the warning about fallbacks names it.
        return None
    return None if graph.find_nodes(op="get_attr") else graph


def _signature(node: Node) -> tuple[Any, str]:
    sources = node.all_input_nodes
    return node.target, repr(map_arg((node.args, node.kwargs), lambda source: (sources.index(source), value(source))))


def decompose(module: GraphModule, context: Context) -> int:
    known: dict[tuple[Any, str], Graph | None] = {}  # Layers repeat, and tracing is slow.
    matches = 0
    for node in list(module.graph.nodes):
        mark_static(node)  # An earlier op, such as `zeros_like`, may have turned out to be constant.
        if node.op != "call_function" or not node.users or is_lowerable(node):
            continue
        if (signature := _signature(node)) not in known:
            known[signature] = _traced(node)
        if (traced := known[signature]) is None:
            continue
        results, added = inline(node, traced, node.all_input_nodes)
        if not all(map(is_lowerable, added)):
            continue
        if isinstance(results, Node):
            node.replace_all_uses_with(results)
        for piece in list(node.users):
            piece.replace_all_uses_with(results[piece.args[1]])
        matches += 1
    return matches
