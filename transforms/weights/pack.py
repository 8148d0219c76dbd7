"""Repacks each GEMM and embedding weight into the kernels' layout and a weight format. Tied weights stay shared.

A matrix whose rows are stored in several formats becomes a GEMM for each, and their results are joined.
"""

import collections
import functools
import itertools
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
from torch.fx import GraphModule, Node

from autodeploy.base.log import logger
from autodeploy.kernels import ops
from autodeploy.kernels.ops import packing
from autodeploy.kernels.private_torch import op_name
from autodeploy.kernels.weight_format import FP8, INT4, INT8, WeightFormat
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import add_attribute, as_vector, emit, replace
from autodeploy.transforms.ir.graph import arguments, aten, calls, is_static, named_arguments, numel, outputs, shape
from autodeploy.transforms.ir.stored_weights import (
    Part,
    evaluate,
    is_from_adapter,
    is_from_quantized,
    stored_names,
    stored_parts,
)

_GEMMS = ops.linear, ops.gated_linear, ops.expert_linear


def _matches(names: Sequence[str], patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _sensitive_weights(module: GraphModule) -> set[str]:
    """Those that int4 or FP8 would harm most: embeddings, the LM head, routers and absorbed up-projections."""
    weights = [arguments(node)[1] for node in calls(module, ops.embedding)]
    pending = [arguments(node)[1] for node in calls(module, ops.expert_linear)]
    pending += [node for name, node in outputs(module).items() if name == "logits"]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node.target is ops.linear:
            weights.append(node.args[1])
        elif node.target is ops.lora_site:  # It only adds to its product, unless that is gated.
            pending += [] if named_arguments(node)["gated"] else node.all_input_nodes[:1]
        elif node.target not in _GEMMS:
            sources = [source for source in node.all_input_nodes if source not in seen and not is_static(source)]
            seen.update(sources)
            pending += sources
    # Latent attention splits its one up-projection between two products by head.
    stacked = {arguments(node)[2] for node in calls(module, ops.expert_linear)}
    uses = collections.Counter(name for weight in stacked for name in set(stored_names(weight, module)))
    split = {name for name, count in uses.items() if count > 1}
    return split | {name for weight in weights for name in stored_names(weight, module)}


class _Packer:
    """Each method that takes a marker op returns the node that replaces it."""

    def __init__(self, module: GraphModule, context: Context, unrounded: Sequence[str]) -> None:
        self.packed: dict[Node, Node] = {}
        self.num_rounded = 0
        self.widened: dict[Node, WeightFormat] = {}  # Quantised matrices that cannot run on their codes.
        self._module = module
        self._context = context
        self._unrounded = unrounded
        self._sensitive = _sensitive_weights(module) if context.weight_format in (INT4, FP8) else set()
        self._constant_names = (f"indices_{number}" for number in itertools.count())

    def embedding(self, node: Node) -> Node:
        ids, weight = arguments(node)
        part, *others = self._parts(weight)
        if others or part.input_orders is not None:
            name = stored_names(weight, self._module)[0]
            raise ValueError(f"the embedding {name} is quantised in parts or reordered")
        return emit(node, ops.packed_embedding, ids, *self._pack(node, weight, part), *shape(weight))

    def linear(self, node: Node) -> Node:
        return self._linear(node, *arguments(node))

    def gated_linear(self, node: Node) -> Node:
        x, gate, up, bias, activation = arguments(node)
        width = shape(gate)[0]
        part, *others = self._parts(gate, up) + self._parts(up, gate)
        if all(map(part.is_stored_like, others)):
            weight = self._pack(node, emit(node, packing.interleave, gate, up), part)
            return emit(node, ops.packed_linear, self._reordered(node, x, part), *weight, width, True, bias, activation)
        gate_bias, up_bias = (bias and emit(node, aten.narrow.default, bias, 0, start, width) for start in (0, width))
        gates = self._linear(node, x, gate, gate_bias, activation)
        return emit(node, ops.mul, gates, self._linear(node, x, up, up_bias, "none"))

    def expert_linear(self, node: Node) -> Node:
        x, chosen, weights, bias = arguments(node)
        parts = self._parts(weights)
        results = []
        for part in parts:
            part_weights, part_bias = self._outputs_of(node, part, 1, weights, bias)
            stacked = self._pack(node, emit(node, packing.stack_experts, part_weights), part)
            inputs = self._reordered_by_expert(node, x, chosen, part)
            part_bias = as_vector(node, part_bias)
            sizes = shape(part_weights)
            results.append(emit(node, ops.packed_expert_linear, inputs, chosen, *stacked, *sizes, part_bias))
        return self._joined(node, results, parts, slots=numel(chosen))

    def _linear(self, before: Node, x: Node, weight: Node, bias: Node | None, activation: str) -> Node:
        parts = self._parts(weight)
        results = []
        for part in parts:
            part_weight, part_bias = self._outputs_of(before, part, 0, weight, bias)
            inputs = self._reordered(before, x, part)
            packed = self._pack(before, part_weight, part)
            width = shape(part_weight)[0]
            results.append(emit(before, ops.packed_linear, inputs, *packed, width, False, part_bias, activation))
        return self._joined(before, results, parts, slots=1)

    def _parts(self, weight: Node, *fused_with: Node) -> list[Part]:
        """The stored parts of a weight, each with the format that it will run in."""
        parts = stored_parts(weight, self._module, self._context)
        if weight.op == "get_attr" and weight.target in self._context.shared:
            return [parts[0]._replace(format=self._context.shared[str(weight.target)].format)]
        if is_from_quantized(weight, self._module, self._context) and not any(p.format.is_quantized for p in parts):
            self.widened[weight] = parts[0].format
            return parts
        names = [name for node in (weight, *fused_with) for name in stored_names(node, self._module)]
        rounding = self._context.weight_format
        if rounding is None or _matches(names, self._unrounded) or is_from_adapter(weight, self._module):
            return parts
        if not self._sensitive.isdisjoint(names):
            rounding = INT8
        self.num_rounded += sum(not part.format.is_quantized for part in parts)
        return [part._replace(format=part.format.rounded_to(rounding)) for part in parts]

    def _pack(self, before: Node, weight: Node, part: Part) -> tuple[Node, str]:
        if weight not in self.packed:
            self.packed[weight] = emit(before, packing.pack, weight, str(part.format), self._context.capability)
        return self.packed[weight], str(part.format)

    def _constant(self, before: Node, indices: torch.Tensor) -> Node:
        return add_attribute(self._module, before, next(self._constant_names), indices)

    def _outputs_of(self, before: Node, part: Part, dim: int, weight: Node, bias: Node | None) -> list:
        """The weight and the bias of a part's outputs."""
        if len(part.outputs) == shape(weight)[dim]:
            return [weight, bias]
        indices = self._constant(before, part.outputs)

        def selected(node: Node) -> Node:
            size = *shape(node)[:dim], len(part.outputs), *shape(node)[dim + 1 :]
            return emit(before, aten.index_select.default, node, dim, indices, val=torch.empty(size, device="meta"))

        return [selected(weight), bias and selected(bias)]

    def _reordered(self, before: Node, x: Node, part: Part) -> Node:
        """The activations in the order in which the part's groups hold its inputs."""
        if part.input_orders is None:
            return x
        return emit(before, ops.take_columns, x, self._constant(before, part.input_orders[0]), 1)

    def _reordered_by_expert(self, before: Node, x: Node, chosen: Node, part: Part) -> Node:
        if part.input_orders is None:
            return x
        inputs = part.input_orders.shape[1]
        slot_starts = torch.arange(numel(chosen)).repeat_interleave(inputs) * (inputs if numel(x) > inputs else 0)
        if is_static(chosen):
            experts = evaluate(chosen, self._module, self._context, widen=True).flatten().long()
            columns = self._constant(before, part.input_orders[experts].flatten() + slot_starts)
            return emit(before, ops.take_columns, x, columns, 1)
        all_orders = self._constant(before, part.input_orders.flatten().float())
        orders = emit(before, ops.pick_columns, all_orders, chosen, inputs)
        columns = emit(before, ops.add, orders, self._constant(before, slot_starts.float()))
        return emit(before, ops.pick_columns, x, columns, 1)

    def _joined(self, before: Node, results: list[Node], parts: list[Part], slots: int) -> Node:
        """The parts' results, with each output in its place."""
        joined = functools.reduce(functools.partial(emit, before, ops.concat), results)
        slot_starts = torch.arange(slots)[:, None] * sum(len(part.outputs) for part in parts)
        places = torch.cat([(slot_starts + part.outputs).flatten() for part in parts])
        if (places.diff() == 1).all():
            return joined
        return emit(before, ops.take_columns, joined, self._constant(before, places.argsort()), 1)


def _read_parts_directly(module: GraphModule) -> None:
    """Projections that were fused, but are stored in different formats, need not be joined only to be cut again."""
    for node in calls(module, aten.narrow.default):
        joined, dim, start, length = arguments(node)
        while joined.target is ops.concat and dim == 1 and not start < numel(joined.args[0]) < start + length:
            first, second = joined.args
            joined, start = (first, start) if start < numel(first) else (second, start - numel(first))
        if joined.target is ops.packed_linear:
            node.args = joined, dim, start, length


def _check_patterns(module: GraphModule, patterns: Sequence[str]) -> None:
    names = [str(node.target) for node in module.graph.find_nodes(op="get_attr")]
    for pattern in patterns:
        if not _matches(names, [pattern]):
            raise ValueError(f"unrounded has the pattern {pattern!r}, which fits no weight of the target")


def pack_weights(module: GraphModule, context: Context, *, unrounded: Sequence[str] = ()) -> int:
    """Inserts the packing ops, and switches GEMMs and embeddings to their packed forms.

    The target's weights whose names match a pattern in `unrounded` keep their stored dtype, as do any fused with them.
    """
    if not isinstance(unrounded, list | tuple) or not all(isinstance(pattern, str) for pattern in unrounded):
        raise ValueError(f"unrounded must be a list of patterns, such as ['*.down_proj.weight']; got {unrounded!r:.80}")
    unrounded = unrounded if context.graph == "target" else ()
    _check_patterns(module, unrounded)
    packer = _Packer(module, context, unrounded)
    for node in calls(module, ops.embedding, *_GEMMS):
        replace(node, getattr(packer, op_name(node.target))(node))
    _read_parts_directly(module)
    rounding = context.weight_format
    if context.graph == "target" and rounding and rounding.is_quantized and not (packer.num_rounded or unrounded):
        raise ValueError("quantization has no effect, since every matrix is already quantised: leave it out")
    if packer.widened:
        message = "%d quantised matrices, such as %s, are not used row by row, and take %.0f MB in float32."
        size = sum(numel(weight) * form.bytes_per_weight for weight, form in packer.widened.items())
        logger.warning(message, len(packer.widened), stored_names(next(iter(packer.widened)), module)[0], size / 1e6)
    return len(packer.packed)
