"""The weights with which transformers is run, to check a compiled graph against it."""

import copy

import torch
from torch.fx import GraphModule, Node

from autodeploy.core.interfaces import WeightSource
from autodeploy.kernels.ops import packing
from autodeploy.kernels.quantized_rows import quantize
from autodeploy.kernels.quantized_tensor import QuantizedTensor, StoredMatrix
from autodeploy.kernels.weight_format import INT4, WeightFormat
from autodeploy.transforms.context import Context
from autodeploy.transforms.graph import aten, calls
from autodeploy.transforms.settings import Pipeline
from autodeploy.transforms.stored_weights import LAYOUT_OPS


class RoundedWeights:
    """A `WeightSource` that quantises the matrices in `roundings`, each to a format and in groups along a dimension."""

    def __init__(self, weights: WeightSource, roundings: dict[str, tuple[WeightFormat, int]]) -> None:
        self._weights = weights
        self._roundings = roundings

    def format(self, name: str) -> WeightFormat:
        return self._weights.format(name).rounded_to(self._roundings[name][0] if name in self._roundings else None)

    def read(self, name: str) -> torch.Tensor:
        stored = self._weights.read(name)
        if name not in self._roundings or isinstance(stored, QuantizedTensor) or stored.ndim < 2:
            return stored
        rounding, input_dim = self._roundings[name]
        moved = stored.movedim(input_dim, -1)
        rows = moved.flatten(0, -2)
        matrix = StoredMatrix(rounding, lambda indices: quantize(rows[indices], rounding))
        return QuantizedTensor.of(matrix, moved.shape).movedim(-1, input_dim)


def _input_dims(node: Node, is_transposed: bool = False) -> dict[str, int]:
    """For each stored matrix that goes into the node, the dimension that its inputs come from."""
    if node.op == "get_attr":
        return {str(node.target): -2 if is_transposed else -1}
    is_transposed ^= node.target in (aten.t.default, aten.transpose.int)
    sources = node.all_input_nodes if node.target in LAYOUT_OPS else []
    return {name: dim for source in sources for name, dim in _input_dims(source, is_transposed).items()}


def weights_to_check_with(module: GraphModule, context: Context, pipeline: Pipeline) -> WeightSource:
    """Rounding to int4 moves logits as far as a compiler's fault might, so transformers gets the same rounding."""
    if context.weight_format != INT4:
        return context.weights
    probe = GraphModule(module, copy.deepcopy(module.graph))
    pack_weights = pipeline.weights[0]
    pack_weights(probe, context)
    rounded = [node.all_input_nodes[0] for node in calls(probe, packing.pack) if node.args[1] == str(INT4)]
    roundings = {name: (INT4, dim) for node in rounded for name, dim in _input_dims(node).items()}
    return RoundedWeights(context.weights, roundings)
