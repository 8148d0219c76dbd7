"""DoRA's gains, which scale each output of an adapted matrix to its trained length.

The sums go through the CPU's kernels, in blocks that no rank's share cuts, so threads and ranks change no bit.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.core.interfaces import RankGroup
from autodeploy.kernels import ops
from autodeploy.kernels.ops.packing import PANEL
from autodeploy.transforms.adapters.loaded_matrix import ReadRows

_BLOCK = 2 * PANEL
_WEIGHTS_AT_ONCE = 2**19


def _squares(read: ReadRows, first_row: int, by_row: Tensor, by_column: Tensor) -> Iterator[Tensor]:
    """Those of the stored rows from `first_row` on plus `by_row.T @ by_column`, some whole blocks at a time."""
    rank, width = by_column.shape
    starts, ranks, has_gains = torch.tensor([0, width]), torch.tensor([[rank]]), torch.tensor([0])
    tables = starts, ranks, by_row.contiguous()[None, None], by_column.contiguous()[None], has_gains
    for rows in torch.arange(by_row.shape[1]).split(max(_WEIGHTS_AT_ONCE // width // _BLOCK, 1) * _BLOCK):
        adapted = ops.add_lora(read(first_row + rows), rows, None, None, False, "none", *tables, torch.ones(1, width))
        yield ops.mul(adapted, adapted)


def row_lengths(read: ReadRows, first_row: int, by_row: Tensor, by_column: Tensor) -> Tensor:
    sums = [ops.reduce_columns(rows, rows.shape[1], 1, "sum") for rows in _squares(read, first_row, by_row, by_column)]
    return torch.cat(sums).flatten().sqrt()


def column_lengths(
    read: ReadRows, first_row: int, by_row: Tensor, by_column: Tensor, ranks: RankGroup | None = None
) -> Tensor:
    """With `ranks`, each has its share of the rows, and all must call."""
    width = by_column.shape[1]
    blocks = []
    for rows in _squares(read, first_row, by_row, by_column):
        padded = functional.pad(rows, (0, 0, 0, -len(rows) % _BLOCK))
        blocks.append(ops.reduce_columns(padded.view(-1, _BLOCK * width), _BLOCK, width, "sum"))
    sums = torch.cat(ranks.exchange(torch.cat(blocks)) if ranks else blocks)
    return ops.reduce_columns(sums.view(1, -1), len(sums), width, "sum").flatten().sqrt()
