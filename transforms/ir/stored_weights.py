"""How the checkpoint stores a graph's matrices: their formats, row by row, without reading their values."""

import functools
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from autodeploy.core.interfaces import ADAPTER_PREFIX
from autodeploy.kernels.ops import packing
from autodeploy.kernels.quantized_tensor import QuantizedTensor
from autodeploy.kernels.weight_format import FLOAT32, WeightFormat
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import aten, call_with, shape, value

# These move values without changing them, so their results are exact in the checkpoint's format.
LAYOUT_OPS = (
    *(aten.cat.default, aten.t.default, aten.transpose.int, aten.reshape.default, aten.narrow.default),
    *(aten.index_select.default, packing.interleave, packing.stack_experts),
)


class Part(NamedTuple):
    """Outputs of a matrix that are stored alike. `input_orders` has a row for each expert, or one if there are none."""

    format: WeightFormat
    outputs: torch.Tensor
    input_orders: torch.Tensor | None = None

    def is_stored_like(self, other: "Part") -> bool:
        if self.input_orders is None or other.input_orders is None:
            return self.format == other.format and self.input_orders is other.input_orders
        return self.format == other.format and torch.equal(self.input_orders, other.input_orders)


def evaluate(node: Node, module: GraphModule, context: Context, *, widen: bool) -> Any:
    """Computes a static node. With `widen` the result has the graph's dtype; else it may keep its stored format."""
    if node.op == "get_attr":
        result = module.get_buffer(str(node.target))
        result = context.weights.read(str(node.target)) if result.is_meta else result
    else:
        computes = node.target not in LAYOUT_OPS
        result = call_with(node, lambda source: evaluate(source, module, context, widen=computes))
    if widen and isinstance(result, QuantizedTensor):
        return result.dequantize()
    return result.to(value(node).dtype) if widen and isinstance(result, torch.Tensor) else result


def stored_names(node: Node, module: GraphModule) -> list[str]:
    """The checkpoint's tensors that a static node is computed from."""
    if node.op == "get_attr":
        return [str(node.target)] if module.get_buffer(str(node.target)).is_meta else []
    return [name for source in node.all_input_nodes for name in stored_names(source, module)]


def is_from_quantized(node: Node, module: GraphModule, context: Context) -> bool:
    return any(context.weights.format(name).is_quantized for name in stored_names(node, module))


def is_from_adapter(node: Node, module: GraphModule) -> bool:
    return any(f".{ADAPTER_PREFIX}" in name for name in stored_names(node, module))


def _exact_format(node: Node, module: GraphModule, context: Context) -> WeightFormat:
    """The floats that hold a static node without rounding: its stored 16-bit ones where possible, else float32."""
    if node.op == "get_attr" and stored_names(node, module):
        stored = context.weights.format(str(node.target))
        return FLOAT32 if stored.is_quantized else stored
    if node.target in LAYOUT_OPS:
        dtypes = (_exact_format(source, module, context).dtype for source in node.all_input_nodes)
        return WeightFormat.of(functools.reduce(torch.promote_types, dtypes))
    return FLOAT32


def _quantized_parts(weight: QuantizedTensor) -> list[Part] | None:
    """`None` if an output's format differs from one expert to the next."""
    serials = weight.serials.reshape(-1, weight.shape[-2])
    # Most matrices are a few runs of rows, which are quicker to compare than all rows.
    starts_run = (serials.diff(dim=1, prepend=serials[:, :1] - 1) != 0).any(0)
    runs, run_of_output = serials[:, starts_run], starts_run.cumsum(0) - 1
    parts: list[Part] = []
    part_of: dict[tuple[int, ...], int] = {}
    for run in dict.fromkeys(map(tuple, runs.T.tolist())):
        matrices = [weight.matrices[serial] for serial in run]
        if len({matrix.format for matrix in matrices}) > 1:
            return None
        orders = None
        if any(matrix.input_order is not None for matrix in matrices):
            unchanged = torch.arange(weight.inputs)
            orders = torch.stack([unchanged if m.input_order is None else m.input_order for m in matrices])
        part = Part(matrices[0].format, run_of_output, orders)
        part_of[run] = next((n for n, other in enumerate(parts) if part.is_stored_like(other)), len(parts))
        parts += [part] * (part_of[run] == len(parts))
    part_of_output = torch.tensor([part_of[tuple(run)] for run in runs.T.tolist()])[run_of_output]
    return [part._replace(outputs=(part_of_output == n).nonzero()[:, 0]) for n, part in enumerate(parts)]


def stored_parts(node: Node, module: GraphModule, context: Context) -> list[Part]:
    """The parts of `[outputs, inputs]` or `[experts, outputs, inputs]`. Floats are one part."""
    if _only_moves_values(node) and is_from_quantized(node, module, context):
        weight = evaluate(node, module, context, widen=False)
        has_whole_blocks = isinstance(weight, QuantizedTensor) and weight.input_dim == weight.ndim - 1
        if has_whole_blocks and (parts := _quantized_parts(weight)):
            return parts
    return [Part(_exact_format(node, module, context), torch.arange(shape(node)[-2]))]


def _only_moves_values(node: Node) -> bool:
    """Whether a stored tensor reaches the node through layout ops alone."""
    return node.op == "get_attr" or (node.target in LAYOUT_OPS and any(map(_only_moves_values, node.all_input_nodes)))
