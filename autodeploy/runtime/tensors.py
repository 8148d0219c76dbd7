"""Small tensors from lists, by the quickest way."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def ints(values: Sequence[Any], *width: int) -> torch.Tensor:
    return torch.from_numpy(np.array(values, dtype=np.int64).reshape(len(values), *width))


def floats(values: Sequence[Any], *width: int) -> torch.Tensor:
    return torch.from_numpy(np.array(values, dtype=np.float32).reshape(len(values), *width))


def padded(rows: list[list[int]]) -> torch.Tensor:
    width = max(1, max(map(len, rows), default=0))
    return ints([row + [-1] * (width - len(row)) for row in rows], width)
