"""Reads GGUF's quantised blocks as codes and scales. A decoder takes their bytes as `[rows, blocks, bytes]`."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autodeploy.base.errors import CheckpointError
from autodeploy.kernels import ops
from autodeploy.kernels.quantized_rows import QuantizedRows
from autodeploy.kernels.weight_format import WeightFormat

Decoded = tuple[Tensor, dict[str, Tensor]]
"""The codes, and the format's scale fields. Each has its rows first, and may have any shape after that."""


def _half(blocks: Tensor, start: int) -> Tensor:
    return blocks[..., start : start + 2].contiguous().view(torch.float16)


def _codes(blocks: Tensor, count: int, *planes: tuple[int, int, int]) -> Tensor:
    """A block's `count` codes, from planes of their bits, lowest first: each one's first byte, bits and run."""
    codes = torch.empty(*blocks.shape[:2], count, dtype=torch.int8)
    shift = 0
    for start, bits, run in planes:
        ops.split_bit_fields(codes, blocks.view(torch.int8), start, bits, run, shift)
        shift += bits
    return codes.view(torch.uint8)


def _q4_0(blocks: Tensor) -> Decoded:
    return _codes(blocks, 32, (2, 4, 16)), {"scales": _half(blocks, 0)}


def _q4_1(blocks: Tensor) -> Decoded:
    return _codes(blocks, 32, (4, 4, 16)), {"scales": _half(blocks, 0), "offsets": _half(blocks, 2)}


def _q5_0(blocks: Tensor) -> Decoded:
    return _codes(blocks, 32, (6, 4, 16), (2, 1, 1)), {"scales": _half(blocks, 0)}


def _q5_1(blocks: Tensor) -> Decoded:
    return _codes(blocks, 32, (8, 4, 16), (4, 1, 1)), {"scales": _half(blocks, 0), "offsets": _half(blocks, 2)}


def _q8_0(blocks: Tensor) -> Decoded:
    return blocks[..., 2:] ^ 128, {"scales": _half(blocks, 0)}


def _mxfp4(blocks: Tensor) -> Decoded:
    return _codes(blocks, 32, (1, 4, 16)), {"scales": blocks[..., 0]}


def _nvfp4(blocks: Tensor) -> Decoded:
    """The matrix's own factor is a tensor apart. Scales have no sign, and their code for NaN stands for 0."""
    scales = (blocks[..., :4] & 127).masked_fill(blocks[..., :4] & 127 == 127, 0)
    return _codes(blocks, 64, (4, 4, 8)), {"block_scales": torch.ones(blocks.shape[:2]), "scales": scales}


def _six_bit_scales(blocks: Tensor) -> dict[str, Tensor]:
    """The first 16 bytes of a Q4_K or Q5_K block. Each word here holds a byte of four groups."""
    scales, offsets, nibbles = blocks[..., 4:16].contiguous().view(torch.int32).permute(2, 0, 1).contiguous()

    def eight_groups(first_four: Tensor, low_bits: Tensor) -> Tensor:
        last_four = low_bits & 0x0F0F0F0F | first_four >> 2 & 0x30303030
        return torch.stack([first_four & 0x3F3F3F3F, last_four], dim=2).view(torch.int8)

    return {
        "block_scales": _half(blocks, 0),
        "block_offsets": -_half(blocks, 2),
        "scales": eight_groups(scales, nibbles),
        "offsets": eight_groups(offsets, nibbles >> 4),
    }


def _q4_k(blocks: Tensor) -> Decoded:
    return _codes(blocks, 256, (16, 4, 32)), _six_bit_scales(blocks)


def _q5_k(blocks: Tensor) -> Decoded:
    return _codes(blocks, 256, (48, 4, 32), (16, 1, 32)), _six_bit_scales(blocks)


def _q6_k(blocks: Tensor) -> Decoded:
    codes = _codes(blocks, 256, (0, 4, 64), (128, 2, 32))
    return codes, {"block_scales": _half(blocks, 208), "scales": blocks[..., 192:208].view(torch.int8)}


def _iq4_xs(blocks: Tensor) -> Decoded:
    scales = _codes(blocks, 8, (4, 4, 1), (2, 2, 1))
    return _codes(blocks, 256, (8, 4, 16)), {"block_scales": _half(blocks, 0), "scales": scales.view(torch.int8) - 32}


def _q2_k(blocks: Tensor) -> Decoded:
    scales, offsets = _codes(blocks, 32, (0, 4, 16)).view(torch.int8).chunk(2, dim=2)
    per_block = {"block_scales": _half(blocks, 80), "block_offsets": -_half(blocks, 82)}
    return _codes(blocks, 256, (16, 2, 32)), per_block | {"scales": scales, "offsets": offsets}


def _q3_k(blocks: Tensor) -> Decoded:
    codes = _codes(blocks, 256, (32, 2, 32), (0, 1, 32))
    scales = _codes(blocks, 16, (96, 4, 8), (104, 2, 4))
    return codes, {"block_scales": _half(blocks, 108), "scales": scales.view(torch.int8) - 32}


def _as_bytes(name: str, blocks: Tensor) -> Decoded:
    """Any type in which each 16 weights are small multiples of one step, which is their greatest common divisor."""
    import gguf  # Not before it is needed, so that a bare machine can run the GPU check.

    values = gguf.dequantize(blocks.flatten(1).numpy(), gguf.GGMLQuantizationType[name]).reshape(len(blocks), -1, 16)
    exponents = np.frexp(np.abs(values).max(2, keepdims=True))[1] - 32
    integers = np.ldexp(np.nan_to_num(values), -exponents).astype(np.int64)
    divisors = np.maximum(np.gcd.reduce(integers, axis=2, keepdims=True), 1)
    codes = (integers // divisors).astype(np.int8)
    steps = np.ldexp(divisors.astype(np.float32), exponents)
    if not np.array_equal(codes * steps, values):
        raise CheckpointError(f"a {name} tensor holds values that its type cannot: the file is damaged")
    return torch.from_numpy(codes).view(torch.uint8) ^ 128, {"scales": torch.from_numpy(steps)}


class BlockType(NamedTuple):
    """`is_widened` marks one that has no kernel of its own, and takes more memory than in the file."""

    format: WeightFormat
    decode: Callable[[Tensor], Decoded]
    is_widened: bool = False

    def read(self, blocks: Tensor) -> QuantizedRows:
        codes, fields = self.decode(blocks)
        return QuantizedRows(self.format, codes.flatten(1), {name: field.flatten(1) for name, field in fields.items()})


_PLAIN = WeightFormat("uint4", scale="float16")
_K = WeightFormat("uint4", block=256, scale="int8", block_scale="float16")
_BYTES = WeightFormat("uint8", zero=128, group=16, scale="float32")
_WITHOUT_KERNELS = "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"

BLOCK_TYPES = {
    "Q4_0": BlockType(replace(_PLAIN, zero=8), _q4_0),
    "Q4_1": BlockType(replace(_PLAIN, offset="float16"), _q4_1),
    "Q5_0": BlockType(replace(_PLAIN, codes="uint5", zero=16), _q5_0),
    "Q5_1": BlockType(replace(_PLAIN, codes="uint5", offset="float16"), _q5_1),
    "Q8_0": BlockType(replace(_PLAIN, codes="uint8", zero=128), _q8_0),
    "IQ4_NL": BlockType(replace(_PLAIN, codes="iq4"), _q4_0),
    "MXFP4": BlockType(WeightFormat("e2m1", scale="e8m0"), _mxfp4),
    "NVFP4": BlockType(WeightFormat("e2m1", group=16, block=64, scale="e4m3", block_scale="float32"), _nvfp4),
    "Q4_K": BlockType(replace(_K, offset="int8"), _q4_k),
    "Q5_K": BlockType(replace(_K, codes="uint5", offset="int8"), _q5_k),
    "Q6_K": BlockType(replace(_K, codes="uint6", zero=32, group=16), _q6_k),
    "IQ4_XS": BlockType(replace(_K, codes="iq4"), _iq4_xs),
    "Q2_K": BlockType(replace(_K, group=16, offset="int8"), _q2_k, is_widened=True),
    "Q3_K": BlockType(replace(_K, zero=4, group=16), _q3_k, is_widened=True),
    **{name: BlockType(_BYTES, functools.partial(_as_bytes, name), is_widened=True) for name in _WITHOUT_KERNELS},
}
