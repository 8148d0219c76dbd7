"""Recognises activation functions by evaluating them on probe values, since models write each in several ways."""

import torch
from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import as_row, emit, replace
from autodeploy.transforms.ir.graph import call_with, is_float_activation
from autodeploy.transforms.ir.pattern import aten_name, function_kind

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
        if aten_name(node) not in _POINTWISE:
            continue
        inputs = {source: curves.get(source, (source, _PROBES)) for source in node.all_input_nodes}
        origins = {origin for origin, _ in inputs.values()}
        if len(origins) != 1 or not is_float_activation(origin := origins.pop()):
            continue
        curve = call_with(node, {source: curve for source, (_, curve) in inputs.items()}.__getitem__)
        name = next((name for name, known in _KNOWN.items() if torch.allclose(curve, known, 1e-7, 1e-7)), None)
        if name is None and function_kind(node) in _KNOWN:  # A built-in activation that follows other pointwise ops.
            origin, name = node.all_input_nodes[0], function_kind(node)
        if name is None:
            curves[node] = origin, curve
            continue
        replace(node, emit(node, ops.activation, as_row(node, origin), name))
        matches += 1
    return matches
