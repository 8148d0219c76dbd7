"""What passes may read."""

from dataclasses import dataclass

import torch

from autodeploy.core.interfaces import WeightSource


@dataclass(frozen=True)
class Context:
    """`weight_dtype=None` keeps each matrix in its stored type."""

    weights: WeightSource
    weight_dtype: torch.dtype | None = None
    cache_dtype: torch.dtype = torch.float32
    page_size: int = 16
    page_count: int = 1
