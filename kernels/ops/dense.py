"""GEMM and embedding ops on packed weights. Like every op here, they take float32 matrices with one row per token."""

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.kernels.ops.markers import expert_linear
from autodeploy.kernels.ops.packing import INT8_BLOCK, PANEL, unpack
from autodeploy.kernels.ops.pointwise import ACTIVATIONS
from autodeploy.kernels.ops.registry import REFERENCES, define


def _rounded_to_16_bits(x: Tensor) -> Tensor:
    """Activations as the int8 GEMM sees them: quantised to 16-bit integers, with one scale per block."""
    blocks = functional.pad(x, (0, -x.shape[1] % INT8_BLOCK)).unflatten(1, (-1, INT8_BLOCK))
    scales = blocks.abs().amax(2, keepdim=True).clamp_min(1e-30) / 32767
    return ((blocks * scales.reciprocal()).round() * scales).flatten(1)[:, : x.shape[1]]


@define(lambda x, weight, width, *_: x.new_empty(x.shape[0], width))
def packed_linear(x: Tensor, weight: Tensor, width: int, gated: bool, bias: Tensor | None, activation: str) -> Tensor:
    """`activation(x @ weight.T + bias)`, or `activation(gate) * up` for interleaved weights and joined biases."""
    if weight.dtype == torch.int8:
        x = _rounded_to_16_bits(x)
    if not gated:
        return ACTIVATIONS[activation](functional.linear(x, unpack(weight, width, x.shape[1]), bias))
    halves = unpack(weight, weight.shape[0] * PANEL, x.shape[1]).unflatten(0, (-1, 2, PANEL)).transpose(0, 1)
    gate, up = functional.linear(x, halves.flatten(1, 2)[:, :width].flatten(0, 1), bias).chunk(2, dim=1)
    return ACTIVATIONS[activation](gate) * up


@define(lambda ids, weight, count, width: ids.new_empty(ids.shape[0], width).float())
def packed_embedding(ids: Tensor, weight: Tensor, count: int, width: int) -> Tensor:
    """Rows of a packed `[count, width]` table."""
    return unpack(weight, count, width)[ids]


@define(lambda x, chosen, weight, experts, width, *_: x.new_empty(x.shape[0], chosen.shape[-1] * width))
def packed_expert_linear(
    x: Tensor, chosen: Tensor, weight: Tensor, experts: int, width: int, inputs: int, bias: Tensor | None
) -> Tensor:
    """`expert_linear`, for the packed result of `stack_experts`. A slot whose input is all zeros reads no weights."""
    matrices = unpack(weight, weight.shape[0] * PANEL, inputs).unflatten(0, (experts, -1))[:, :width]
    if weight.dtype == torch.int8:
        x = _rounded_to_16_bits(x.reshape(-1, inputs)).reshape(x.shape)
    return REFERENCES[expert_linear](x, chosen, matrices, None if bias is None else bias.view(experts, width))
