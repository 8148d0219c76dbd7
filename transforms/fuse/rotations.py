"""On a GPU, attention rotates its own queries and keys as it writes the cache, which saves two launches."""

from torch.fx import GraphModule

from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import make_fused
from autodeploy.transforms.ir.graph import arguments, calls


def fuse_rotations(module: GraphModule, context: Context) -> int:
    matches = 0
    for node in calls(module, ops.paged_attention):
        q, k, v, *rest = arguments(node)
        are_rotated = all(x.target is ops.rope and len(x.users) == 1 for x in (q, k))
        if are_rotated and len({q, k, v}) == 3 and q.args[1:] == k.args[1:]:
            node.args = q.args[0], k.args[0], v, *rest
            make_fused(node, angles=q.args[1:])
            module.graph.erase_node(q)
            module.graph.erase_node(k)
            matches += 1
    return matches
