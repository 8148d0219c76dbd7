"""The random numbers of sampling: Threefry-2x32 with 20 rounds, so that each is a pure function of where it is used."""

from typing import Any

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def threefry(key: tuple[int, int], first: Any, second: Any) -> tuple[Any, Any]:
    """Two 32-bit words for a counter of two, which may be integers or int64 tensors."""
    keys = *key, key[0] ^ key[1] ^ 0x1BD11BDA
    a = (first + keys[0]) & _WORD
    b = (second + keys[1]) & _WORD
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = (a + b) & _WORD
            b = ((b << bits | b >> 32 - bits) & _WORD) ^ a
        a = (a + keys[group % 3]) & _WORD
        b = (b + keys[(group + 1) % 3] + group) & _WORD
    return a, b


def _key(seed: int, sample: int) -> tuple[int, int]:
    return threefry((seed & _WORD, seed >> 32 & _WORD), sample, 0)


def gumbel(seed: int, sample: int, position: int, tokens: Tensor) -> Tensor:
    """Gumbel noise for these token ids at one position."""
    bits, _ = threefry(_key(seed, sample), position, tokens & _WORD)
    uniform = (((bits >> 1).float() + 0.5) * 2**-31).clamp_max(1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform.double())).float()


def coins(seed: int, sample: int, position: int) -> tuple[float, float]:
    """Two uniform numbers in (0, 1), for rejection sampling and the thresholds. No token's noise uses their counter."""
    first, second = threefry(_key(seed, sample), position, _WORD)
    return (first + 0.5) * 2**-32, (second + 0.5) * 2**-32
