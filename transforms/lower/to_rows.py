"""Lowers a few kinds of ATen op, on tensors of any shape, to row ops. `decompose` reduces the others to these."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import emit
from autodeploy.transforms.ir.graph import arguments, aten, call_with, is_static, numel, shape, value
from autodeploy.transforms.ir.pattern import aten_name, function_kind, is_engine_op
from autodeploy.transforms.ir.rows import RowBuilder, column_indices

Rule = Callable[[RowBuilder, Node], Node]

_TYPES = (torch.float32, torch.int64, torch.int32, torch.bool)
_MOVES = {
    *("narrow", "slice", "select", "transpose", "t", "permute", "movedim", "expand", "repeat", "tile", "flip", "roll"),
    *("cat", "stack", "slice_scatter", "select_scatter", "diagonal"),
    *("squeeze", "unsqueeze", "clone", "alias", "detach"),
}
_SPLITS = {"split", "split_with_sizes", "chunk", "unbind"}
_TAKES_VECTORS = {ops.pick_columns: 2, ops.put_columns: 3}  # How many leading arguments may be vectors.


def _move(rows: RowBuilder, node: Node) -> Node:
    """Lowers an op that only rearranges values. Running it on column indices shows where each column goes."""
    call: Any = node.args[0] if node.target is operator.getitem else node
    numbers = {}
    joined = None
    for source in sorted(call.all_input_nodes, key=is_static):
        numbers[source] = column_indices(source, numel(joined) if joined else 0)
        if numel(source):
            row = rows.row(node, source)
            joined = emit(node, ops.concat, joined, row) if joined else row
    moved = call_with(call, numbers.__getitem__)
    assert joined is not None
    return rows.take(node, joined, moved if call is node else moved[node.args[1]])


def _unary(rows: RowBuilder, node: Node) -> Node:
    kind = function_kind(node)
    return emit(node, ops.unary if kind in ops.UNARY else ops.activation, rows.row(node, arguments(node)[0]), kind)


def _binary(rows: RowBuilder, node: Node) -> Node:
    name = aten_name(node)
    a, b = (rows.operand(node, given) for given in arguments(node)[:2])
    if name in ("add", "mul"):
        return emit(node, getattr(ops, name), *sorted((a, b), key=is_static))
    return emit(node, ops.binary, b, a, "lt") if name == "gt" else emit(node, ops.binary, a, b, name)


def _where(rows: RowBuilder, node: Node) -> Node:
    return emit(node, ops.where, *(rows.operand(node, given) for given in arguments(node)))


def _cast(rows: RowBuilder, node: Node) -> Node:
    source = arguments(node)[0]
    dtype = value(node).dtype
    row = rows.row(node, source)
    if dtype == torch.bool != value(source).dtype:
        return emit(node, ops.where, row, rows.operand(node, 1), rows.operand(node, 0))
    is_cut = value(source).is_floating_point() and not dtype.is_floating_point
    return emit(node, ops.unary, row, "trunc") if is_cut else row


def _reduced(node: Node) -> range | None:
    """The dimensions that the node reduces over, or `None` unless they are adjacent."""
    x, dims, *_ = arguments(node)
    dims = sorted(dim % max(len(shape(x)), 1) for dim in dims or range(len(shape(x))))
    return range(dims[0], dims[-1] + 1) if dims and len(dims) == dims[-1] + 1 - dims[0] else None


def _reduce(rows: RowBuilder, node: Node) -> Node:
    x = arguments(node)[0]
    dims = _reduced(node) or range(0)
    count = math.prod(shape(x)[dims.start : dims.stop])
    inner = math.prod(shape(x)[dims.stop :])
    return emit(node, ops.reduce_columns, rows.row(node, x), count, inner, aten_name(node))


def _is_arithmetic(node: Node) -> bool:
    name = aten_name(node)
    rest = arguments(node)[2:]
    dtype = value(node).dtype
    if name in ("add", "sub"):
        return rest == [1] and dtype != torch.bool
    if name == "mul":  # A product of integers may outgrow a float.
        return dtype == torch.float32 or any(value(source).dtype == torch.bool for source in node.all_input_nodes)
    if name == "pow":
        return dtype == torch.float32 and arguments(node)[1] not in (2, 3)
    return name in (*ops.BINARY, "gt") and not rest


def rule_for(node: Node) -> Rule | None:
    """The function that lowers the node, if there is one."""
    is_piece = node.target is operator.getitem and aten_name(node.all_input_nodes[0]) in _SPLITS
    sources = node.all_input_nodes[0].all_input_nodes if is_piece else node.all_input_nodes
    tensors = [value(other) for other in (node, *sources) if not is_static(other)]
    if is_static(node) or not all(getattr(x, "dtype", None) in _TYPES for x in tensors) or not numel(node):
        return None
    name = aten_name(node)
    if is_piece or name in _MOVES or node.target is aten.repeat_interleave.self_int:
        return _move if any(numel(source) for source in sources if not is_static(source)) else None
    if (name in ops.UNARY and len(arguments(node)) == 1) or name in ops.ACTIVATIONS:
        return _unary
    if name in ("to", "_to_copy") and not is_static(arguments(node)[0]):
        return _cast
    if node.target in (aten.sum.dim_IntList, aten.amax.default) and _reduced(node):
        return _reduce
    if node.target is aten.where.self:
        return _where
    return _binary if name and _is_arithmetic(node) else None


def is_lowerable(node: Node) -> bool:
    """Whether the node can reach a kernel without being decomposed."""
    if node.target is operator.getitem and is_lowerable(node.all_input_nodes[0]):
        return True
    is_view = node.target is aten.reshape.default or aten_name(node) in _SPLITS
    return is_engine_op(node) or is_view or is_static(node) or rule_for(node) is not None


def lower_to_rows(module: GraphModule, context: Context) -> int:
    rows = RowBuilder(module)
    matches = 0
    for node in list(module.graph.nodes):
        if not is_static(node):
            for index in range(_TAKES_VECTORS.get(node.target, 0)):
                node.update_arg(index, rows.row(node, node.args[index]))
        if node.op == "call_function" and (rule := rule_for(node)):
            rows.replace(node, rule(rows, node))
            matches += 1
    return matches
