"""Rewrites each traced attention call as the `attention` op on rows."""

from torch.fx import GraphModule

from autodeploy.base.errors import UnsupportedModelError
from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import arguments, as_row, as_vector, calls, emit, is_static, replace, shape


def recognise_attention(module: GraphModule, context: Context) -> int:
    nodes = calls(module, ops.traced_attention)
    for node in nodes:
        q, k, v, scale, window, causal, *earlier, chunk, softcap, sinks = arguments(node)
        if any(shape(x)[::2] != (1, 1) for x in (q, k, v, *earlier) if x) or shape(k)[1] != shape(v)[1]:
            raise UnsupportedModelError(f"{node.name} does not take one query, key and value per token and head")
        if sinks and not is_static(sinks):
            raise UnsupportedModelError(f"the attention sinks of {node.name} depend on the token")
        options = chunk, softcap, as_vector(node, sinks)
        rows = [x and as_row(node, x) for x in (q, k, v, *earlier)]
        replace(node, emit(node, ops.attention, *rows[:3], shape(k)[1], scale, window, causal, *rows[3:], *options))
    return len(nodes)
