"""On a GPU, one launch accepts the trees. The four ops take twelve, with the checks that outside callers need."""

from typing import Any

from torch.fx import GraphModule

from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import calls, named_arguments


def fuse_acceptance(module: GraphModule, context: Context) -> int:
    ends = calls(module, ops.accepted_paths)
    for end in ends:
        predicts: Any = end.args[0]
        [verify] = [user for user in predicts.users if user is not end]
        unpack, build = predicts.args[0], named_arguments(verify)["retrive_index"].args[0]
        end.target, end.args = ops.accept_trees, unpack.args
        for node in (verify, *build.users, build, *unpack.users, unpack):
            module.graph.erase_node(node)
    return len(ends)
