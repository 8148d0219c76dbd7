"""Lets the other ranks read new weights from rank 0, a tensor at a time. So they need neither files nor a copy."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodeploy.factories.updates.new_weights import NewWeights
from autodeploy.kernels.quantized_tensor import QuantizedTensor, StoredMatrix
from autodeploy.kernels.weight_format import WeightFormat
from autodeploy.runtime.distributed.commands import ask
from autodeploy.runtime.distributed.group import TensorParallelGroup


class Catalogue(NamedTuple):
    """What the other ranks know without asking."""

    formats: dict[str, WeightFormat]
    has_cache_scales: bool
    is_checkpoint: bool

    @classmethod
    def of(cls, weights: NewWeights) -> "Catalogue":
        formats = {name: weights.format(name) for name in weights.names}
        return cls(formats, weights.has_cache_scales, weights.is_checkpoint)


class _Codes(NamedTuple):
    """A `QuantizedTensor`, with the format and the input order of each of its matrices, but none of their rows."""

    row_ids: Tensor
    input_dim: int
    inputs: int
    matrices: dict[int, tuple[WeightFormat, Tensor | None]]


class Lender:
    """Rank 0's end. `answer` takes a method's name and its arguments."""

    def __init__(self, weights: NewWeights) -> None:
        self._weights = weights
        self._matrices: dict[int, StoredMatrix] = {}

    def answer(self, question: tuple[Any, ...]) -> Any:
        method, *args = question
        if method == "rows":
            serial, rows = args
            return self._matrices[serial].read(torch.tensor(rows))
        result = getattr(self._weights, method)(*args)
        if not isinstance(result, QuantizedTensor):
            return result
        self._matrices |= result.matrices
        described = {serial: (matrix.format, matrix.input_order) for serial, matrix in result.matrices.items()}
        return _Codes(result.row_ids, result.input_dim, result.inputs, described)


class LentWeights:
    """A later rank's end, with the members of `NewWeights`. It can be read only within a command."""

    def __init__(self, ranks: TensorParallelGroup, catalogue: Catalogue) -> None:
        self._ranks = ranks
        self._formats, self.has_cache_scales, self.is_checkpoint = catalogue
        self.names = self._formats.keys()

    def format(self, name: str) -> WeightFormat:
        return self._formats[name]

    def read(self, name: str, *, anywhere: bool = False) -> Tensor:
        if not isinstance(stored := ask(self._ranks, ("read", name)), _Codes):
            return stored
        matrices = {
            serial: StoredMatrix(form, functools.partial(self._rows, serial), order)
            for serial, (form, order) in stored.matrices.items()
        }
        return QuantizedTensor.from_other_matrices(stored.row_ids, stored.input_dim, stored.inputs, matrices)

    def gaps(self, name: str) -> Tensor | None:
        return ask(self._ranks, ("gaps", name))

    def cache_scales(self, name: str, heads: int) -> Tensor | None:
        return ask(self._ranks, ("cache_scales", name, heads))

    def _rows(self, serial: int, rows: Tensor) -> Any:
        return ask(self._ranks, ("rows", serial, tuple(rows.tolist())))
