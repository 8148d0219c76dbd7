"""On a GPU, a result that only the tensor cores read is written in the type that they would round it to."""

import torch
from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.kernels.ops.operand import Operand
from autodeploy.kernels.ops.region import MOST_LANES
from autodeploy.kernels.table import unfused
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import make_fused
from autodeploy.transforms.ir.fused_region import fused_region
from autodeploy.transforms.ir.graph import arguments, gpu_matrix, numel, stored_arguments, value

_FLOAT32, _BFLOAT16 = Operand(torch.float32), Operand(torch.bfloat16)


def _holders(node: Node) -> list[Node]:
    """The node, and those that only move its values."""
    movers = [user for user in node.users if user.target is ops.gather_rows or user.meta.get("only_moves_values")]
    return [node, *(holder for mover in movers for holder in _holders(mover))]


def _without_fp8(operand: Operand) -> Operand:
    """Values go through bfloat16 on their way to FP8 anyway."""
    return _BFLOAT16 if operand.is_fp8 else operand


def _read_as(holder: Node, user: Node) -> Operand:
    """Experts find the scales of FP8 for themselves, since each slot may have an input of its own."""
    op = unfused(user.target)
    if op is ops.add_lora:
        return _FLOAT32 if holder is user.args[0] else Operand(stored_arguments(user)["down"].dtype)
    if op not in ops.FUSED or holder in (*user.args[1:], *user.kwargs.values()):
        return _FLOAT32
    if op is ops.paged_attention:  # Queries that it rotates itself are rounded only then.
        cache_type = stored_arguments(user)["k_cache"].dtype
        return Operand(cache_type) if cache_type.itemsize == 2 and not user.kwargs.get("angles") else _FLOAT32
    operand = Operand.of(gpu_matrix(user).layout)
    return operand if op is ops.packed_linear else _without_fp8(operand)


def _round(result: Node, *, sees_whole_rows: bool) -> Operand | None:
    """What all its readers would round it to, which its examples then show. FP8 needs a whole row's peak."""
    holders = _holders(result)
    operands = {_read_as(holder, user) for holder in holders for user in holder.users if user not in holders}
    if len(operands) > 1 or len(holders) > 1 or not sees_whole_rows:
        operands = set(map(_without_fp8, operands))
    if len(operands) != 1 or _FLOAT32 in operands:
        return None
    [operand] = operands
    for holder in holders:
        if "val" in holder.meta:
            holder.meta["val"] = operand.stored(value(holder))
    return operand


def fuse_rounding(module: GraphModule, context: Context) -> int:
    matches = 0
    for node in module.graph.nodes:
        if unfused(node.target) in ops.FUSED and (operand := _round(node, sees_whole_rows=False)):
            make_fused(node, dtype=operand.dtype)
            matches += 1
        elif fused := fused_region(node):
            for result in node.users:
                if operand := _round(result, sees_whole_rows=numel(result) <= MOST_LANES):
                    fused.round_output(arguments(result)[1], operand)
                    matches += 1
            node.meta["val"] = tuple(map(value, sorted(node.users)))
    return matches
