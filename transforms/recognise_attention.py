"""Turns each traced attention call into attention over rows."""

from torch.fx import GraphModule

from autodeploy.core.errors import UnsupportedModelError
from autodeploy.kernels import ops
from autodeploy.transforms.context import Context
from autodeploy.transforms.graph import arguments, as_row, calls, emit, replace, shape


def recognise_attention(module: GraphModule, context: Context) -> int:
    nodes = calls(module, ops.traced_attention)
    for node in nodes:
        q, k, v, scale, window, causal, *earlier = arguments(node)
        if any(shape(x)[::2] != (1, 1) for x in node.all_input_nodes) or shape(k)[1] != shape(v)[1]:
            raise UnsupportedModelError(f"{node.name} does not take one query, key and value per token and head")
        rows = [x and as_row(node, x) for x in (q, k, v, *earlier)]
        replace(node, emit(node, ops.attention, *rows[:3], shape(k)[1], scale, window, causal, *rows[3:]))
    return len(nodes)
