"""Follows a product's matrix back, through fusion, sharding and absorption, to the layers that store its parts."""

import enum
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from autodeploy.kernels.adapter_weights import Layer
from autodeploy.transforms.ir.graph import arguments, aten, named_arguments, shape
from autodeploy.transforms.ir.module_names import module_name, shared_start

_TRANSPOSES = aten.t.default, aten.numpy_T.default, aten.transpose.int, aten.permute.default
_VIEWS: dict[Any, Any] = {op: op for op in (*_TRANSPOSES, aten.narrow.default)} | {
    aten.reshape.default: aten.view.default
}


class Use(enum.StrEnum):
    FORWARD = enum.auto()
    BACKWARD = enum.auto()  # Through the layer's transpose, as absorbed latent attention takes its queries.
    GAINS = enum.auto()  # Only DoRA's gains, which come before a backward product.


class Segment(NamedTuple):
    """Neighbouring outputs of a product that come from one layer, or with an empty `layer` from none that adapts.

    They are the outputs from `first_output` on, of the matrix that it uses, for the inputs from `first_input` on.
    """

    width: int
    layer: str = ""
    use: Use = Use.FORWARD
    first_output: int = 0
    first_input: int = 0


def encode(segments: Iterable[Segment]) -> str:
    return json.dumps(list(segments))


def segments_of(site: Node) -> list[Segment]:
    """Those of a call of `lora_site`."""
    stored = json.loads(named_arguments(site)["segments"])
    return [Segment(width, layer, Use(use), *firsts) for width, layer, use, *firsts in stored]


def _stored_view(node: Node) -> tuple[Node, Tensor] | None:
    """The stored matrix that a node is a view of, and that view on the meta device."""
    if node.op == "get_attr":
        return (node, torch.empty(shape(node), device="meta")) if len(shape(node)) == 2 else None
    if node.target not in _VIEWS or (source := _stored_view(node.all_input_nodes[0])) is None:
        return None
    try:
        return source[0], _VIEWS[node.target](source[1], *arguments(node)[1:])
    except RuntimeError:  # A reshape that must copy.
        return None


class SegmentFinder:
    """Finds the segments that come from `wanted`, among all the graph's `layers`."""

    def __init__(self, layers: Sequence[Layer], wanted: Sequence[Layer]) -> None:
        self._wanted = set(wanted)
        self._by_weight: dict[tuple[str, bool], list[Layer]] = defaultdict(list)
        for layer in layers:
            self._by_weight[layer.weight, layer.kind == "embedding"].append(layer)

    def of_matrix(self, product: Node, weight: Node) -> list[Segment]:
        if weight.target is aten.cat.default and arguments(weight)[1] == 0:
            return [segment for part in arguments(weight)[0] for segment in self.of_matrix(product, part)]
        found = _stored_view(weight)
        return [self._segment(product, *found, is_lookup=False) if found else Segment(shape(weight)[0])]

    def of_stack(self, product: Node, weights: Node, chosen: list[int]) -> list[Segment]:
        """One for each of the `chosen` matrices of `[count, outputs, inputs]`."""
        if (found := _stored_view(weights)) is None:
            return []
        stored, stack = found
        return [self._segment(product, stored, stack[index], is_lookup=False) for index in chosen]

    def of_table(self, lookup: Node, table: Node) -> list[Segment]:
        found = _stored_view(table)
        return [self._segment(lookup, found[0], found[1].T, is_lookup=True)] if found else []

    def _layer(self, product: Node, stored: Node, is_lookup: bool) -> Layer | None:
        """Of layers that share a weight, the one whose name is the most like the node's."""
        tied = self._by_weight[str(stored.target), is_lookup]
        name = module_name(product).split(".")
        return max(tied, key=lambda layer: len(shared_start([layer.name.split("."), name])), default=None)

    def _segment(self, product: Node, stored: Node, matrix: Tensor, *, is_lookup: bool) -> Segment:
        """`matrix` is `[outputs, inputs]`. It must cover all of the layer's inputs, unless it is a rank's table."""
        layer, width = self._layer(product, stored, is_lookup), len(matrix)
        if layer is None or layer not in self._wanted:
            return Segment(width)
        rows, columns = shape(stored)
        firsts = divmod(int(matrix.storage_offset()), columns)
        if _has_strides(matrix, columns, 1):
            is_forward = layer.kind == "linear"
        elif _has_strides(matrix, 1, columns):
            is_forward, firsts = layer.kind != "linear", firsts[::-1]
        else:
            return Segment(width)
        inputs = columns if layer.kind == "linear" else rows
        if not is_lookup and matrix.shape[is_forward] != inputs:
            return Segment(width)
        return Segment(width, layer.path, Use.FORWARD if is_forward else Use.BACKWARD, *firsts)


def _has_strides(matrix: Tensor, *strides: int) -> bool:
    actual = zip(matrix.shape, matrix.stride(), strides, strict=True)
    return all(size == 1 or stride == wanted for size, stride, wanted in actual)
