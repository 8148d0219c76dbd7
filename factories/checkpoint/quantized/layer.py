"""The tensors that a checkpoint stores for one quantised layer, and what a scheme makes of them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.base.errors import CheckpointError, UnsupportedModelError
from autodeploy.factories.checkpoint.reader import Checkpoint, Entry
from autodeploy.kernels.weight_format import CHUNK, FLOAT_TYPES, WeightFormat

_SCALE_TYPES = {
    **{dtype: name for name, dtype in FLOAT_TYPES.items()},
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e8m0fnu: "e8m0",
}
_LARGEST_GROUP = 256

Tensors = Callable[[str], Tensor]
"""Reads one of a layer's tensors, by the end of its key."""


class Layer:
    """The tensors whose keys start with `prefix`. It notes which of them a scheme has asked about."""

    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        self.prefix = prefix
        self.used: set[str] = set()
        self._checkpoint = checkpoint

    def has(self, name: str) -> bool:
        return self.prefix + name in self._checkpoint.entries

    def entry(self, name: str, *shapes: Sequence[int | None], dtype: torch.dtype | None = None) -> Entry:
        """Raises unless the tensor has one of the shapes, if any are given. `None` stands for any size."""
        if not self.has(name):
            raise CheckpointError(f"the quantised checkpoint lacks {self.prefix}{name}")
        self.used.add(self.prefix + name)
        entry = self._checkpoint.entries[self.prefix + name]

        def fits(shape: Sequence[int | None]) -> bool:
            return len(shape) == len(entry.shape) and all(
                a in (None, b) for a, b in zip(shape, entry.shape, strict=True)
            )

        if 0 in entry.shape or (shapes and not any(map(fits, shapes))) or dtype not in (None, entry.dtype):
            wanted = " or ".join(str(list(shape)).replace("None", "any") for shape in shapes)
            raise CheckpointError(
                f"{self.prefix}{name} is {entry.dtype} {list(entry.shape)}, and its quantisation scheme needs "
                f"{dtype or 'the shape'} {wanted}"
            )
        return entry

    def read(self, name: str) -> Tensor:
        return self._checkpoint.read(self.prefix + name)

    def scale_type(self, name: str) -> str:
        if (dtype := self.entry(name).dtype) not in _SCALE_TYPES:
            raise CheckpointError(f"{self.prefix}{name} is {dtype}, which is no type for scales")
        return _SCALE_TYPES[dtype]

    def refusal(self, problem: str) -> UnsupportedModelError:
        return UnsupportedModelError(f"{self.prefix.rstrip('._')} cannot be loaded: {problem}")


class Groups(NamedTuple):
    """How a checkpoint's groups of `stored` inputs map to the kernels', which hold at most 256."""

    inputs: int
    stored: int
    size: int

    @classmethod
    def of(cls, layer: Layer, inputs: int, stored: int) -> "Groups":
        if stored >= inputs:
            return cls(inputs, inputs, max(math.gcd(inputs, _LARGEST_GROUP), CHUNK))
        if stored % 16:
            raise layer.refusal(f"its groups have {stored} weights, which is no multiple of 16")
        return cls(inputs, stored, math.gcd(stored, _LARGEST_GROUP))

    def format(self, codes: str, **fields: object) -> WeightFormat:
        return WeightFormat(codes, **{"group": self.size, "block": max(self.size, CHUNK)} | fields)  # type: ignore[arg-type]

    def spread(self, values: Tensor) -> Tensor:
        """From a column for each stored group to one for each of the kernels'."""
        values = values.view(torch.uint8) if values.is_floating_point() and values.itemsize == 1 else values
        return values[:, torch.arange(0, self.inputs, self.size) // self.stored]


class Quantized(NamedTuple):
    """A layer's weight, `[..., outputs, inputs]`. `read` takes row indices, and gives their codes and scale fields."""

    name: str  # The end of the key that it would have if it were not quantised.
    shape: tuple[int, ...]
    format: WeightFormat
    read: Callable[[Tensors, Tensor], tuple[Tensor, dict[str, Tensor]]]
    group_index: tuple[str, int] | None = None  # The tensor that gives each input's group, and the groups' size.
    is_transposed: bool = False  # The model has its inputs before its outputs.
