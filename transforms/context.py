"""What passes may read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from autodeploy.core.interfaces import WeightSource


@dataclass(frozen=True)
class Context:
    """`weight_dtype=None` keeps each matrix in its stored type. `shared` holds those that another graph has packed."""

    weights: WeightSource
    weight_dtype: torch.dtype | None = None
    boundaries: tuple[int, ...] = ()
    shared: Mapping[str, torch.Tensor] = field(default_factory=dict)
    cache_dtype: torch.dtype = torch.float32
    page_size: int = 16
    page_count: int = 1
