"""What passes may read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from autodeploy.core.interfaces import RankGroup, WeightSource


@dataclass(frozen=True)
class Context:
    """The settings and weights of the graph that a pass runs on.

    `weight_dtype=None` keeps each matrix in its stored type. `shared` holds those that another graph has packed.
    """

    weights: WeightSource
    weight_dtype: torch.dtype | None = None
    aux_hidden_layers: tuple[int, ...] = ()
    shared: Mapping[str, torch.Tensor] = field(default_factory=dict)
    cache_dtype: torch.dtype = torch.float32
    page_size: int = 16
    page_counts: Mapping[str, int] = field(default_factory=dict)  # Under each `KVCacheSpec`'s name; 1 if absent.
    graph: str = "target"
    image_entry: str | None = None  # The module whose output an image's hidden states replace.
    ranks: RankGroup | None = None
    gpu: torch.device | None = None  # Where weights and caches go, in the layout of the GPU's kernels.
    on_meta: bool = False  # Weights and caches stay on the meta device.

    @property
    def rank(self) -> int:
        return self.ranks.rank if self.ranks else 0
