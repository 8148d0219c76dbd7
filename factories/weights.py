"""Weight sources: a checkpoint under the model's names, another model's tensors, or random values."""

import itertools
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from autodeploy.core.interfaces import WeightSource
from autodeploy.factories.checkpoint import Checkpoint
from autodeploy.factories.keymap import Source, convert

_DRAWN_AT_ONCE = 2**20


class MappedWeights:
    """`model` builds the meta model, which only conversions of tensors need."""

    def __init__(self, checkpoint: Checkpoint, sources: dict[str, Source], model: Callable[[], Any]) -> None:
        self._checkpoint, self._sources, self._model = checkpoint, sources, model

    def dtype(self, name: str) -> torch.dtype:
        return self._checkpoint.entries[self._sources[name].keys[0]].dtype

    def read(self, name: str) -> torch.Tensor:
        source = self._sources[name]
        if source.patterns is None:
            return self._checkpoint.read(source.keys[0])
        return convert(self._model(), source, self._checkpoint.read)[name]


class BorrowingWeights:
    """`borrowed` gives the lender's name for each tensor that comes from it."""

    def __init__(self, own: WeightSource, lender: WeightSource, borrowed: Mapping[str, str]) -> None:
        self._own, self._lender, self._borrowed = own, lender, borrowed

    def dtype(self, name: str) -> torch.dtype:
        return self._lender.dtype(self._borrowed[name]) if name in self._borrowed else self._own.dtype(name)

    def read(self, name: str) -> torch.Tensor:
        return self._lender.read(self._borrowed[name]) if name in self._borrowed else self._own.read(name)


class RandomWeights:
    """For `skip_loading_weights`: values that depend only on a tensor's name, so every read agrees."""

    def __init__(self, model: torch.nn.Module, dtype: torch.dtype) -> None:
        self._meta_tensors, self._dtype = model.state_dict(), dtype

    def dtype(self, name: str) -> torch.dtype:
        return self._dtype if self._meta_tensors[name].is_floating_point() else self._meta_tensors[name].dtype

    def read(self, name: str) -> torch.Tensor:
        shape = self._meta_tensors[name].shape
        if not self._meta_tensors[name].is_floating_point():
            return torch.zeros(shape, dtype=self.dtype(name))
        is_norm_scale = len(shape) == 1 and name.endswith("weight")
        values = torch.empty(shape, dtype=self._dtype)

        def fill(number: int, part: torch.Tensor) -> None:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + number)
            part.copy_(torch.empty(len(part)).normal_(float(is_norm_scale), 0.02, generator=generator))

        with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # A generator works on one.
            list(threads.map(fill, itertools.count(), values.view(-1).split(_DRAWN_AT_ONCE)))
        return values
