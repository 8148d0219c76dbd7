"""How a product is cut into programs.

The splits along the inputs decide the order of summing, so they follow from the weight's shape alone. Nothing in a
`Tile` can change a bit, so it follows the row count, and may be tuned on the device.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.kernels.ops import packing
from autodeploy.kernels.triton.launch import cdiv, lanes
from autodeploy.kernels.weight_format import WeightFormat

MOST_SHARED_TILES = 1024

_SPLIT_PROGRAMS = 384  # Three for each multiprocessor of a large GPU.
_LEAST_BLOCKS = 8
_FULL_CHIP = 128  # Programs of many rows, each of which keeps a multiprocessor busy.
_FEW_ROWS = 64
_MANY_ROWS = 512


class Tile(NamedTuple):
    outputs: int
    rows: int
    warps: int
    stages: int
    shares_splits: bool = False  # Each split has a program of its own.


class Matrix(NamedTuple):
    """A packed weight, as far as it matters to the tiles."""

    form: WeightFormat
    outputs: int  # These two count the padding.
    inputs: int

    @classmethod
    def of(cls, weight: Tensor, weight_format: str) -> "Matrix":
        panels, blocks, _ = weight.shape
        form = WeightFormat.of(weight_format)
        if packing.is_tiled(weight):
            return cls(form, panels * packing.TILE, blocks * packing.TILE)
        return cls(form, panels * packing.PANEL, blocks * form.block)

    @property
    def splits(self) -> int:
        """The parts along the inputs that are summed apart. They let a narrow matrix fill the chip at one row."""
        wanted = cdiv(_SPLIT_PROGRAMS, cdiv(self.outputs, packing.TILE))
        return max(min(wanted, cdiv(self.inputs, packing.TILE) // _LEAST_BLOCKS), 1)

    def grid(self, tile: Tile, rows: int) -> tuple[int, int, int]:
        row_tiles = cdiv(rows, tile.rows)
        output_tiles = cdiv(self.outputs, tile.outputs)
        shares = tile.shares_splits and row_tiles * output_tiles <= MOST_SHARED_TILES
        return row_tiles, output_tiles, self.splits if shares else 1


TUNED: dict[tuple[torch.device, Matrix, int], Tile] = {}
"""The fastest tile for a matrix and a class of rows, where that has been measured."""


def row_class(rows: int) -> int:
    """The row counts of one class share their tuning."""
    return min(lanes(rows), _MANY_ROWS)


def default_shape(form: WeightFormat, rows: int) -> Tile:
    """It fits in the shared memory of every GPU. Offsets take sums of their own, and so leave room for fewer rows."""
    if form.codes == "float32":
        return Tile(64, min(lanes(rows), 32), warps=4, stages=3)
    if rows <= _FEW_ROWS:
        return Tile(64, lanes(rows), warps=4, stages=5)
    return Tile(128, 64 if form.offset else 128, warps=8, stages=3)


def default_tile(matrix: Matrix, rows: int) -> Tile:
    tile = default_shape(matrix.form, rows)
    if matrix.form.is_quantized and matrix.splits > 1:  # The sums of a chunk, a split and the whole would spill.
        tile = tile._replace(rows=min(tile.rows, _FEW_ROWS))
    row_tiles, output_tiles, _ = matrix.grid(tile, rows)
    is_idle = rows <= _FEW_ROWS or row_tiles * output_tiles < _FULL_CHIP
    return tile._replace(shares_splits=is_idle and matrix.splits > 1)


def tile_for(device: torch.device, matrix: Matrix, rows: int) -> Tile:
    return TUNED.get((device, matrix, row_class(rows))) or default_tile(matrix, rows)


def candidates(matrix: Matrix, rows: int) -> list[Tile]:
    """The tiles that are worth timing, the default first. Some need more shared memory than a small GPU has."""
    default = default_tile(matrix, rows)
    is_quantized = matrix.form.is_quantized
    if matrix.form.codes == "float32":
        others = []
    elif rows <= _FEW_ROWS:
        others = [default._replace(stages=12 if is_quantized else 8), default._replace(outputs=128, warps=8)]
    elif default.rows < default_shape(matrix.form, rows).rows:  # A few spills may cost less than decoding twice.
        others = [default._replace(stages=5), default._replace(rows=2 * default.rows)]
    elif rows <= 128 or is_quantized:
        others = [default._replace(stages=5), default._replace(outputs=64, warps=4, stages=4, shares_splits=True)]
    elif matrix.splits > 1:  # A split's sums are held beside the total, which leaves no registers for a larger tile.
        others = [default._replace(stages=5), default._replace(stages=4, shares_splits=not default.shares_splits)]
    else:
        others = [default._replace(rows=256), default._replace(outputs=256, stages=4)]
    return [default, *others]
