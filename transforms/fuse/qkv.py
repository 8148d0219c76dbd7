"""Fuses the projections of one input, such as query, key and value, into one GEMM."""

from collections import defaultdict

from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import emit, emit_filled, replace
from autodeploy.transforms.ir.graph import arguments, aten, calls, is_static, numel
from autodeploy.transforms.ir.module_names import fused_name
from autodeploy.transforms.ir.stored_weights import is_from_adapter


def fused_bias(before: Node, linears: list[Node]) -> Node | None:
    """The concatenated biases of `linears`, with zeros for a missing one; `None` if none has a bias."""
    if all(linear.args[2] is None for linear in linears):
        return None
    biases = [linear.args[2] or emit_filled(before, numel(linear), 0) for linear in linears]
    return emit(before, aten.cat.default, biases)


def _hoist_weights(module: GraphModule) -> None:
    """Moves all that is computed from weights to the top, so that the first projection can use the later ones'."""
    first_use = next(node for node in module.graph.nodes if node.op != "placeholder" and not is_static(node))
    for node in [node for node in module.graph.nodes if is_static(node)]:
        first_use.prepend(node)


def fuse_qkv(module: GraphModule, context: Context) -> int:
    _hoist_weights(module)
    by_input = defaultdict(list)
    for node in calls(module, ops.linear):
        x, weight, *_ = arguments(node)
        by_input[x, is_from_adapter(weight, module)].append(node)
    # One with an activation joins them too, as a hybrid's output gate does, but makes no group by itself.
    groups = [group for group in by_input.values() if sum(linear.args[3] == "none" for linear in group) > 1]
    for group in groups:
        first = group[0]
        weight = emit(first, aten.cat.default, [linear.args[1] for linear in group])
        fused = emit(first, ops.linear, first.args[0], weight, fused_bias(first, group), "none")
        fused.meta["module"] = fused_name(group)
        start = 0
        for linear in group:
            part, activation = emit(linear, aten.narrow.default, fused, 1, start, numel(linear)), linear.args[3]
            replace(linear, part if activation == "none" else emit(linear, ops.activation, part, activation))
            start += numel(linear)
    return len(groups)
