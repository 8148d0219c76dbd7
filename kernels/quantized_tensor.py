"""A quantised weight that acts as a float32 tensor, and is read from its checkpoint only when its values are needed.

Loading moves whole rows about: experts are stacked, projections fused, heads permuted and ranks' shares cut. Such ops
only note where each row comes from, so the codes reach the kernels as they were stored. Any other op dequantises.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from autodeploy.kernels.private_torch import make_wrapper_subclass, no_torch_function, pytree, schema_of
from autodeploy.kernels.quantized_rows import QuantizedRows
from autodeploy.kernels.weight_format import WeightFormat

aten = torch.ops.aten

_ROW_BITS = 32  # A row's id is its matrix's serial number, then its index there.
_PADDING = -1  # The id of a row of zeros.
_WEIGHTS_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False)
class StoredMatrix:
    """A matrix in a checkpoint. `read` takes row indices, and returns those rows; as a tensor, if they are floats.

    With an `input_order`, column k of what it returns belongs to input `input_order[k]`.
    """

    format: WeightFormat
    read: Callable[[Tensor], Any]
    input_order: Tensor | None = None
    serial: int = field(default_factory=itertools.count().__next__)

    def dequantize(self, rows: Tensor, inputs: int) -> Tensor:
        stored = self.read(rows)
        values = stored.dequantize()[:, :inputs] if self.format.is_quantized else stored.float()
        return values if self.input_order is None else values[:, self.input_order.argsort()]


class QuantizedTensor(Tensor):
    """`row_ids` has the tensor's shape, but for a size of 1 in `input_dim`, the dimension along which blocks run."""

    row_ids: Tensor
    input_dim: int
    matrices: Mapping[int, StoredMatrix]

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    def __new__(cls, row_ids: Tensor, input_dim: int, inputs: int, matrices: Mapping[int, StoredMatrix]) -> Any:
        shape = *row_ids.shape[:input_dim], inputs, *row_ids.shape[input_dim + 1 :]
        self = make_wrapper_subclass(cls, shape, dtype=torch.float32, device=torch.device("cpu"))
        self.row_ids = row_ids
        self.input_dim = input_dim
        self.matrices = matrices
        return self

    @classmethod
    def of(cls, matrix: StoredMatrix, shape: Sequence[int]) -> "QuantizedTensor":
        """The whole of a stored matrix, whose inputs are the last of `shape`."""
        row_ids = torch.arange(math.prod(shape[:-1]), device="cpu") + (matrix.serial << _ROW_BITS)
        return cls(row_ids.view(*shape[:-1], 1), len(shape) - 1, shape[-1], {matrix.serial: matrix})

    @classmethod
    def from_other_matrices(
        cls, row_ids: Tensor, input_dim: int, inputs: int, matrices: Mapping[int, StoredMatrix]
    ) -> "QuantizedTensor":
        """Another tensor's rows. `matrices` has what replaces each serial number in its `row_ids`."""
        new_ids = row_ids.clone()
        for serial, matrix in matrices.items():
            new_ids[row_ids >> _ROW_BITS == serial] += (matrix.serial - serial) << _ROW_BITS
        return cls(new_ids, input_dim, inputs, {matrix.serial: matrix for matrix in matrices.values()})

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        formats = sorted({str(matrix.format) for matrix in self.matrices.values()})
        return f"QuantizedTensor({list(self.shape)}, {formats})"

    @property
    def inputs(self) -> int:
        return self.shape[self.input_dim]

    @property
    def serials(self) -> Tensor:
        """For each row, the key in `matrices` of the one that stores it."""
        return self.row_ids.squeeze(self.input_dim) >> _ROW_BITS

    @property
    def formats(self) -> set[WeightFormat]:
        """Those of the rows that it has."""
        return {self.matrices[serial].format for serial in set(self.serials.unique_consecutive().tolist()) - {_PADDING}}

    @property
    def has_codes(self) -> bool:
        """False if only rows of floats are left, of a matrix that was joined from both."""
        return any(form.is_quantized for form in self.formats)

    def dequantize(self) -> Tensor:
        values = torch.zeros(self.row_ids.numel(), self.inputs, device="cpu")
        step = max(_WEIGHTS_AT_ONCE // self.inputs, 1)
        for part, row_ids in zip(values.split(step), self.row_ids.flatten().split(step), strict=True):
            for matrix, places, rows in self._by_matrix(row_ids):
                part[places] = matrix.dequantize(rows, self.inputs)
        return values.view(*self.serials.shape, self.inputs).movedim(-1, self.input_dim)

    def with_inputs(self, places: Tensor) -> "QuantizedTensor":
        """Input k of the result is this tensor's input `places[k]`. The codes stay as they are stored."""
        order = places.argsort()
        matrices = {
            serial: StoredMatrix(old.format, old.read, order if old.input_order is None else order[old.input_order])
            for serial, old in self.matrices.items()
        }
        return self.from_other_matrices(self.row_ids, self.input_dim, self.inputs, matrices)

    def read_rows(self, start: int, stop: int) -> Iterator[tuple[Tensor, QuantizedRows]]:
        """The stored rows from `start` to `stop`, in pieces, each with its places in that range."""
        for matrix, places, rows in self._by_matrix(self.row_ids.flatten()[start:stop]):
            yield places, matrix.read(rows)

    def _by_matrix(self, row_ids: Tensor) -> Iterator[tuple[StoredMatrix, Tensor, Tensor]]:
        serials = row_ids >> _ROW_BITS
        for serial in set(serials.tolist()) - {_PADDING}:
            places = (serials == serial).nonzero()[:, 0]
            yield self.matrices[serial], places, row_ids[places] - (serial << _ROW_BITS)

    def _with_rows(self, row_ids: Tensor, input_dim: int | None = None) -> "QuantizedTensor":
        return QuantizedTensor(row_ids, self.input_dim if input_dim is None else input_dim, self.inputs, self.matrices)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if schema_of(op).is_mutable and isinstance(args[0], cls):
            raise RuntimeError(f"{op} cannot write to a quantised weight")
        if op in _ROW_MOVES and (moved := _ROW_MOVES[op](op, *args, **(kwargs or {}))) is not None:
            return moved
        if (result := op.decompose(*args, **(kwargs or {}))) is not NotImplemented:  # Inference mode leaves this to us.
            return result
        args, kwargs = pytree.tree_map_only(cls, cls.dequantize, (args, kwargs or {}))
        return op(*args, **kwargs)


def as_plain(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor


# Each of the following returns `None`, or plain values, where its op would not keep the rows whole.


def _same(op: Any, tensor: QuantizedTensor, **_: Any) -> Tensor:
    return tensor._with_rows(tensor.row_ids)


def _viewed(op: Any, tensor: QuantizedTensor, *args: Any) -> Any:
    """A view of the ids, repeated along the inputs, shows where those have gone: they alone have a stride of 0."""

    def wrapped(ids: Tensor) -> Tensor | None:
        dims = [dim for dim in range(ids.ndim) if not ids.stride(dim) and ids.shape[dim] == tensor.inputs]
        return tensor._with_rows(ids.narrow(dims[0], 0, 1), dims[0]) if dims else None

    result = op(tensor.row_ids.expand(tensor.shape), *args)
    if isinstance(result, Tensor):
        return wrapped(result)
    pieces = list(map(wrapped, result))
    return None if any(piece is None for piece in pieces) else pieces


def _reshaped(op: Any, tensor: QuantizedTensor, sizes: Sequence[int]) -> Tensor:
    """`reshape` asks for a view since the tensor claims to be contiguous, which its transposed values are not."""
    sizes = [tensor.numel() // -math.prod(sizes) if size == -1 else size for size in sizes]
    rows_before = math.prod(tensor.shape[: tensor.input_dim])
    for dim, size in enumerate(sizes):
        if size == tensor.inputs and math.prod(sizes[:dim]) == rows_before:
            return tensor._with_rows(tensor.row_ids.reshape(*sizes[:dim], 1, *sizes[dim + 1 :]), dim)
    return tensor.dequantize().reshape(sizes)


def _selected(op: Any, tensor: QuantizedTensor, dim: int, index: Tensor) -> Tensor | None:
    return None if dim % tensor.ndim == tensor.input_dim else tensor._with_rows(op(tensor.row_ids, dim, index))


def _padded(op: Any, tensor: QuantizedTensor, pads: Sequence[int], value: float = 0) -> Tensor | None:
    row_ids = op(tensor.row_ids, pads, _PADDING)
    return None if value or row_ids.shape[tensor.input_dim] != 1 else tensor._with_rows(row_ids)


def _as_stored(floats: Tensor, input_dim: int) -> Any:
    rows = floats.movedim(input_dim, -1)
    matrix = StoredMatrix(WeightFormat.of(floats.dtype), rows.flatten(0, -2).__getitem__)
    return QuantizedTensor.of(matrix, rows.shape).movedim(-1, input_dim)


def _concatenated(op: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    first = next(tensor for tensor in tensors if isinstance(tensor, QuantizedTensor))
    parts = [part if isinstance(part, QuantizedTensor) else _as_stored(part, first.input_dim) for part in tensors]
    is_aligned = all((part.input_dim, part.inputs) == (first.input_dim, first.inputs) for part in parts)
    if not is_aligned or dim % first.ndim == first.input_dim:
        return None
    matrices = {serial: matrix for part in parts for serial, matrix in part.matrices.items()}
    return QuantizedTensor(torch.cat([part.row_ids for part in parts], dim), first.input_dim, first.inputs, matrices)


def _stacked(op: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


_ROW_MOVES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.clone.default, aten.detach.default, aten.alias.default), _same),
    **dict.fromkeys((aten.t.default, aten.transpose.int, aten.permute.default, aten.unsqueeze.default), _viewed),
    **dict.fromkeys((aten.slice.Tensor, aten.select.int, aten.squeeze.dim, aten.unbind.int), _viewed),
    **dict.fromkeys((aten.split.Tensor, aten.split_with_sizes.default), _viewed),
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default), _reshaped),
    aten.index_select.default: _selected,
    aten.constant_pad_nd.default: _padded,
    aten.cat.default: _concatenated,
    aten.stack.default: _stacked,
}
