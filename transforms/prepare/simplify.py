"""Canonicalises the graph: tensor rearrangements become `reshape` and `narrow`, and constants become `full`."""

import operator

import torch
from torch.fx import GraphModule, Node

from autodeploy.kernels.private_torch import op_name
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import emit, replace
from autodeploy.transforms.ir.graph import arguments, aten, numel, shape, value

# These return their first argument's values in order, provided that size and type are unchanged.
_KEEP_ORDER = {
    *("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("contiguous", "clone", "alias", "detach", "to", "_to_copy", "type_as", "lift_fresh_copy"),
    *("expand", "expand_as", "repeat", "select", "slice", "narrow"),
}
# These overwrite a part of their first argument with their second, which is all of it if their sizes agree.
_OVERWRITE = ("copy", "select_scatter", "slice_scatter")
# These take no more than a shape or a type from their first argument.
_FILLS = {"zeros_like": 0, "new_zeros": 0, "empty_like": 0, "new_empty": 0, "ones_like": 1, "new_ones": 1}
_FILLS_GIVEN = ("full_like", "new_full")


def _constant(node: Node, name: str) -> Node:
    fill = node.args[-1] if name in _FILLS_GIVEN else _FILLS[name]
    return emit(node, aten.full.default, list(shape(node)), fill, dtype=value(node).dtype, val=value(node))


def _only_reshapes(node: Node, name: str) -> bool:
    source, *rest = arguments(node) or [None]
    if not isinstance(source, Node) or not all(isinstance(value(n), torch.Tensor) for n in (source, node)):
        return False
    if numel(source) != numel(node) or value(source).dtype != value(node).dtype:
        return False
    if name in ("transpose", "permute"):
        return node.target(value(source), *rest).is_contiguous()  # type: ignore[operator]
    if name == "dropout":
        return not rest[1]
    if name in ("mul", "div"):
        return rest == [1]
    return name in _KEEP_ORDER


def _overwrites_all(node: Node, name: str) -> bool:
    if name not in _OVERWRITE or not isinstance(source := node.args[1], Node):
        return False
    return numel(source) == numel(node) and value(source).dtype == value(node).dtype


def _as_narrow(node: Node) -> tuple[Node, int, int] | None:
    """The source, dimension and start of a plain slice, or of one piece of a split."""
    if node.target is aten.slice.Tensor:
        source, dim, start, _, step = arguments(node)
        if step == 1 and not isinstance(start, Node):
            return source, dim, slice(start, None).indices(shape(source)[dim])[0]
    if node.target is operator.getitem:
        split, index = arguments(node)
        if split.target in (aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default):
            source, _, dim = arguments(split)
            return source, dim, sum(piece.shape[dim] for piece in value(split)[:index])
    return None


def simplify(module: GraphModule, context: Context) -> int:
    matches = 0
    for node in list(module.graph.nodes):
        name = op_name(node.target)
        if name.startswith("_assert"):
            module.graph.erase_node(node)
        elif name and _only_reshapes(node, name):
            replace(node, arguments(node)[0])
        elif _overwrites_all(node, name):
            replace(node, arguments(node)[1])
        elif name in (*_FILLS, *_FILLS_GIVEN):
            replace(node, _constant(node, name))
        elif piece := _as_narrow(node):
            source, dim, start = piece
            replace(node, emit(node, aten.narrow.default, source, dim % len(shape(source)), start, shape(node)[dim]))
        else:
            continue
        matches += 1
    return matches
