"""The submodule that stands for a fused region in a graph, and how a list of nodes becomes one."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.kernels.ops.operand import Operand
from autodeploy.kernels.ops.region import Filled, Input, Member, Region, Result, Starts
from autodeploy.kernels.private_torch import op_name
from autodeploy.transforms.ir.graph import arguments, attribute, value
from autodeploy.transforms.ir.module_names import enclosing_name, layer_name, module_name
from autodeploy.transforms.ir.operands import operands_of

_PLACE_IN_STEP = "graph", "phase"


class FusedRegion(torch.nn.Module):
    """Runs row ops as one generated GPU kernel. Each output is rounded to its one of `operands`."""

    def __init__(self, region: Region, members: Graph, constants: dict[str, Tensor]) -> None:
        super().__init__()
        self.region = region
        self.operands = (Operand(torch.float32),) * len(region.outputs)
        self._members = members
        self._constants = constants
        self._kernel: Any = None

    @property
    def body(self) -> GraphModule:
        """The members as they were before fusion, with the same inputs and outputs."""
        graph = Graph()
        graph.output(graph.graph_copy(self._members, {}))
        return GraphModule(self._constants, graph)

    def extra_repr(self) -> str:
        return ", ".join(op_name(member.op) for member in self.region.members)

    def unrounded(self) -> "FusedRegion":
        return FusedRegion(self.region, self._members, self._constants)

    def round_output(self, place: int, operand: Operand) -> None:
        self.operands = *self.operands[:place], operand, *self.operands[place + 1 :]
        self._kernel = None

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if self._kernel is None:
            from autodeploy.kernels.triton.regions.launcher import kernel_of  # It needs Triton.

            self._kernel = kernel_of(self.region, self.operands)
        return self._kernel(*inputs)


def fused_region(node: Node) -> FusedRegion | None:
    """The one that the node calls, if it does."""
    called = attribute(node) if node.op == "call_module" else None
    return called if isinstance(called, FusedRegion) else None


def _folded(node: Node, place: int, operand: Tensor) -> Filled | Starts | None:
    """A constant that is written into the kernel. Weights never are, so that all layers share one."""
    if operand.is_meta:
        return None
    if node.target is ops.take_columns and place == 1:
        return Starts(operand.long().numpy().tobytes())
    bits = operand.contiguous().view(torch.int32)
    return Filled(len(operand), repr(float(operand[0]))) if (bits == bits[0]).all() else None


class _Description:
    """Of nodes in graph order, among which are the `getitem`s of any that has several results."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.inputs: dict[Node, Tensor] = {}  # With their examples.
        self.constants: dict[Node, Tensor] = {}
        self.outputs = [node for node in nodes if not (node.users and set(node.users) <= set(nodes))]
        self._nodes = nodes
        calls = {node: self._arguments(node) for node in nodes if node.target is not operator.getitem}

        numbers = {source: number for number, source in enumerate(self.inputs)}
        count = len(numbers)
        for node in nodes:
            if node in calls:
                numbers[node] = count
                count += len(value(node)) if isinstance(value(node), tuple) else 1
            else:
                call, place = arguments(node)
                numbers[node] = numbers[call] + place

        def numbered(arg: Any) -> Any:
            return Result(numbers[arg]) if isinstance(arg, Node) else arg

        members = tuple(Member(node.target, tuple(map(numbered, args))) for node, args in calls.items())  # type: ignore[arg-type]
        inputs = tuple(self._input(source, example) for source, example in self.inputs.items())
        self.region = Region(inputs, members, tuple(map(numbered, self.outputs)))

    def _arguments(self, node: Node) -> list[Any]:
        described = []
        for place, (arg, operand) in enumerate(zip(arguments(node), operands_of(node) or (), strict=True)):
            folded = None
            if isinstance(arg, Node) and arg not in self._nodes:
                folded = _folded(node, place, operand)
                (self.constants if folded else self.inputs)[arg] = operand
            described.append(folded or arg)
        return described

    @staticmethod
    def _input(source: Node, example: Tensor) -> Input:
        is_vector = source.op == "get_attr"
        return Input(example.shape[-1] if is_vector or example.ndim > 1 else 1, is_vector)

    def members_as_a_graph(self) -> Graph:
        graph = Graph()
        copies = {source: graph.create_node("get_attr", source.name) for source in self.constants}
        copies |= {source: graph.placeholder(source.name) for source in self.inputs}
        for source, example in (self.constants | self.inputs).items():
            copies[source].meta["val"] = example
        for node in self._nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in self.outputs))
        return graph


def fuse(module: GraphModule, nodes: Sequence[Node], before: Node) -> None:
    """Replaces row ops with one call, in front of `before`. Its results keep the names and notes of their nodes."""
    graph, described = module.graph, _Description(nodes)
    constants = {source.name: tensor for source, tensor in described.constants.items()}
    name = f"region_{nodes[-1].name}"
    module.add_submodule(name, FusedRegion(described.region, described.members_as_a_graph(), constants))
    with graph.inserting_before(before):
        call = graph.create_node("call_module", name, tuple(described.inputs), name="region")
        picks = [graph.call_function(operator.getitem, (call, place)) for place in range(len(described.outputs))]
    call.meta = {key: nodes[-1].meta[key] for key in _PLACE_IN_STEP if key in nodes[-1].meta}
    call.meta |= {"val": tuple(map(value, described.outputs)), "static": False, "module": _module_of(nodes)}
    for node, pick in zip(described.outputs, picks, strict=True):
        node.replace_all_uses_with(pick, delete_user_cb=lambda user: user not in nodes)
        pick.name, pick.meta = node.name, {key: note for key, note in node.meta.items() if key != "operands"}
    for node in reversed(nodes):
        graph.erase_node(node)
    for source in described.constants:
        if not source.users:
            graph.erase_node(source)


def _module_of(members: Sequence[Node]) -> str:
    """A region that ends one layer and starts the next counts to the second."""
    last_layer = layer_name(module_name(members[-1]))
    return enclosing_name(node for node in members if layer_name(module_name(node)) == last_layer)
