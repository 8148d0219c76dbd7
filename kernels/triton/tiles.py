"""How a product is cut into programs. The default tiles were measured on an H100.

Nothing in a `Tile` can change a bit, so it follows the row count, and may be tuned on the device.
"""

import functools
import math
from typing import NamedTuple

import torch

from autodeploy.kernels.ops.gpu_matrix import Matrix
from autodeploy.kernels.ops.gpu_packing import BLOCK, HOPPER
from autodeploy.kernels.triton.features import FAST_TILES, capability_of, uses
from autodeploy.kernels.triton.launch import cdiv, lanes

FEW_ROWS = 64  # Up to here, a product takes as long as reading its weights.
_MANY_ROWS = 512
_FULL_CHIP = 128  # Programs of many rows, each of which keeps a multiprocessor busy.
_NARROW = 4096  # Outputs.
_VERY_NARROW = 2048
_SHARED_KILOBYTES = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}  # For a program, by compute capability.
_LEAST_SHARED_KILOBYTES = 99


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    stages: int
    warps: int = 4
    weights_left: bool = True  # Which operand of the tensor cores they are.
    shares_splits: bool = False  # Each split has a program of its own, and the next kernel adds their sums.


def grid(matrix: Matrix, tile: Tile, rows: int) -> tuple[int, int, int]:
    return cdiv(rows, tile.rows), cdiv(matrix.outputs, tile.outputs), matrix.splits if tile.shares_splits else 1


CHOSEN: dict[tuple[torch.device, Matrix], dict[int, Tile]] = {}
"""The tiles that the start-up check has chosen for a matrix, by class of rows."""


def row_class(rows: int) -> int:
    """The row counts of one class share their tile."""
    return min(lanes(rows), _MANY_ROWS)


def _for_many_rows(matrix: Matrix, capability: int) -> list[Tile]:
    if matrix.layout.kind == "floats":
        return [Tile(128, 128, 64, 3, warps=8), Tile(128, 128, 64, 5, warps=8), Tile(64, 64, 64, 4)]
    tiles = [Tile(128, 128, 128, 3, warps=8), Tile(64, 128, 128, 4, warps=8), Tile(64, 64, 128, 4)]
    # Outside Hopper the rows lie in registers too. 128 would spill beside a second sum, or beside an expert's slots.
    return tiles[1:] if capability not in HOPPER and (matrix.splits > 1 or matrix.experts) else tiles


def _for_few_rows(matrix: Matrix, rows: int) -> list[Tile]:
    """`rows` is a power of two. An expert's program is one of hundreds, and so must be small."""
    kind = matrix.layout.kind
    if matrix.experts:
        inputs = 64 if kind == "floats" else 128
        return [Tile(rows, 64, inputs, 4 if kind == "coded" else 5), Tile(rows, 128, inputs, 3, warps=8)]
    if kind == "coded":
        narrow = Tile(rows, 64, 256 if rows == 16 else 128, 4)
        wide = Tile(rows, 128, 128, 4, warps=4 if rows == 16 else 8)
        return [narrow, wide] if matrix.splits > 1 else [wide, narrow]
    if kind == "fp8":
        return [Tile(rows, 64, 256, 5), Tile(rows, 64, 128, 8)]
    if rows == 16:  # The narrow tile is left to tuning.
        more_programs = [Tile(rows, 32, 256, 6, weights_left=False)] * (matrix.outputs <= _VERY_NARROW)
        return [Tile(rows, 64, 256, 5), *more_programs, Tile(rows, 64, 128, 5)]
    narrow, wide = Tile(rows, 32, 128, 8, weights_left=False), Tile(rows, 64, 128, 5)
    return [narrow, wide] if matrix.outputs <= _NARROW else [wide, narrow]


def _fitted(tile: Tile, matrix: Matrix, rows: int, capability: int) -> Tile:
    """Made to suit the matrix's inputs and the GPU's shared memory."""
    layout = matrix.layout
    if layout.kind == "floats":
        tile = tile._replace(inputs=min(tile.inputs, lanes(matrix.inputs)))
    elif layout.kind == "fp8" and (layout.groups or capability < HOPPER.start):
        tile = tile._replace(inputs=BLOCK)
    else:
        tile = tile._replace(inputs=math.gcd(tile.inputs, matrix.inputs, matrix.split_inputs))

    def stage_bytes(tile: Tile) -> int:
        operand_bits = 16 if layout.kind == "coded" else layout.bits
        return tile.inputs * (tile.rows * operand_bits // 8) + tile.inputs * tile.outputs * layout.block_bytes // BLOCK

    room = _SHARED_KILOBYTES.get(capability, _LEAST_SHARED_KILOBYTES) * 1024
    if tile.inputs > BLOCK and tile.stages * stage_bytes(tile) > room:
        tile = tile._replace(inputs=BLOCK)
    row_tiles, output_tiles, _ = grid(matrix, tile, rows)
    is_idle = rows <= FEW_ROWS or row_tiles * output_tiles < _FULL_CHIP
    stages = min(tile.stages, room // stage_bytes(tile))
    return tile._replace(stages=stages, shares_splits=is_idle and matrix.splits > 1)


@functools.cache
def candidates(matrix: Matrix, rows: int, capability: int) -> tuple[Tile, ...]:
    """The tiles for a class of rows, the default first. The last has no pipeline, and so nothing that could race."""
    if matrix.layout.codes == "float32":
        tiles = [Tile(min(rows, 32), 64, 64, 3)]
    else:
        tiles = _for_few_rows(matrix, rows) if rows <= FEW_ROWS else _for_many_rows(matrix, capability)
    fitted = [_fitted(tile, matrix, rows, capability) for tile in (*tiles, tiles[-1]._replace(stages=1))]
    if rows > FEW_ROWS and not matrix.experts:  # Large tiles would leave most of the chip idle on a narrow matrix.
        fitted[:-1] = sorted(fitted[:-1], key=lambda tile: -min(math.prod(grid(matrix, tile, rows)), _FULL_CHIP))
    return tuple(dict.fromkeys(fitted))


def plain_tile(device: torch.device, matrix: Matrix) -> Tile:
    """The one whose bits all others must give."""
    return candidates(matrix, row_class(1), capability_of(device))[-1]


def tile_for(device: torch.device, matrix: Matrix, rows: int) -> Tile:
    """Once a matrix has been checked, it takes only tiles that were: that of the nearest class of rows."""
    if not uses(device, FAST_TILES):
        return plain_tile(device, matrix)
    wanted = row_class(rows)
    if chosen := CHOSEN.get((device, matrix)):
        return chosen.get(wanted) or chosen[min(chosen, key=lambda checked: abs(checked - wanted))]
    return candidates(matrix, wanted, capability_of(device))[0]
