"""On a GPU, a result that only products read is written in the type that they would round it to."""

import torch
from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.kernels.table import unfused
from autodeploy.kernels.weight_format import WeightFormat
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import make_fused
from autodeploy.transforms.ir.graph import picks_of, weight_format

_ROUND_THEIR_FIRST_RESULT = ops.add_rms_norm, ops.add_layer_norm


def _holders(node: Node) -> list[Node]:
    """The node, and those that only move its values."""
    movers = [user for user in node.users if user.target is ops.gather_rows or user.meta.get("only_moves_values")]
    return [node, *(holder for mover in movers for holder in _holders(mover))]


def _read_as(holder: Node, user: Node) -> torch.dtype:
    is_product = unfused(user.target) is ops.packed_linear and user.args[0] is holder
    return WeightFormat.of(weight_format(user)).gpu_operand if is_product else torch.float32


def fuse_rounding(module: GraphModule, context: Context) -> int:
    matches = 0
    for node in [node for node in module.graph.nodes if unfused(node.target) in ops.FUSED]:
        results = picks_of(node, 0) if unfused(node.target) in _ROUND_THEIR_FIRST_RESULT else [node]
        holders = [holder for result in results for holder in _holders(result)]
        types = {_read_as(holder, user) for holder in holders for user in holder.users if user not in holders}
        if len(types) != 1 or (dtype := types.pop()) == torch.float32:
            continue
        make_fused(node, dtype=dtype)
        for rounded in {node, *holders}:
            match rounded.meta.get("val"):  # Listings show these types.
                case (first, *others):
                    rounded.meta["val"] = first.to(dtype), *others
                case torch.Tensor() as example:
                    rounded.meta["val"] = example.to(dtype)
        matches += 1
    return matches
