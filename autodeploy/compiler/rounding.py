"""How a compiled graph rounds weights, activations and the KV cache, so that transformers can be run likewise."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from autodeploy.core.interfaces import WeightSource
from autodeploy.kernels.cache_format import CacheFormat
from autodeploy.kernels.ops import packing
from autodeploy.kernels.quantized_rows import quantize
from autodeploy.kernels.quantized_tensor import QuantizedTensor, StoredMatrix
from autodeploy.kernels.weight_format import CHUNK, FLOAT32, INT4, INT8, WeightFormat
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import aten, calls
from autodeploy.transforms.ir.stored_weights import LAYOUT_OPS, stored_names


class RoundedWeights:
    """A `WeightSource` that rounds the matrices in `roundings`, each to a format and in groups along a dimension."""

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
        if not rounding.is_quantized:
            return stored.to(rounding.dtype)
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


def _to_eight_bits(x: Tensor) -> Tensor:
    chunks = functional.pad(x, (0, -x.shape[-1] % CHUNK)).unflatten(-1, (-1, CHUNK))
    scales = chunks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return ((chunks / scales).round() * scales).flatten(-2)[..., : x.shape[-1]]


def _to_floats(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda x: x.to(dtype).to(x.dtype)


def _activation_rounding(formats: set[WeightFormat], *, on_gpu: bool) -> Callable[[Tensor], Tensor] | None:
    """The coarsest that any of a graph's GEMMs applies. A GPU rounds to the weights' type, even as stored."""
    if any(form.has_integer_products for form in formats):
        return _to_eight_bits
    operands = {form.gpu_operand for form in formats if on_gpu or form.bfloat16_products}
    return next((_to_floats(dtype) for dtype in (torch.bfloat16, torch.float16) if dtype in operands), None)


class _RoundedProducts(TorchFunctionMode):
    """Rounds the activations of every GEMM, and the keys and values in attention's two products."""

    def __init__(self, round_activations: Callable[[Tensor], Tensor], cache_format: CacheFormat) -> None:
        super().__init__()
        self._activations = round_activations
        self._cached = cache_format.rounded

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        args = list(args)
        if name in ("linear", "addmm"):
            args[name == "addmm"] = self._activations(args[name == "addmm"])
        elif name in ("matmul", "__matmul__", "bmm") and args[0].shape[-1] > 1:  # Not RoPE's outer product.
            first, second = args[:2]
            args[0] = self._cached(first) if second.ndim > 3 else self._activations(first)
            args[1] = self._cached(second) if second.ndim > 2 else second
        return func(*args, **(kwargs or {}))


class Rounding:
    """That of a graph whose weights are packed, but not yet loaded.

    `weights` are rounded just as the graph's are. A matrix that the graph computes from stored ones cannot be, so
    `noisy_weights` has those stored ones rounded too, which moves the logits about as far.
    """

    def __init__(self, packed: GraphModule, context: Context) -> None:
        exact: dict[str, tuple[WeightFormat, int]] = {}
        approximate: dict[str, tuple[WeightFormat, int]] = {}
        formats = set()
        for node in calls(packed, packing.pack):
            matrix = node.all_input_nodes[0]
            formats.add(rounding := WeightFormat.of(str(node.args[1])))
            # A fused matrix may join floats to stored codes, whose format is then no rounding of those floats.
            is_stored = rounding.is_quantized and not (context.weight_format and rounding in (INT8, INT4))
            if rounding != FLOAT32 and not is_stored:
                exact |= {name: (rounding, dim) for name, dim in _input_dims(matrix).items()}
                approximate |= dict.fromkeys(stored_names(matrix, packed), (rounding, -1))
        self.weights = RoundedWeights(context.weights, exact)
        self.noisy_weights = RoundedWeights(context.weights, approximate | exact)
        self.of_activations = _activation_rounding(formats, on_gpu=context.gpu is not None)
        self._cache_format = context.cache_format
        self.is_lossy = bool(self.of_activations or self._cache_format.is_lossy or approximate.keys() - exact)

    def imitated(self) -> TorchFunctionMode:
        return _RoundedProducts(self.of_activations or (lambda x: x), self._cache_format)
