"""Rounds a matrix to the tensors that each scheme stores. Each function returns those, by the ends of their keys, and
the float32 values that they stand for.

The formats' own libraries are not installed. The layouts are checked against their output in tests/quantized.
"""

import json

import torch
from torch.nn import functional

from autodeploy.kernels.weight_format import CODEBOOKS

E4M3 = torch.float8_e4m3fn
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
_ACTIVATION_SCALE = torch.tensor(0.013)


def _largest(weight, group):
    return weight.unflatten(-1, (-1, group)).abs().amax(-1)


def _for_each_weight(scales, group):
    return scales.float().repeat_interleave(group, -1)


def _nearest(values, table):
    return (values[..., None] - table).abs().argmin(-1)


def _bytes(codes):
    """Two codes each, the first in the low half."""
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def _words(codes):
    return _bytes(codes).flatten().view(torch.int32).view(len(codes), -1)


def _four_bits(weight, scales, zero_points, group):
    scales, zero_points = _for_each_weight(scales, group), _for_each_weight(zero_points, group)
    codes = (weight / scales + zero_points).round().clamp(0, 15)
    return codes, (codes - zero_points) * scales


def gptq(weight, *, reorders=False):
    """Symmetric, in groups of 128. Under `desc_act` a group's inputs are scattered."""
    order = torch.randperm(weight.shape[1]) if reorders else torch.arange(weight.shape[1])
    scales = (_largest(weight[:, order], 128) / 7).half()
    zero_points = torch.full(scales.shape, 8)
    places = order.argsort()
    codes, values = (part[:, places] for part in _four_bits(weight[:, order], scales, zero_points, 128))
    tensors = {"qweight": _words(codes).T, "qzeros": _words(zero_points.T - 1), "scales": scales.T}
    return tensors | {"g_idx": (places // 128).int()}, values


def awq(weight):
    scales = (_largest(weight, 128) / 6).half()
    zero_points = torch.randint(6, 10, scales.shape)
    codes, values = _four_bits(weight, scales, zero_points, 128)
    qweight, qzeros = (
        _words(values.T.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)) for values in (codes, zero_points)
    )
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def packed_int4(weight, *, group):
    scales = (_largest(weight, group) / 7).bfloat16()
    codes, values = _four_bits(weight, scales, torch.full(scales.shape, 8), group)
    return {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}, values


def int8_rows(weight):
    scales = (weight.abs().amax(1, keepdim=True) / 126).bfloat16()
    codes = (weight / scales).round()
    return {"weight": codes.to(torch.int8), "weight_scale": scales}, codes * scales


def _fp8(weight, scales):
    codes = (weight / scales).clamp(-448, 448).to(E4M3)
    return codes, codes.float() * scales


def fp8_rows(weight):
    scales = (weight.abs().amax(1, keepdim=True) / 448).bfloat16()
    codes, values = _fp8(weight, scales)
    return {"weight": codes, "weight_scale": scales}, values


def fp8_tensor(weight, *, names=("weight_scale", "input_scale"), scale_type=torch.float32):
    scale = (weight.abs().max() / 448).to(scale_type)
    codes, values = _fp8(weight, scale.float())
    return {"weight": codes, names[0]: scale, names[1]: _ACTIVATION_SCALE.to(scale_type)}, values


def fp8_blocks(weight, *, scale_type=torch.float32, in_powers_of_two=False):
    """Blocks of 128 by 128, of which the last may be cut. Their scales differ widely, so that a mix-up shows."""
    scales = functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
    scales *= 1 + 7 * torch.rand(scales.shape)
    scales = (scales.log2().ceil().exp2() if in_powers_of_two else scales).to(scale_type)
    spread = _for_each_weight(scales, 128).repeat_interleave(128, 0)[: len(weight), : weight.shape[1]]
    codes, values = _fp8(weight, spread)
    return {"weight": codes, "weight_scale_inv": scales}, values


def _nvfp4(weight, tensor_scale):
    scales = (_largest(weight, 16) / 6 / tensor_scale).clamp(max=448).to(E4M3)
    return _nearest(weight / _for_each_weight(scales, 16) / tensor_scale, _E2M1), scales


def modelopt_nvfp4(weight):
    tensor_scale = weight.abs().max() / (6 * 448)
    codes, scales = _nvfp4(weight, tensor_scale)
    tensors = {"weight": _bytes(codes), "weight_scale": scales, "weight_scale_2": tensor_scale}
    values = _E2M1[codes] * _for_each_weight(scales.float() * tensor_scale, 16)
    return tensors | {"input_scale": _ACTIVATION_SCALE}, values


def compressed_nvfp4(weight):
    divisor = 6 * 448 / weight.abs().max()[None]
    codes, scales = _nvfp4(weight, 1 / divisor)
    tensors = {"weight_packed": _bytes(codes), "weight_scale": scales, "weight_global_scale": divisor}
    values = _E2M1[codes] * _for_each_weight(scales.float() / divisor, 16)
    return tensors | {"input_global_scale": 1 / _ACTIVATION_SCALE[None]}, values


def mxfp4(stack):
    """gpt-oss's experts, which the model holds as `[experts, inputs, outputs]`."""
    exponents = (_largest(stack.mT, 32) / 6).log2().ceil()
    scales = _for_each_weight(exponents.exp2(), 32)
    codes = _nearest(stack.mT / scales, _E2M1)
    tensors = {"_blocks": _bytes(codes).unflatten(-1, (-1, 16)), "_scales": (exponents + 127).to(torch.uint8)}
    return tensors, (_E2M1[codes] * scales).mT


def nested_nf4(weight):
    table, nested_table = torch.tensor(CODEBOOKS["nf4"]), torch.linspace(-1, 1, 256) ** 3
    largest = _largest(weight.flatten(), 64)
    offset = float(largest.mean())
    nested = torch.stack([part.abs().max() for part in (largest - offset).split(256)])
    nested_scales = _for_each_weight(nested, 256)[: len(largest)]
    absmax = _nearest((largest - offset) / nested_scales, nested_table)
    scales = _for_each_weight(nested_table[absmax] * nested_scales + offset, 64)
    codes = _nearest(weight.flatten() / scales, table)
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": list(weight.shape)}
    state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": offset}
    tensors = {
        "weight": _bytes(codes.view(-1, 2).flip(1)),
        "weight.absmax": absmax.to(torch.uint8),
        "weight.quant_map": table,
        "weight.nested_absmax": nested,
        "weight.nested_quant_map": nested_table,
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8),
    }
    return tensors, (table[codes] * scales).view(weight.shape)
