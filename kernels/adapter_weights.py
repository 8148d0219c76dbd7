"""A LoRA adapter in memory, and the layers that it may change: what factories tell the passes about adapters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

LAYERS = "layers"
"""In the `meta` of an exported graph: a list of `Layer`."""


class Layer(NamedTuple):
    """A layer of the language model. `kind` is "linear", "embedding", or "transposed" for GPT-2's Conv1D."""

    path: str
    name: str  # What the graph's nodes call it.
    weight: str  # Tied layers have the same.
    kind: str
    is_called: bool  # PEFT's branch runs in the layer's forward pass, and not where its weight is only read.
    only_multiplies: bool  # Otherwise, adding to its product is not the same as adding to its result.
    is_adapted: bool  # By the model's own adapter.


class Factors(NamedTuple):
    """One layer's float32 tensors. They add `up.T @ down` to its `[outputs, inputs]`."""

    down: Tensor  # `[rank, inputs]`
    up: Tensor  # `[rank, outputs]`, with `scaling` multiplied in.
    magnitude: Tensor | None  # DoRA's length for each output.
    scaling: float

    @property
    def tensors(self) -> list[Tensor]:
        return [self.down, self.up, *(() if self.magnitude is None else (self.magnitude,))]

    @property
    def changes_nothing(self) -> bool:
        """PEFT starts one factor at zero, where it stays in a layer that training never ran."""
        return self.magnitude is None and not (self.up.any() and self.down.any())


@dataclass(frozen=True, eq=False)
class AdapterWeights:
    """`layers` go by their paths. `digest` is a hash of them."""

    name: str
    layers: Mapping[str, Factors]
    digest: bytes

    @property
    def rank(self) -> int:
        return max((len(factors.down) for factors in self.layers.values()), default=0)
