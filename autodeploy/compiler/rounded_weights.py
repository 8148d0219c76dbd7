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


class _InInt4:
    """A `WeightSource` that rounds the matrices in `input_dims` to int4, in groups along the dimension given."""

    def __init__(self, weights: WeightSource, input_dims: dict[str, int]) -> None:
        self._weights = weights
        self._input_dims = input_dims

    def format(self, name: str) -> WeightFormat:
        return self._weights.format(name).rounded_to(INT4 if name in self._input_dims else None)

    def read(self, name: str) -> torch.Tensor:
        stored = self._weights.read(name)
        if name not in self._input_dims or isinstance(stored, QuantizedTensor) or stored.ndim < 2:
            return stored
        moved = stored.movedim(self._input_dims[name], -1)
        rows = moved.flatten(0, -2)
        matrix = StoredMatrix(INT4, lambda indices: quantize(rows[indices], INT4))
        return QuantizedTensor.of(matrix, moved.shape).movedim(-1, self._input_dims[name])


def _input_dims(node: Node, is_transposed: bool = False) -> dict[str, int]:
    """For each stored matrix that goes into the node, the dimension that its inputs come from."""
    if node.op == "get_attr":
        return {str(node.target): -2 if is_transposed else -1}
    is_transposed ^= node.target in (aten.t.default, aten.transpose.int)
    sources = node.all_input_nodes if node.target in LAYOUT_OPS else []
    return {name: dim for source in sources for name, dim in _input_dims(source, is_transposed).items()}


def weights_to_check_with(module: GraphModule, context: Context, pipeline: Pipeline) -> WeightSource:
    """Rounding to int4 moves logits as far as a fault of the compiler's might, so transformers gets the same rounding."""
    if context.weight_format != INT4:
        return context.weights
    probe = GraphModule(module, copy.deepcopy(module.graph))
    pack_weights = pipeline.weights[0]
    pack_weights(probe, context)
    rounded = [node.all_input_nodes[0] for node in calls(probe, packing.pack) if node.args[1] == str(INT4)]
    return _InInt4(context.weights, {name: dim for node in rounded for name, dim in _input_dims(node).items()})
