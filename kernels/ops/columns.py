"""Ops that move, choose or reduce the columns of each row. An operand is a matrix, or a vector for all rows.

Indices that a model computes are held as floats. One that is out of range gives NaN in its own row, not an error.
"""

import torch
from torch import Tensor

from autodeploy.kernels.ops.pointwise import matrix_among
from autodeploy.kernels.ops.registry import define


def _rows(width: int, *operands: Tensor) -> Tensor:
    matrix = matrix_among(*operands)
    return matrix.new_empty(matrix.shape[0], width)


def _spread(*operands: Tensor) -> list[Tensor]:
    return [x.expand(len(matrix_among(*operands)), -1) for x in operands]


def _checked(indices: Tensor, count: int) -> tuple[Tensor, Tensor]:
    is_valid = (indices >= 0) & (indices < count)
    return indices.where(is_valid, 0).long(), is_valid


@define(lambda a, b: _rows(a.shape[-1] + b.shape[-1], a, b))
def concat(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat(_spread(a, b), dim=1)


@define(lambda x, starts, length: _rows(starts.shape[0] * length, x))
def take_columns(x: Tensor, starts: Tensor, length: int) -> Tensor:
    """The runs of `length` columns that begin at `starts`."""
    return x[:, (starts[:, None] + torch.arange(length, device=x.device)).flatten()]


@define(lambda x, runs, length: _rows(runs.shape[-1] * length, x, runs))
def pick_columns(x: Tensor, runs: Tensor, length: int) -> Tensor:
    """Cuts `x` into runs of `length` columns, and takes those with these numbers."""
    x, runs = _spread(x, runs)
    runs, is_valid = _checked(runs, x.shape[1] // length)
    picked = x.unflatten(1, (-1, length)).take_along_dim(runs[..., None], 1)
    return picked.where(is_valid[..., None], torch.nan).flatten(1)


@define(lambda x, columns, values, _: _rows(x.shape[-1], x, columns, values))
def put_columns(x: Tensor, columns: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """A copy of `x`, with `values` written or added to these columns."""
    x, columns, values = _spread(x, columns, values)
    columns, is_valid = _checked(columns, x.shape[1])
    return (x.scatter_add if accumulate else x.scatter)(1, columns, values).where(is_valid.all(1, True), torch.nan)


@define(lambda x, group, count: _rows(x.shape[1] // group * count, x))
def top_columns(x: Tensor, group: int, count: int) -> Tensor:
    """In each run of `group` columns, the places of the `count` largest, largest first. Ties go to the earlier."""
    return x.unflatten(1, (-1, group)).argsort(dim=2, descending=True, stable=True)[..., :count].flatten(1).float()


@define(lambda x, count, *_: _rows(x.shape[1] // count, x))
def reduce_columns(x: Tensor, count: int, inner: int, kind: str) -> Tensor:
    """The `sum` or `amax` along the middle of each row, seen as `[any, count, inner]`."""
    return getattr(torch, kind)(x.unflatten(1, (-1, count, inner)), 2).flatten(1)


@define(lambda ids: ids.new_empty(ids.shape[0], 1, dtype=torch.float32))
def as_floats(ids: Tensor) -> Tensor:
    return ids[:, None].float()


@define(lambda x: x.new_empty(x.shape[0], dtype=torch.int64))
def as_ids(x: Tensor) -> Tensor:
    """Converts a column of floats to int64 ids. A value that int64 cannot hold gives 0."""
    return x.where(x.abs() < 2**62, 0)[:, 0].long()
