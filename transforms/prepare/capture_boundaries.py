"""Adds the output "features": the hidden states at the layer boundaries that the context names, concatenated."""

import re

from torch.fx import GraphModule, Node

from autodeploy.base.errors import UnsupportedModelError
from autodeploy.core.interfaces import FINAL_NORM, LOGITS
from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import as_row, emit
from autodeploy.transforms.ir.graph import calls, is_float_activation, modules_of, outputs
from autodeploy.transforms.ir.states import state_inputs

_NUMBERED = re.compile(r"(.*?)\.(\d+)(?:\.|$)")


def _layer(node: Node) -> tuple[str, int] | None:
    """The path of the module list that the node was traced in, and its layer index there."""
    found = next(filter(None, map(_NUMBERED.match, modules_of(node))), None)
    return (found[1], int(found[2])) if found else None


def _token_states(module: GraphModule) -> list[Node]:
    """The activations that depend on the token, in order. That excludes what layers share, such as RoPE angles."""
    reached = {module.graph.find_nodes(op="placeholder")[0]: None}
    for node in module.graph.nodes:
        if not reached.keys().isdisjoint(node.all_input_nodes):
            reached[node] = None
    return [node for node in reached if node.op == "call_function" and is_float_activation(node)]


def find_boundaries(module: GraphModule) -> dict[int, Node]:
    """The node that holds the hidden state at each layer boundary.

    Layers are the numbered modules that mix tokens. A boundary is the last activation to cross a layer's edge.
    """
    mixers = [*calls(module, *ops.TOKEN_MIXERS), *(user for state in state_inputs(module) for user in state.users)]
    stacks = {found[0] for found in map(_layer, mixers) if found}
    if len(stacks) != 1:
        raise UnsupportedModelError("its hidden states cannot be captured: its layers do not form one numbered list")
    [stack] = stacks
    owner = stack.rpartition(".")[0]
    boundaries = {}
    for node in _token_states(module):
        layer = _layer(node)
        user_layers = {_layer(user) for user in node.users if user.op != "output"}
        if layer is not None and layer[0] == stack:
            if user_layers - {layer}:
                boundaries[layer[1] + 1] = node
        elif (stack, 0) in user_layers:
            boundaries[0] = node
        elif owner in modules_of(node):
            boundaries[FINAL_NORM] = node
    return boundaries


def capture_boundaries(module: GraphModule, context: Context) -> int:
    if not context.aux_hidden_layers:
        return 0
    found = find_boundaries(module) | {LOGITS: outputs(module)["logits"]}
    output = module.graph.output_node()
    if missing := [boundary for boundary in context.aux_hidden_layers if boundary not in found]:
        wanted = "final norm" if missing[0] == FINAL_NORM else f"boundary {missing[0]}"
        raise UnsupportedModelError(f"its graph has {max(found)} layers, and no {wanted} to capture")
    features, *later = (as_row(output, found[boundary]) for boundary in context.aux_hidden_layers)
    for state in later:
        features = emit(output, ops.concat, features, state)
    output.args = ({**outputs(module), "features": features},)
    return len(context.aux_hidden_layers)
