"""Tells the executor which part of a step each node belongs to, and what it may leave out. The results are the same."""

import operator

from torch.fx import GraphModule, Node

from autodeploy.core.step import Phase
from autodeploy.kernels import ops
from autodeploy.transforms.ir.graph import calls


def _output(node: Node, index: int) -> Node | None:
    return next((user for user in node.users if user.target is operator.getitem and user.args[1] == index), None)


def mark_drafting(module: GraphModule) -> None:
    """Sets `meta["phase"]`, and `meta["idle"]`: a tensor, and the node to go on at if that tensor has no rows.

    Once a pass of the drafter has no rows, neither has any later one, and their thousands of empty calls would add up.
    """
    ends, phase, rows = calls(module, ops.select_trees), Phase.VERIFY, None
    for node in module.graph.nodes:
        if node.target is ops.begin_draft:
            phase, rows = Phase.FIRST_PASS, _output(node, 2)
        node.meta["phase"] = phase
        if node.target is ops.grow_trees:
            phase, rows = Phase.LATER_PASSES, _output(node, 0)
        if node.target in (ops.blank_draft_probs, ops.grow_trees) and rows is not None:
            node.meta["idle"] = rows, ends[0]
