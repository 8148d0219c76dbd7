"""Recognises a depthwise convolution over a state of earlier inputs and the token's own, as `causal_conv`."""

from torch.fx import GraphModule, Node

from autodeploy.base.errors import UnsupportedModelError
from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import as_row, as_vector, emit, replace, reshaped
from autodeploy.transforms.ir.graph import arguments, aten, calls, is_static, outputs, shape, unshaped
from autodeploy.transforms.ir.pattern import Call, match
from autodeploy.transforms.ir.states import drop_states, state_inputs


def _last_columns(conv: Node, padding: int) -> list[Node]:
    """The slices that hold just the output for the newest input."""
    newest = shape(conv)[2] - 1 - padding
    found = []
    pending = [(conv, 0)]
    while pending:
        node, start = pending.pop()
        if shape(node)[2] == 1:
            found += [node] if start == newest else []
            continue
        slices = [user for user in node.users if user.target is aten.narrow.default and user.args[1] == 2]
        pending += [(user, start + arguments(user)[2]) for user in slices]
    return found


def _rewrite(conv: Node, new_states: dict[Node, Node]) -> None:
    window, weight, bias, stride, padding, dilation, groups = arguments(conv)
    found = match(Call(aten.cat.default, ["state", "x"], "dim"), window)
    if not found or found["state"] not in new_states or found["dim"] not in (-1, 2):
        return
    batch, channels, length = shape(found["state"])
    taps = shape(weight)[2]
    is_depthwise = groups == channels and shape(weight)[:2] == (channels, 1) and is_static(weight)
    is_plain = [*stride, *dilation] == [1, 1] and shape(found["x"]) == (batch, channels, 1) and 1 < taps <= length + 1
    new_state = unshaped(new_states[found["state"]])
    is_shifted = match(Call(aten.narrow.default, window, 2, 1, length), new_state) is not None
    if not (is_depthwise and is_plain and is_shifted):
        return
    by_tap = emit(conv, aten.t.default, reshaped(conv, weight, (channels, taps)))
    result = emit(conv, ops.causal_conv, as_row(conv, found["x"]), by_tap, as_vector(conv, bias), "none")
    for column in _last_columns(conv, padding[0]):
        replace(column, result)


def recognise_conv(module: GraphModule, context: Context) -> int:
    states = state_inputs(module, "conv")
    new_states = {state: outputs(module)[state.name] for state in states}
    for conv in calls(module, aten.conv1d.default):
        _rewrite(conv, new_states)
    # The check against transformers would see this too, but perhaps not through the error of rounded weights.
    if drop_states(module, states) or calls(module, aten.conv1d.default, aten.convolution.default):
        raise UnsupportedModelError(
            "it mixes tokens by a convolution that is not depthwise, undilated and fed by transformers' cache"
        )
    return len(states)
