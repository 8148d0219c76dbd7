"""Recognises activation functions by evaluating them on probe values, since models write each in several ways."""

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from autodeploy.kernels import ops
from autodeploy.kernels.private_torch import op_name
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import as_row, emit, replace
from autodeploy.transforms.ir.graph import is_float_activation

# Compositions of these have no kink, apart from relu's at zero, that could hide between the probes.
_POINTWISE = {"add", "sub", "mul", "div", "pow", "neg", "tanh", "sigmoid", "erf", "silu", "gelu", "relu"}
_POSITIVE = torch.cat([torch.linspace(0.01, 8, 64), torch.logspace(1, 4, 8)]).double()
_PROBES = torch.cat([-_POSITIVE, _POSITIVE])
_KNOWN = {name: function(_PROBES) for name, function in ops.ACTIVATIONS.items() if name != "none"}


def recognise_activations(module: GraphModule, context: Context) -> int:
    # For each node that is a pointwise function of a single earlier node: that node, and the function on the probes.
    curves: dict[Node, tuple[Node, torch.Tensor]] = {}
    matches = 0
    for node in list(module.graph.nodes):
        if getattr(node.target, "namespace", "") != "aten" or op_name(node.target) not in _POINTWISE:
            continue
        inputs = {source: curves.get(source, (source, _PROBES)) for source in node.all_input_nodes}
        origins = {origin for origin, _ in inputs.values()}
        if len(origins) != 1 or not is_float_activation(origin := origins.pop()):
            continue
        args, kwargs = map_arg((node.args, node.kwargs), {n: curve for n, (_, curve) in inputs.items()}.__getitem__)
        curve = node.target(*args, **kwargs)
        name = next((name for name, known in _KNOWN.items() if torch.allclose(curve, known, 1e-7, 1e-7)), None)
        if name is None and op_name(node.target) in ("silu", "gelu", "relu"):
            origin, name = _applied_directly(node)
        if name is None:
            curves[node] = origin, curve
            continue
        replace(node, emit(node, ops.activation, as_row(node, origin), name))
        matches += 1
    return matches


def _applied_directly(node: Node) -> tuple[Node, str]:
    """The input and name of a built-in activation that follows other pointwise ops."""
    name = op_name(node.target)
    return node.all_input_nodes[0], "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else name
