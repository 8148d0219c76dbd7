"""GEMM and embedding ops on packed weights. Like every op here, they take float32 matrices with one row per token."""

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.kernels.ops.markers import expert_linear
from autodeploy.kernels.ops.packing import PANEL, unpack
from autodeploy.kernels.ops.pointwise import ACTIVATIONS
from autodeploy.kernels.ops.registry import REFERENCES, define
from autodeploy.kernels.weight_format import CHUNK, WeightFormat


def _rounded(x: Tensor, weight_format: str) -> Tensor:
    """Activations as a CPU's GEMM sees them. Integer weights meet 8-bit ones, with a scale for each row and chunk."""
    form = WeightFormat.of(weight_format)
    if not form.has_integer_products:
        return x.bfloat16().float() if form.bfloat16_products else x
    chunks = functional.pad(x, (0, -x.shape[1] % CHUNK)).unflatten(1, (-1, CHUNK))
    peaks = chunks.abs().amax(2, keepdim=True).clamp_min(1e-30)
    largest = torch.full_like(peaks, 127)  # With a plain number, torch would multiply by a reciprocal.
    return ((chunks * (largest / peaks)).round() * (peaks / largest)).flatten(1)[:, : x.shape[1]]


@define(lambda x, weight, weight_format, width, *_: x.new_empty(x.shape[0], width, dtype=torch.float32))
def packed_linear(
    x: Tensor, weight: Tensor, weight_format: str, width: int, gated: bool, bias: Tensor | None, activation: str
) -> Tensor:
    """`activation(x @ weight.T + bias)`, or `activation(gate) * up` for interleaved weights and joined biases."""
    x = _rounded(x.float(), weight_format)  # On a GPU, `fuse_rounding` may have rounded it already.
    matrix = unpack(weight, weight_format, weight.shape[0] * PANEL, x.shape[1])
    if not gated:
        return ACTIVATIONS[activation](functional.linear(x, matrix[:width], bias))
    halves = matrix.unflatten(0, (-1, 2, PANEL)).transpose(0, 1)
    gate, up = functional.linear(x, halves.flatten(1, 2)[:, :width].flatten(0, 1), bias).chunk(2, dim=1)
    return ACTIVATIONS[activation](gate) * up


@define(lambda ids, weight, weight_format, count, width: ids.new_empty(ids.shape[0], width).float())
def packed_embedding(ids: Tensor, weight: Tensor, weight_format: str, count: int, width: int) -> Tensor:
    """Rows of a packed `[count, width]` table."""
    return unpack(weight, weight_format, count, width)[ids]


@define(lambda x, chosen, weight, weight_format, experts, width, *_: x.new_empty(x.shape[0], chosen.shape[-1] * width))
def packed_expert_linear(
    x: Tensor,
    chosen: Tensor,
    weight: Tensor,
    weight_format: str,
    experts: int,
    width: int,
    inputs: int,
    bias: Tensor | None,
) -> Tensor:
    """`expert_linear`, for the packed result of `stack_experts`. A slot whose input is all zeros reads no weights."""
    matrices = unpack(weight, weight_format, weight.shape[0] * PANEL, inputs).unflatten(0, (experts, -1))[:, :width]
    x = _rounded(x.reshape(-1, inputs), weight_format).reshape(x.shape)
    return REFERENCES[expert_linear](x, chosen, matrices, None if bias is None else bias.view(experts, width))
