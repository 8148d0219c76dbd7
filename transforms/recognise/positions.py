"""Substitutes the `positions` input where a model derives positions with `arange`.

In a graph of one token, that `arange` would always give 0.
"""

from torch.fx import GraphModule, Node

from autodeploy.kernels.private_torch import op_name
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import emit
from autodeploy.transforms.ir.graph import aten, calls, is_static, value

_INDEXING = ("index", "gather", "scatter")


def _selects_the_token(node: Node) -> bool:
    """Whether the `arange` indexes activations, and so is an index within the batch rather than a position."""
    for user in node.users:
        if user.target is aten.reshape.default and _selects_the_token(user):
            return True
        if op_name(user.target).startswith(_INDEXING) and not is_static(user.args[0]):
            return True
    return False


def recognise_positions(module: GraphModule, context: Context) -> int:
    counts = calls(module, aten.arange.default, aten.arange.start)
    counts = [node for node in counts if node.args in ((1,), (0, 1)) and not _selects_the_token(node)]
    for positions in module.graph.find_nodes(op="placeholder", target="positions"):
        for node in counts:
            dtype = value(node).dtype
            converted = positions if dtype == value(positions).dtype else emit(node, aten.to.dtype, positions, dtype)
            node.replace_all_uses_with(converted)
        return len(counts)
    return 0
