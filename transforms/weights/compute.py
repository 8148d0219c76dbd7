"""Computes what a graph keeps of its weights: packed matrices, and all else that depends only on weights."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from autodeploy.base.uploads import upload
from autodeploy.kernels.ops import packing
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import arguments, aten, call_with, shape
from autodeploy.transforms.ir.stored_weights import LAYOUT_OPS, evaluate, is_from_quantized


class Piece(NamedTuple):
    """A static node whose rows are those `places` of a packed matrix."""

    node: Node
    places: torch.Tensor


def _split(node: Node, places: torch.Tensor) -> Iterator[Piece]:
    if node.target is aten.cat.default and arguments(node)[1] == 0:
        parts = arguments(node)[0]
        shares = places.split([shape(part)[0] for part in parts])
    elif node.target is packing.interleave:
        parts = arguments(node)
        shares = [places[rows] for rows in packing.interleaved_places(shape(parts[0])[0])]
    else:
        yield Piece(node, places)
        return
    for part, share in zip(parts, shares, strict=True):
        yield from _split(part, share)


def pieces_of(packed: Node) -> list[Piece]:
    """Fused projections are packed one by one, which spares the copy that would join them."""
    matrix = packed.all_input_nodes[0]
    return list(_split(matrix, torch.arange(shape(matrix)[0])))


def matrix_of(node: Node, module: GraphModule, context: Context) -> Any:
    """Computes a piece. Stored floats go to a GPU unchanged, and are rearranged there."""
    if is_from_quantized(node, module, context):
        return evaluate(node, module, context, widen=False)
    if node.target in LAYOUT_OPS:
        return call_with(node, lambda source: matrix_of(source, module, context))
    return upload(evaluate(node, module, context, widen=False), context.gpu)


def pack_into(
    out: torch.Tensor, packed: Node, rows: Iterable[packing.PlacedRows], kept: torch.Tensor | None = None
) -> None:
    _, weight_format, capability = arguments(packed)
    packing.fill(out, rows, weight_format, capability, kept)
