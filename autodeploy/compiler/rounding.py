"""How a compiled graph rounds weights, activations and the KV cache, so that transformers can be run likewise."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from autodeploy.core.interfaces import WeightSource
from autodeploy.factories.target.causal_lm import AddHooks
from autodeploy.factories.target.streamed_products import RoundedRows
from autodeploy.factories.target.tracing import name_in_graph
from autodeploy.kernels import ops
from autodeploy.kernels.cache_format import CACHE_FORMATS, FP8_CACHE
from autodeploy.kernels.ops import packing
from autodeploy.kernels.ops.gpu_packing import Layout, packed_dtype
from autodeploy.kernels.ops.operand import Operand
from autodeploy.kernels.quantized_tensor import QuantizedTensor, StoredMatrix
from autodeploy.kernels.weight_format import CHUNK, FLOAT32, FP8_LIMIT, INT8, WeightFormat
from autodeploy.transforms.ir.attention import AttentionCall
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import aten, calls
from autodeploy.transforms.ir.module_names import module_name
from autodeploy.transforms.ir.stored_weights import LAYOUT_OPS, stored_names

# Calibration puts its text's peak at FP8's limit, and other texts go a little beyond that.
_CLAMPED_FROM = 2 * FP8_LIMIT


class RoundedWeights(WeightSource):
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
        matrix = StoredMatrix(rounding, RoundedRows(moved.flatten(0, -2), rounding))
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


def _activation_rounding(formats: set[WeightFormat], capability: int) -> Callable[[Tensor], Tensor] | None:
    """The coarsest that any of a graph's GEMMs applies. A GPU rounds to the weights' type, even as stored."""
    rounding = [form for form in formats if capability or form.bfloat16_products]
    operands = {Operand.of(Layout.of(form, packed_dtype(form, capability))) for form in rounding}
    if any(form.has_integer_products for form in formats) and not any(operand.is_fp8 for operand in operands):
        return _to_eight_bits
    coarsest = max(operands, key=lambda operand: (torch.finfo(operand.dtype).eps, not operand.by_block), default=None)
    return coarsest.values if coarsest and coarsest.dtype != torch.float32 else None


class _RoundedProducts(TorchFunctionMode):
    """Rounds the activations of every GEMM, and both sides of attention's two products."""

    def __init__(self, round_activations: Callable[[Tensor], Tensor], round_cached: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._activations = round_activations
        self._cached = round_cached

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        args = list(args)
        if name in ("linear", "addmm"):
            x = args[name == "addmm"]  # A GPU is given its float32 values as float64.
            args[name == "addmm"] = self._activations(x.float()).to(x.dtype)
        elif name in ("matmul", "__matmul__", "bmm") and args[0].shape[-1] > 1:  # Not RoPE's outer product.
            first, second = args[:2]
            args[0] = self._cached(first) if second.ndim > 3 else self._activations(first)
            args[1] = self._cached(second) if second.ndim > 2 else second
        return func(*args, **(kwargs or {}))


class _RoundedToFp8(TorchFunctionMode):
    """Rounds the keys and values of the attention modules in `scales`, and nothing else: FP8 is too coarse to guess.

    Within such a module, the product before the softmax has the keys, and the one after it the values.
    """

    def __init__(self, scales: Mapping[str, Tensor], clamped: set[str]) -> None:
        super().__init__()
        self._scales = scales
        self._clamped = clamped
        self._running: str | None = None
        self._has_weights = False

    def add_hooks(self, model: torch.nn.Module) -> None:
        for path, module in model.named_modules():
            if (name := name_in_graph(path)) in self._scales:
                module.register_forward_pre_hook(functools.partial(self._enter, name))
                module.register_forward_hook(functools.partial(self._enter, None))

    def _enter(self, name: str | None, *_: object) -> None:
        self._running, self._has_weights = name, False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self._has_weights |= name == "softmax"
        if self._running is not None and name in ("matmul", "__matmul__") and args[1].ndim == 4:
            first, cached = args
            scales = self._scales[self._running][int(self._has_weights)]
            scales = scales.repeat_interleave(cached.shape[1] // len(scales))[:, None, None]
            if (cached.abs() > _CLAMPED_FROM * scales).any():
                self._clamped.add(self._running)
            args = first, FP8_CACHE.rounded(cached, scales)
        return func(*args, **(kwargs or {}))


def _fp8_scales(attention: Node) -> Tensor:
    """Transformers has no product with a latent, so its keys and values, which that scale is not for, stand in."""
    scales = attention.meta["cache_scales"]
    return torch.ones(2, 1) if scales is None or AttentionCall.of(attention).is_latent else scales


class Rounding:
    """That of a graph whose weights are packed, but not yet loaded.

    `weights` are rounded just as the graph's are. A matrix that the graph computes from stored ones cannot be, so
    `noisy_weights` has those stored ones rounded too, which moves the logits about as far. A run in `imitated`
    notes in `clamped` the attention modules whose keys or values lie well beyond an FP8 cache's range.
    """

    def __init__(self, packed: GraphModule, context: Context) -> None:
        exact: dict[str, tuple[WeightFormat, int]] = {}
        approximate: dict[str, tuple[WeightFormat, int]] = {}
        formats = set()
        made_while_loading = (context.weight_format, INT8) if context.weight_format else ()
        for node in calls(packed, packing.pack):
            matrix = node.all_input_nodes[0]
            formats.add(rounding := WeightFormat.of(str(node.args[1])))
            # A fused matrix may join floats to stored codes, whose format is then no rounding of those floats.
            is_stored = rounding.is_quantized and rounding not in made_while_loading
            if rounding != FLOAT32 and not is_stored:
                exact |= {name: (rounding, dim) for name, dim in _input_dims(matrix).items()}
                approximate |= dict.fromkeys(stored_names(matrix, packed), (rounding, -1))
        self.weights = RoundedWeights(context.weights, exact)
        self.noisy_weights = RoundedWeights(context.weights, approximate | exact)
        self.of_activations = _activation_rounding(formats, context.capability)
        self._cache_format = context.cache_format
        self.is_lossy = bool(self.of_activations or self._cache_format.is_lossy or approximate.keys() - exact)
        fp8_layers = calls(packed, ops.attention) if self._cache_format.is_quantized else []
        self._fp8_scales = {module_name(node): _fp8_scales(node) for node in fp8_layers}
        self.clamped: set[str] = set()

    @contextlib.contextmanager
    def imitated(self) -> Iterator[AddHooks]:
        """Makes transformers' model round likewise, once the function that this yields has been given that model."""
        # A GPU multiplies with an FP8 cache in 16 bits.
        in_products = CACHE_FORMATS["bfloat16"] if self._cache_format.is_quantized else self._cache_format
        to_fp8 = _RoundedToFp8(self._fp8_scales, self.clamped)
        with _RoundedProducts(self.of_activations or (lambda x: x), in_products.rounded), to_fp8:
            yield to_fp8.add_hooks
