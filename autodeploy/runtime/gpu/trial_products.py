"""Runs one of a model's products on random rows, in a way of the caller's choice."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from autodeploy.kernels import ops, table
from autodeploy.kernels.ops.gpu_matrix import Matrix
from autodeploy.kernels.ops.operand import Operand
from autodeploy.kernels.triton import tiles
from autodeploy.kernels.triton.experts import rows_for_an_expert
from autodeploy.kernels.triton.launch import cdiv
from autodeploy.kernels.triton.rounding import rounded
from autodeploy.kernels.triton.tiles import Tile
from autodeploy.runtime.gpu.program import Call

Work = Callable[..., Tensor]
"""Takes the launcher's keywords."""

_FULL_CHIP = 2 * 132  # Programs: two for each multiprocessor of an H100.
_MOST_ROWS = 4096


class DenseTrial:
    def __init__(self, device: torch.device, call: Call) -> None:
        _, weight, weight_format, width, gated, bias, activation = call.args
        self._device = device
        self._call = call
        self.matrix = Matrix.of(weight, weight_format)
        self.sums_dtype = self.matrix.sums_dtype(gated=gated or "feeds_gate" in call.options)
        keywords = map(call.options.get, ("dtype", "tail", "feeds_gate"))
        self.epilogue = str((width, gated, bias is not None, activation, *keywords))

    def tile_rows(self, rows: int) -> int:
        """What the tile is chosen for, in a step of so many rows."""
        return rows

    def operand_rows(self, rows: int) -> int:
        return rows

    def rows_to_fill_the_chip(self, tile: Tile) -> int:
        _, output_tiles, splits = tiles.grid(self.matrix, tile, 1)
        return min(tile.rows * cdiv(_FULL_CHIP, output_tiles * splits), _MOST_ROWS)

    def work(self, rows: int) -> Work:
        """Its result is whole, so that any two ways can be compared."""
        x = rounded(_random(self._device, rows, self.matrix.inputs), Operand.of(self.matrix.layout))
        options = self._call.options | {"in_parts": False}
        if (operand := self._call.options.get("operand")) is not None and operand.ndim == 2:
            options["operand"] = _random(self._device, rows, self._call.args[3])
        return functools.partial(table.run, ops.packed_linear, table.GPU, x, *self._call.args[1:], **options)


class ExpertsTrial:
    def __init__(self, device: torch.device, call: Call) -> None:
        _, chosen, weight, weight_format, experts, width, self._inputs, bias = call.args
        self._device = device
        self._call = call
        self._slots = chosen.shape[-1]
        self._options = {name: given for name, given in call.options.items() if name != "routes"}
        self.matrix = Matrix.of(weight, weight_format, experts)
        self.sums_dtype = self.matrix.sums_dtype()
        self.epilogue = str((width, bias is not None, chosen.ndim, self._options))

    def tile_rows(self, rows: int) -> int:
        return rows_for_an_expert(rows, self._slots, self.matrix.experts)

    def operand_rows(self, rows: int) -> int:
        return rows * self._slots

    def rows_to_fill_the_chip(self, tile: Tile) -> int:
        """Every expert gets about a tile of them, and some a second one."""
        return min(cdiv(tile.rows * self.matrix.experts, self._slots), _MOST_ROWS)

    def work(self, rows: int) -> Work:
        x, (_, chosen, *weights) = _random(self._device, rows, self._inputs), self._call.args
        if chosen.ndim == 2:
            chosen = _random(self._device, rows, self._slots).mul(1e4).floor().remainder(self.matrix.experts)
        return functools.partial(table.run, ops.packed_expert_linear, table.GPU, x, chosen, *weights, **self._options)


Trial = DenseTrial | ExpertsTrial


def _random(device: torch.device, rows: int, columns: int) -> Tensor:
    generator = torch.Generator(device).manual_seed(0)
    return torch.randn(rows, columns, generator=generator, device=device, dtype=torch.float32)


def trial_of(device: torch.device, call: Call) -> Trial:
    """The second argument of a dense product is its weight, and the third that one's format."""
    return (DenseTrial if isinstance(call.args[2], str) else ExpertsTrial)(device, call)
