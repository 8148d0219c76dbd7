"""What passes may read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.fx import GraphModule

from autodeploy.core.interfaces import RankGroup, WeightSource
from autodeploy.kernels.adapter_weights import AdapterWeights
from autodeploy.kernels.cache_format import CACHE_FORMATS, CacheFormat
from autodeploy.kernels.weight_format import WeightFormat


class PackedMatrix(NamedTuple):
    tensor: torch.Tensor
    format: WeightFormat


class AdapterRoom(NamedTuple):
    """For the adapters that requests bring."""

    slots: int
    max_rank: int


@dataclass(frozen=True)
class Context:
    """The settings and weights of the graph that a pass runs on.

    Matrices that are stored as floats are converted or rounded to `weight_format`, if there is one. `shared` holds
    those that another graph has packed.
    """

    weights: WeightSource
    weight_format: WeightFormat | None = None
    aux_hidden_layers: tuple[int, ...] = ()
    shared: Mapping[str, PackedMatrix] = field(default_factory=dict)
    cache_format: CacheFormat = CACHE_FORMATS["float32"]
    page_size: int = 16
    page_counts: Mapping[str, int] = field(default_factory=dict)  # Under each `CacheSpec`'s name; 1 if absent.
    max_batch_size: int = 1
    max_draft_rows: int = 1  # The most tree nodes whose inputs a layer with a state keeps at once.
    graph: str = "target"
    target: GraphModule | None = None  # For a drafter's cache passes: the target's graph, with its caches.
    image_entry: str | None = None  # The module whose output an image's hidden states replace.
    adapter: AdapterWeights | None = None  # The model's own, which every row takes.
    adapter_room: AdapterRoom | None = None
    keeps_float32: bool = True  # Otherwise a CPU holds adapters in float16, beside weights of 16 bits or fewer.
    ranks: RankGroup | None = None
    gpu: torch.device | None = None  # Where weights and caches go, in the layout of the GPU's kernels.
    on_meta: bool = False  # Weights and caches stay on the meta device.

    @property
    def capability(self) -> int:
        """The compute capability that weights are packed for, or 0 for a CPU. A stand-in for a GPU is an H100."""
        if self.gpu is None:
            return 0
        major, minor = torch.cuda.get_device_capability(self.gpu) if self.gpu.type == "cuda" else (9, 0)
        return 10 * major + minor

    @property
    def rank(self) -> int:
        return self.ranks.rank if self.ranks else 0
