"""On a GPU, a MoE layer sorts its slots once for all its products, which look for zeros only where some may be."""

from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.kernels.ops.region import MOVES, POINTWISE
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import make_fused
from autodeploy.transforms.ir.graph import arguments, calls, reached

_KEEP_ZEROS = *POINTWISE, *MOVES, ops.pick_columns, ops.packed_expert_linear
_CHOOSE = ops.top_columns, ops.put_columns


def _may_be_masked(x: Node) -> bool:
    """Some models run all experts on each row, after their router has zeroed the inputs of most."""
    sources = reached([x], lambda node: node.all_input_nodes if node.target in _KEEP_ZEROS else ())
    return any(source.target in _CHOOSE for source in sources)


def _routes_for(product: Node, chosen: Node, experts: int) -> Node:
    with product.graph.inserting_before(product):
        routes = product.graph.call_function(ops.route_slots, (chosen, experts))
    routes.meta = {key: note for key, note in product.meta.items() if key != "val"}
    return routes


def fuse_experts(module: GraphModule, context: Context) -> int:
    matches = 0
    routes: dict[tuple[Node, int], Node] = {}
    for product in calls(module, ops.packed_expert_linear):
        x, chosen, _, _, experts, *_ = arguments(product)
        if chosen.op != "get_attr":
            if (chosen, experts) not in routes:
                routes[chosen, experts] = _routes_for(product, chosen, experts)
            make_fused(product, routes=routes[chosen, experts])
        elif _may_be_masked(x):
            continue
        make_fused(product, skips_zeros=False)
        matches += 1
    return matches
