"""What the picture of a step shows: its ops in sections, and what each of them reads.

Each pass of the drafter is one item, and the drafter's graphs have sections of their own.
"""

import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from autodeploy.core.step import Phase
from autodeploy.inspect.listing import entry_of, op_name, short_format
from autodeploy.kernels import ops
from autodeploy.kernels.private_torch import schema_of
from autodeploy.transforms.ir.fused_region import fused_region
from autodeploy.transforms.ir.graph import aten, named_arguments, weight_format
from autodeploy.transforms.ir.module_names import any_layer, module_name
from autodeploy.transforms.step.splice import inlined

_VIEWS = (operator.getitem, aten.narrow.default)
_FEATURES = "features"


class Item(NamedTuple):
    key: Hashable
    label: str
    sources: list[Hashable]  # The keys of what it reads. Those that no item has are not drawn.
    module: str = ""
    weight_format: str = ""
    code: str = ""
    runs: str = ""  # The title of the section that it stands for.


class Section(NamedTuple):
    kind: str  # "target", "capture", "accept", "draft" or "drafter"
    title: str
    items: list[Item]


def _label(node: Node) -> str:
    meta_tensor: Any = node.meta.get("val")
    meta_tensor = meta_tensor[0] if isinstance(meta_tensor, tuple | list) and meta_tensor else meta_tensor
    name = f"input {node.name}" if node.op == "placeholder" else op_name(node)
    name += f" {kind}" if (kind := named_arguments(node).get("kind")) else ""
    return name + (f" [{meta_tensor.shape[-1]}]" if getattr(meta_tensor, "ndim", 0) == 2 else "")


def _is_op(node: Node) -> bool:
    return node.op.startswith("call") and node.target not in _VIEWS


class _Flow:
    """Makes items of nodes, in the order in which they run. What an op writes in place then comes from that op."""

    def __init__(self) -> None:
        self.stand_ins: dict[Node, Hashable] = {}

    def source(self, node: Node) -> Hashable:
        while node not in self.stand_ins and node.target in _VIEWS:
            node = node.all_input_nodes[0]
        return self.stand_ins.get(node, node)

    def item(self, node: Node) -> Item:
        sources = list(map(self.source, node.all_input_nodes))
        specs = schema.arguments if (schema := schema_of(node.target)) else ()
        for given in (named_arguments(node)[spec.name] for spec in specs if spec.is_write):
            if isinstance(given, Node) and given.op != "get_attr":
                self.stand_ins[given] = node
        form = weight_format(node)
        code = "\n".join(entry_of(node).lines())
        return Item(node, _label(node), sources, any_layer(module_name(node)), short_format(form) if form else "", code)


def _captures(features: Node | None, count: int) -> tuple[list[Node], list[Node]]:
    """The hidden states that `features` concatenates, and the nodes that only do that."""
    call = features.all_input_nodes[0] if features and features.target is operator.getitem else None
    if features and call and (region := fused_region(call)):
        members = {node.name: node for node in region.body.graph.nodes}
        states, joins = _captures(members[features.name], count)
        outside = {node.name: node for node in (*call.all_input_nodes, *call.users)}
        only_joins = len(joins) == len(region.region.members)
        return [outside.get(state.name, call) for state in states], [call] * only_joins
    joined: Any = features
    states, joins = list[Node](), []
    while joined and len(states) < count - 1 and joined.target is ops.concat:
        joins.append(joined)
        joined, last = joined.args
        states.insert(0, last)
    return [joined, *states] if joined else [], joins


def _title(graph: str) -> str:
    return f"Graph “{graph}”"


def _drafter_section(graph: str, module: GraphModule) -> Section:
    """Of its inputs, only tokens and hidden states are shown."""

    def is_shown(node: Node) -> bool:
        if node.op != "placeholder":
            return _is_op(node)
        return node.meta["val"].is_floating_point() or any(user.target is ops.packed_embedding for user in node.users)

    flow = _Flow()
    return Section("drafter", _title(graph), [flow.item(node) for node in module.graph.nodes if is_shown(node)])


def _drafter_passes(step: GraphModule, flow: _Flow) -> dict[Node, tuple[str, dict[str, Node]]]:
    """The graph and the inputs of each of the drafter's passes, under its last result, which stands for them all."""
    nodes = {node.name: node for node in step.graph.nodes}
    passes = {}
    for graph, inputs, outputs in inlined(step):
        if graph != "target":
            results = [nodes[name] for name in outputs.values() if name in nodes]
            last = max(results)
            passes[last] = graph, {role: nodes[name] for role, name in inputs.items() if name in nodes}
            flow.stand_ins |= dict.fromkeys(results, last)
    return passes


def sections(steps: Sequence[GraphModule], models: Mapping[str, GraphModule], captured: list[str]) -> list[Section]:
    """`steps` is the step graph, or its two halves."""
    flow = _Flow()
    nodes = [node for module in steps for node in module.graph.nodes]
    features = next((node for node in nodes if node.meta.get("is_features")), None)
    states, joins = _captures(features, len(captured))
    items: dict[str, list[Item]] = {"target": [], "capture": [], "accept": [], "draft": []}
    if states:
        taps = [Item(index, name, [flow.source(states[index])]) for index, name in enumerate(captured)]
        items["capture"] = [*taps, Item(_FEATURES, _FEATURES, [tap.key for tap in taps])]

    passes = _drafter_passes(steps[-1], flow)
    for node in nodes:
        is_drafting = node.meta["phase"] != Phase.VERIFY
        if is_drafting and features:
            flow.stand_ins[features] = _FEATURES
        if node.op == "placeholder" and len(steps) > 1 and node.name in ("paths", "new_tokens", _FEATURES):
            accepted = next(node for node in nodes if node.target in (ops.accepted_paths, ops.accept_trees))
            flow.stand_ins[node] = _FEATURES if node.name == _FEATURES else accepted
        elif node in passes:
            graph, inputs = passes[node]
            code = f"{graph}({', '.join(f'{name}={source.name}' for name, source in inputs.items())})"
            sources = list(map(flow.source, inputs.values()))
            items["draft"].append(Item(node, f"run “{graph}”", sources, code=code, runs=_title(graph)))
        elif _is_op(node) and node not in joins and node.meta.get("graph", "target") == "target":
            items["draft" if is_drafting else node.meta.get("graph", "accept")].append(flow.item(node))

    shown = [Section(kind, kind.capitalize(), members) for kind, members in items.items() if members]
    run = dict.fromkeys(graph for graph, _ in passes.values())
    return shown + [_drafter_section(graph, models[graph]) for graph in run]
