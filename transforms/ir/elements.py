"""Picks elements out of a traced tensor, and tells which of them are copies of each other.

Models broadcast small operands to the size of a recurrent state before they compute with them. This finds the small
operands again, by following the picked elements back through rearrangements and pointwise ops.
"""

import functools
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from autodeploy.kernels import ops
from autodeploy.transforms.ir.edit import add_attribute, as_row, as_vector, emit, reshaped
from autodeploy.transforms.ir.graph import arguments, aten, call_with, is_static, numel, shape
from autodeploy.transforms.ir.rows import column_indices

_MOVES = (
    *(aten.reshape.default, aten.expand.default, aten.repeat.default, aten.repeat_interleave.self_int),
    *(aten.transpose.int, aten.permute.default),
)


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _norm_width(node: Node) -> int:
    return numel(arguments(node)[1])


def _fresh_labels(node: Node, sizes: tuple[int, ...]) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(node.name.encode()))
    return torch.randint(2**62, sizes, generator=generator)


def _mixed(first: Tensor, second: Tensor) -> Tensor:
    product = first * 0x2545F4914F6CDD1D + second
    return product ^ (product >> 29)


def _labels(node: Node) -> Tensor:
    """A random number for each element, which is equal for those that are computed alike from the same values."""
    if node.target in _MOVES:
        return call_with(node, _labels)
    if _is_pointwise(node):
        return functools.reduce(_mixed, map(_labels, node.all_input_nodes), _fresh_labels(node, ())).expand(shape(node))
    if node.target is ops.rms_norm:
        heads = _labels(node.all_input_nodes[0]).reshape(-1, _norm_width(node))
        return _mixed(heads, _mixed(heads, torch.arange(heads.shape[1])).sum(1, keepdim=True)).view(shape(node))
    return _fresh_labels(node, shape(node))


def _is_constant(x: Tensor, axis: int) -> bool:
    return bool((x == x.narrow(axis, 0, 1)).all())


class Elements(NamedTuple):
    """`node.flatten()[index]`."""

    node: Node
    index: Tensor  # type: ignore[assignment]

    def labels(self) -> Tensor:
        """In the shape of `index`. Elements with equal labels have equal values, whatever the token."""
        return _labels(self.node).flatten()[self.index]

    def varies_along(self, axis: int) -> bool:
        return not _is_constant(self.labels(), axis)

    def equals(self, other: "Elements") -> bool:
        return torch.equal(self.labels(), other.labels())

    def first_along(self, *axes: int) -> "Elements":
        return Elements(self.node, functools.reduce(lambda index, axis: index.narrow(axis, 0, 1), axes, self.index))

    def every(self, step: int) -> "Elements":
        """Along the first axis."""
        return Elements(self.node, self.index[::step])

    def unmoved(self) -> "Elements":
        """The same elements, in the node that computes them."""
        node, index = self
        while node.target in _MOVES:
            source = node.all_input_nodes[0]
            if node.target is not aten.reshape.default:
                index = call_with(node, column_indices).flatten()[index]
            node = source
        return Elements(node, index)

    def operands(self, op: Any) -> list["Elements"]:
        """What a pointwise `op` of tensors computes these elements from; nothing if they come from another op."""
        computed = self.unmoved()
        if computed.node.target is not op or computed.node.kwargs:
            return []
        if not all(isinstance(operand, Node) for operand in computed.node.args):
            return []
        return [computed.operand(operand) for operand in computed.node.args]  # type: ignore[arg-type]

    def operand(self, source: Node) -> "Elements":
        """The elements of `source` that a pointwise node computes these from."""
        return Elements(source, column_indices(source).expand(shape(self.node)).flatten()[self.index])


class ElementEmitter:
    """Inserts, in front of `before`, nodes that compute just the elements asked for, and each of them once."""

    def __init__(self, before: Node) -> None:
        self._before = before
        self._emitted: dict[Any, Node] = {}

    def emit(self, elements: Elements) -> Node:
        """In the shape of their index."""
        compact = self._compact(elements)
        if shape(compact) == elements.index.shape:
            return compact
        return emit(self._before, aten.expand.default, compact, list(elements.index.shape))

    def _compact(self, elements: Elements) -> Node:
        """The result has size 1 along the axes that only repeat."""
        elements = elements.unmoved()
        repeating = [axis for axis in range(elements.index.ndim) if _is_constant(elements.index, axis)]
        node, index = elements = elements.first_along(*repeating)
        if (key := (node, index.shape, index.numpy().tobytes())) not in self._emitted:
            self._emitted[key] = reshaped(self._before, self._compute(elements), index.shape)
        return self._emitted[key]

    def _compute(self, elements: Elements) -> Node:
        node, index = elements
        before = self._before
        if torch.equal(index.flatten(), torch.arange(numel(node))):
            return node
        if _is_pointwise(node):
            args, kwargs = map_arg((node.args, node.kwargs), lambda source: self._compact(elements.operand(source)))
            return emit(before, node.target, *args, **kwargs)
        if node.target is ops.rms_norm and _is_whole_heads(index, _norm_width(node)):
            x, *rest = arguments(node)
            return emit(before, ops.rms_norm, as_row(before, self.emit(Elements(x, index))), *rest)
        module: Any = before.graph.owning_module
        count = sum(name.startswith("elements_") for name, _ in module.named_buffers())
        table = add_attribute(module, before, f"elements_{count}", index.flatten().clone())
        if is_static(node):
            return emit(before, aten.index_select.default, as_vector(before, node), 0, table)
        return emit(before, ops.take_columns, as_row(before, node), table, 1)


def _is_whole_heads(index: Tensor, width: int) -> bool:
    if index.numel() % width:
        return False
    heads = index.reshape(-1, width)
    return torch.equal(heads, heads[:, :1] // width * width + torch.arange(width))
