"""Small tensors from lists, by the quickest way."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


@functools.cache
def _empty(dtype: type, *width: int) -> torch.Tensor:
    return torch.from_numpy(np.empty((0, *width), dtype))


def ints(values: Sequence[Any], *width: int) -> torch.Tensor:
    """`width` is that of a row, if the values are rows."""
    return torch.from_numpy(np.array(values, np.int64)) if values else _empty(np.int64, *width)


def floats(values: Sequence[Any], *width: int) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.float32)) if values else _empty(np.float32, *width)


def padded(rows: list[list[int]]) -> torch.Tensor:
    width = max(1, max(map(len, rows), default=0))
    return ints([row + [-1] * (width - len(row)) for row in rows], width)
