"""Converts a token's tensors to float32 rows, in any arrangement. Integers below 2**24 are exact in float32."""

from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.transforms.ir.edit import add_attribute, as_row, emit, emit_filled, replace, reshaped
from autodeploy.transforms.ir.graph import aten, is_static, numel, shape, unshaped, value


def column_indices(node: Node, start: int = 0) -> torch.Tensor:
    """Each element's column in the node's row."""
    return torch.arange(start, start + numel(node)).view(shape(node))


def _is_one_id(node: Node) -> bool:
    return value(node).dtype == torch.int64 and numel(node) == 1


class RowBuilder:
    """Emits and reuses row conversions while a pass walks a graph in order. New nodes go in front of `before`."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module
        self._floats: dict[Node, Node] = {}
        self._origins: dict[Node, tuple[Node, torch.Tensor]] = {}
        self._tables: dict[bytes, Node] = {}

    def row(self, before: Node, node: Node) -> Node:
        """The node as a float32 row, or as a vector if it is static."""
        source = unshaped(node)
        if value(source).dtype != torch.float32 and source not in self._floats:
            if _is_one_id(source) and not is_static(source):
                self._floats[source] = emit(before, ops.as_floats, reshaped(before, source, [1]))
            else:
                self._floats[source] = emit(before, aten.to.dtype, source, torch.float32)
        source = self._floats.get(source, source)
        return reshaped(before, source, [numel(source)]) if is_static(source) else as_row(before, source)

    def operand(self, before: Node, given: Any) -> Node:
        """A tensor or a number, broadcast to the shape of `before`."""
        if not isinstance(given, Node):
            return emit_filled(before, numel(before), given)
        if numel(given) == numel(before):
            return self.row(before, given)
        if is_static(given):
            return self.row(before, emit(before, aten.expand.default, given, list(shape(before))))
        return self.take(before, self.row(before, given), column_indices(given).expand(shape(before)))

    def take(self, before: Node, row: Node, columns: torch.Tensor) -> Node:
        """Selects `columns` of a row. Consecutive rearrangements are composed, so they cost one copy at most."""
        columns = columns.flatten()
        if row in self._origins:
            row, earlier = self._origins[row]
            columns = earlier[columns]
        length = int(np.gcd.reduce([len(columns), *(np.flatnonzero(columns.diff().numpy() != 1) + 1)]))
        if length == len(columns) == numel(row):
            return row
        if length == len(columns):
            taken = emit(before, aten.narrow.default, row, 1, int(columns[0]), length)
        else:
            taken = emit(before, ops.take_columns, row, self._table(before, columns[::length].clone()), length)
        self._origins[taken] = row, columns
        return taken

    def replace(self, node: Node, row: Node) -> None:
        """Replaces `node` with `row`. The cast back to its dtype survives only if a fallback op or output needs it."""
        result = row
        if (dtype := value(node).dtype) != torch.float32:
            result = emit(node, ops.as_ids, row) if _is_one_id(node) else emit(node, aten.to.dtype, row, dtype)
            self._floats[result] = row
        replace(node, result)

    def _table(self, before: Node, starts: torch.Tensor) -> Node:
        if (key := starts.numpy().tobytes()) not in self._tables:
            self._tables[key] = add_attribute(self._module, before, f"columns_{len(self._tables)}", starts)
        return self._tables[key]
