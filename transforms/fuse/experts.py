"""On a GPU, a MoE layer sorts its slots once for all its products, which look for zeros only where some may be."""

from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.kernels.ops.region import MOVES, POINTWISE
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import make_fused
from autodeploy.transforms.ir.graph import calls, named_arguments, reached

_KEEP_ZEROS = *POINTWISE, *MOVES, ops.pick_columns, ops.packed_expert_linear
_CHOOSE = ops.top_columns, ops.put_columns


def _may_be_masked(x: Node) -> bool:
    """Some models run all experts on each row, after their router has zeroed the inputs of most."""
    sources = reached([x], lambda node: node.all_input_nodes if node.target in _KEEP_ZEROS else ())
    return any(source.target in _CHOOSE for source in sources)


def fuse_experts(module: GraphModule, context: Context) -> int:
    products = [named_arguments(node) | {"node": node} for node in calls(module, ops.packed_expert_linear)]
    dense = [given for given in products if given["chosen"].op != "get_attr" or not _may_be_masked(given["x"])]
    routes: dict[tuple[Node, int], Node] = {}
    for given in dense:
        node, chosen, experts = given["node"], given["chosen"], given["experts"]
        make_fused(node, skips_zeros=False)
        if chosen.op == "get_attr":
            continue
        if (chosen, experts) not in routes:
            with module.graph.inserting_before(node):
                routes[chosen, experts] = module.graph.call_function(ops.route_slots, (chosen, experts))
            routes[chosen, experts].meta = {key: note for key, note in node.meta.items() if key != "val"}
        make_fused(node, routes=routes[chosen, experts])
    return len(dense)
