"""Tells the executor which part of a step each node belongs to, and what it may leave out. The results are the same."""

from torch.fx import GraphModule

from autodeploy.core.step import Phase
from autodeploy.kernels import ops
from autodeploy.transforms.ir.graph import calls, picks_of

_COMMITS = ops.commit_path, ops.commit_conv, ops.commit_recurrence


def mark_drafting(module: GraphModule) -> None:
    """Sets `meta["phase"]`, and `meta["idle"]`: a tensor, and the node to go on at if that tensor has no rows.

    Once a pass of the drafter has no rows, neither has any later one, and their thousands of empty calls would add up.
    `meta["needs_drafts"]` marks the commits, which change nothing in a step whose trees are all roots.
    """
    ends, phase, rows = calls(module, ops.select_trees), Phase.VERIFY, []
    for node in module.graph.nodes:
        if node.target is ops.begin_draft:
            phase, rows = Phase.FIRST_PASS, picks_of(node, 2)
        node.meta["phase"] = phase
        if node.target in _COMMITS:
            node.meta["needs_drafts"] = True
        if node.target is ops.grow_trees:
            phase, rows = Phase.LATER_PASSES, picks_of(node, 0)
        if node.target in (ops.blank_draft_probs, ops.grow_trees) and rows:
            node.meta["idle"] = rows[0], ends[0]
