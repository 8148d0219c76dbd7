"""On a GPU, a region, attention or `add_lora` adds up the sums of a split product as it reads them.

That saves a launch. Sums that are rounded to 16 bits anyway are handed on like that, which halves what is written
and read.
"""

import torch
from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.kernels.table import unfused
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import make_fused
from autodeploy.transforms.ir.fused_region import fused_region
from autodeploy.transforms.ir.graph import aten, gpu_matrix, named_arguments, shape, stored_arguments, value


def _may_leave_sums(product: Node) -> bool:
    """Its kernel's splits, or its sums of 16 bits, need only be added or widened."""
    op, given = unfused(product.target), named_arguments(product)
    if op not in (ops.packed_linear, ops.packed_expert_linear) or given.get("tail"):
        return False
    matrix = gpu_matrix(product)
    is_linear = given["bias"] is None if matrix.experts else not given["gated"] and given["activation"] == "none"
    return is_linear and (matrix.splits > 1 or matrix.sums_dtype() != torch.float32)


def _adds_parts(reader: Node, holders: list[Node]) -> bool:
    """Attention does not where it rotates pieces of a head apart."""
    if unfused(reader.target) is ops.add_lora:
        return named_arguments(reader)["x"] not in holders
    if unfused(reader.target) is ops.paged_attention:
        angles = named_arguments(reader).get("angles")
        return not angles or shape(angles[0])[1] == stored_arguments(reader)["k_cache"].shape[2]
    return fused_region(reader) is not None


def fuse_splits(module: GraphModule, context: Context) -> int:
    matches = 0
    for product in filter(_may_leave_sums, module.graph.nodes):
        holders = [product, *(user for user in product.users if user.target is aten.narrow.default)]
        readers = [user for holder in holders for user in holder.users if user not in holders]
        if not all(_adds_parts(reader, holders) for reader in readers):
            continue
        matrix = gpu_matrix(product)
        make_fused(product, **{"dtype": matrix.sums_dtype()} if matrix.experts else {"in_parts": True})
        for reader in readers:
            make_fused(reader)
        for holder in holders:  # Listings show these.
            in_parts = value(holder)[..., None].expand(-1, -1, matrix.splits)
            holder.meta["val"] = value(holder).to(matrix.sums_dtype()) if matrix.experts else in_parts
        matches += 1
    return matches
