"""Rewrites each traced attention call as the `attention` op on rows."""

from torch.fx import GraphModule

from autodeploy.base.errors import UnsupportedModelError
from autodeploy.kernels import ops
from autodeploy.kernels.attention_spec import AttentionSpec
from autodeploy.kernels.ops.markers import BY_HEAD
from autodeploy.transforms.ir.attention import AttentionCall
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import as_row, as_vector, replace
from autodeploy.transforms.ir.graph import calls, is_static, named_arguments, shape


def recognise_attention(module: GraphModule, context: Context) -> int:
    nodes = calls(module, ops.traced_attention)
    for node in nodes:
        given = named_arguments(node)
        spec, kv_heads = AttentionSpec.of(given), shape(given["k"])[1]
        by_head = {name: given[name] for name in BY_HEAD if given[name]}
        if any(shape(x)[::2] != (1, 1) for x in by_head.values()) or kv_heads != shape(given["v"])[1]:
            raise UnsupportedModelError(f"{node.name} does not take one query, key and value per token and head")
        if spec.sinks and not is_static(spec.sinks):
            raise UnsupportedModelError(f"the attention sinks of {node.name} depend on the token")
        spec = spec._replace(sinks=as_vector(node, spec.sinks))
        rows = {name: as_row(node, x) for name, x in by_head.items()}
        replace(node, AttentionCall(**rows, kv_heads=kv_heads, spec=spec).emit(node))
    return len(nodes)
