"""Takes apart the bytes in which checkpoints pack several codes."""

import torch
from torch import Tensor


def codes_in_order(packed: Tensor, bits: int) -> Tensor:
    """A byte for each code, where neighbours along the last dimension share an integer, the first in its low bits."""
    data = packed.contiguous().view(torch.uint8)
    if bits == 8:
        return data
    pairs = data.to(torch.int16)
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)
