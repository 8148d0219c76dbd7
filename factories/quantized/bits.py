"""Takes apart the bytes in which checkpoints pack several codes."""

import torch
from torch import Tensor


def bit_fields(data: Tensor, bits: int, dim: int) -> Tensor:
    """The fields of `bits` bits in each byte, lowest first, stacked along a new dimension `dim`."""
    data = data.contiguous()
    mask = 2**bits - 1
    if data.shape[-1] % 8:
        return torch.stack([data >> shift & mask for shift in range(0, 8, bits)], dim)
    words = data.view(torch.int64)  # Torch shifts these many times faster than bytes.
    masks = mask * 0x0101010101010101
    return torch.stack([(words >> shift & masks).view(torch.uint8) for shift in range(0, 8, bits)], dim)


def codes_in_order(packed: Tensor, bits: int) -> Tensor:
    """A byte for each code, where neighbours along the last dimension share an integer, the first in its low bits."""
    data = packed.contiguous().view(torch.uint8)
    if bits == 8:
        return data
    pairs = data.to(torch.int16)
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)
