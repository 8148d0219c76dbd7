"""Marks where adapters add to the products of a graph, once those have been fused and sharded as the base model's are.

Each product keeps its matrix. It only leaves its activation and its gate to the site that follows it.
"""

from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.kernels.adapter_weights import LAYERS
from autodeploy.kernels.private_torch import op_name
from autodeploy.transforms.adapters.segments import Segment, SegmentFinder, Use, encode
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import add_input, as_vector, emit, replace
from autodeploy.transforms.ir.graph import IDLE_LAYERS, arguments, aten, calls, is_static, numel, shape
from autodeploy.transforms.ir.stored_weights import evaluate, stored_names


def _has_layer(segments: list[Segment]) -> bool:
    return any(segment.layer for segment in segments)


def _row_slots(module: GraphModule) -> Node:
    tokens = module.graph.find_nodes(op="placeholder")[0]
    by_sequence = add_input(module, "spans", 1, 4), add_input(module, "adapter_slots", 1)
    slots = emit(by_sequence[-1].next, ops.row_slots, tokens, *by_sequence)
    slots.meta["module"] = ""
    return slots


class _Inserter:
    """Each method that takes a marker op returns the node that replaces it, or `None` if no adapter can change it."""

    def __init__(self, module: GraphModule, context: Context, finder: SegmentFinder) -> None:
        self._module = module
        self._context = context
        self._finder = finder
        self._slots = _row_slots(module) if context.adapter_room else None

    def linear(self, node: Node) -> Node | None:
        x, weight, bias, activation = arguments(node)
        return self._product(node, x, weight, bias, False, activation)

    def gated_linear(self, node: Node) -> Node | None:
        x, gate, up, bias, activation = arguments(node)
        return self._product(node, x, emit(node, aten.cat.default, [gate, up]), bias, True, activation)

    def embedding(self, node: Node) -> Node | None:
        ids, table = arguments(node)
        if not _has_layer(segments := self._finder.of_table(node, table)):
            return None
        return self._site(node, emit(node, ops.embedding, ids, table), ids, segments)

    def expert_linear(self, node: Node) -> Node | None:
        """Only a product whose matrices are fixed, such as one for each head."""
        x, chosen, weights, bias = arguments(node)
        if not is_static(chosen) or stored_names(chosen, self._module):
            return None
        indices = evaluate(chosen, self._module, self._context, widen=True).flatten().long().tolist()
        if not _has_layer(segments := self._finder.of_stack(node, weights, indices)):
            return None
        inputs = shape(weights)[2]
        if segments[0].use == Use.BACKWARD:
            gains = [Segment(inputs, segment.layer, Use.GAINS, segment.first_input) for segment in segments]
            x = self._site(node, x, x, gains)
        bias_rows = bias and [emit(node, aten.narrow.default, bias, 0, index, 1) for index in indices]
        biases = bias and as_vector(node, emit(node, aten.cat.default, bias_rows))
        return self._site(node, emit(node, ops.expert_linear, x, chosen, weights, bias), x, segments, biases)

    def _product(
        self, node: Node, x: Node, weight: Node, bias: Node | None, gated: bool, activation: str
    ) -> Node | None:
        found = self._finder.of_matrix(node, weight)
        segments = [segment if segment.use == Use.FORWARD else Segment(segment.width) for segment in found]
        if not _has_layer(segments):
            return None
        return self._site(node, emit(node, ops.linear, x, weight, bias, "none"), x, segments, bias, gated, activation)

    def _site(
        self, before: Node, y: Node, x: Node, segments: list[Segment], bias: Node | None = None, gated: bool = False,
        activation: str = "none",
    ) -> Node:  # fmt: skip
        assert sum(segment.width for segment in segments) == numel(y)
        return emit(before, ops.lora_site, y, x, self._slots, bias, gated, activation, encode(segments))


def insert_adapters(module: GraphModule, context: Context) -> int:
    """With room for adapters, every layer gets a site. Otherwise those of the model's own adapter do."""
    layers = module.meta.get(LAYERS, [])
    if not (wanted := [layer for layer in layers if layer.is_adapted or context.adapter_room]):
        return 0
    weights = {node.target for node in module.graph.find_nodes(op="get_attr")}
    module.meta[IDLE_LAYERS] = [layer.path for layer in wanted if not layer.is_called or layer.weight not in weights]
    called = [layer for layer in layers if layer.is_called]
    inserter = _Inserter(module, context, SegmentFinder(called, [layer for layer in wanted if layer.only_multiplies]))
    for node in calls(module, ops.linear, ops.gated_linear, ops.embedding, ops.expert_linear):
        if site := getattr(inserter, op_name(node.target))(node):
            replace(node, site)
    return len(calls(module, ops.lora_site))
