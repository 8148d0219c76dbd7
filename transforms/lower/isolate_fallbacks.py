"""Gathers the ops that have no kernel into submodules that ATen runs one row at a time."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import outputs_of
from autodeploy.transforms.ir.graph import arguments, aten, is_float_activation, is_static, shape, value
from autodeploy.transforms.ir.module_names import enclosing_name
from autodeploy.transforms.ir.pattern import is_engine_op


class _OnDevice(Interpreter):
    """Runs a graph that was traced on the CPU on another device, by overriding each node's `device` argument."""

    def __init__(self, module: GraphModule, device: torch.device) -> None:
        super().__init__(module)
        self._device = device
        self.extra_traceback = False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return target(*args, **{**kwargs, "device": self._device} if "device" in kwargs else kwargs)


class PerRow(torch.nn.Module):
    """Runs `body` on each row alone, on one thread, so that ATen's rounding cannot depend on the batch."""

    def __init__(self, body: GraphModule) -> None:
        super().__init__()
        self.body = body
        self._shared = [node.meta["static"] for node in body.graph.find_nodes(op="placeholder")]
        self._meta_tensors = value(body.graph.output_node())

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        paired = list(zip(inputs, self._shared, strict=True))
        first = next(x for x, shared in paired if not shared)
        outputs = tuple(first.new_empty(len(first), *like.shape[1:], dtype=like.dtype) for like in self._meta_tensors)
        body = self.body if first.is_cpu else _OnDevice(self.body, first.device).run
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            for row in range(len(first)):
                # A copy gives every row the same alignment.
                results = body(*(x if shared else x[row : row + 1].clone() for x, shared in paired))
                for output, result in zip(outputs, results, strict=True):
                    output[row : row + 1] = result
        finally:
            torch.set_num_threads(threads)
        return outputs


def fallback_ops(module: GraphModule) -> list[str]:
    """The names of the ops that a graph leaves to ATen."""
    nodes = [node for part in module.children() if isinstance(part, PerRow) for node in part.body.graph.nodes]
    return sorted({node.target.__name__.split(".")[0] for node in nodes if node.op == "call_function"} - {"getitem"})


def _has_kernel(node: Node) -> bool:
    if node.target is operator.getitem:
        return _has_kernel(node.all_input_nodes[0])
    if node.target is aten.narrow.default:
        return is_float_activation(node) and arguments(node)[1] == 1 and shape(node)[:-1] == (1,)
    return is_engine_op(node)


def _as_rows(graph: Graph, node: Node, meta_tensor: torch.Tensor) -> tuple[Node, torch.Tensor]:
    if meta_tensor.shape[:1] == (1,):
        return node, meta_tensor
    return graph.call_function(aten.reshape.default, (node, [1, -1])), meta_tensor.reshape(1, -1)


def _extract(module: GraphModule, island: list[Node], before: Node, name: str, shapes: dict[Node, list[int]]) -> None:
    """Replaces `island`, a group of fallback ops, with one `PerRow` call.

    `shapes` records the original shapes of the results that earlier islands flattened into rows.
    """
    members = set(island)
    inputs = list(dict.fromkeys(source for node in island for source in node.all_input_nodes if source not in members))
    results = [node for node in island if not members.issuperset(node.users)]
    body = Graph()
    copies = {source: body.placeholder(source.name) for source in inputs}
    for source in inputs:
        copies[source].meta["static"] = is_static(source)
        if source in shapes:
            copies[source] = body.call_function(aten.reshape.default, (copies[source], shapes[source]))
    for node in island:
        copies[node] = body.node_copy(node, copies.__getitem__)
    returned, meta_tensors = zip(*(_as_rows(body, copies[node], value(node)) for node in results), strict=True)
    body.output(returned).meta["val"] = meta_tensors

    module.add_submodule(name, PerRow(GraphModule({}, body)))
    with module.graph.inserting_before(before):
        call = module.graph.call_module(name, tuple(inputs))
    call.meta.update(val=meta_tensors, static=False, module=enclosing_name(island))
    for node, output in zip(results, outputs_of(before, call), strict=True):
        output.meta["module"] = call.meta["module"]
        if shape(output) != shape(node):
            shapes[output] = list(shape(node))
        node.replace_all_uses_with(output, delete_user_cb=lambda user: user not in members)
    for node in reversed(island):
        module.graph.erase_node(node)


def isolate_fallbacks(module: GraphModule, context: Context) -> int:
    # A node's level counts the kernels on the longest path to it. ATen ops of one level need no kernel between them.
    levels: dict[Node, int] = defaultdict(int)
    nodes = [node for node in module.graph.nodes if node.op == "call_function" and not is_static(node)]
    islands = defaultdict(list)
    for node in nodes:
        levels[node] = max(levels[source] for source in node.all_input_nodes) + _has_kernel(node)
        if not _has_kernel(node):
            islands[levels[node]].append(node)
    if not islands:
        return 0
    for node in sorted(nodes, key=lambda node: (levels[node], not _has_kernel(node))):
        module.graph.output_node().prepend(node)
    shapes: dict[Node, list[int]] = {}
    for number, level in enumerate(sorted(islands)):
        _extract(module, islands[level], islands[level][-1].next, f"per_row_{number}", shapes)
    return len(islands)
