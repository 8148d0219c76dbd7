"""The packed layout of a weight matrix.

Outputs are grouped in panels of 16 (an even number of them), each contiguous along the inputs, in blocks:
`[panels, blocks, values]`. A floating-point block holds 16 inputs. An int8 block holds 64, then one bfloat16
scale per output. Bfloat16 and int8 keep neighbouring inputs of one output side by side, as kernels load them.

A GPU takes tiles instead: panels of 64 outputs, in blocks of 64 inputs, with each output's inputs side by side. An int8
tile holds the same values, and ends with its scales as float32.
"""

import torch
from torch import Tensor
from torch.nn import functional

PANEL = 16
FLOAT_BLOCK = 16
INT8_BLOCK = TILE = 64
_INT8_VALUES = INT8_BLOCK * PANEL
_ROWS_AT_ONCE = 1024  # Bounds the temporary copies that conversion makes.


def packed_shape(outputs: int, inputs: int, dtype: torch.dtype, tiled: bool) -> tuple[int, int, int]:
    if tiled:
        scale_bytes = 4 if dtype == torch.int8 else 0
        return -(-outputs // TILE), -(-inputs // TILE), TILE * (TILE + scale_bytes)
    panels = 2 * -(-outputs // (2 * PANEL))
    if dtype == torch.int8:
        return panels, -(-inputs // INT8_BLOCK), _INT8_VALUES + 2 * PANEL
    return panels, -(-inputs // FLOAT_BLOCK), FLOAT_BLOCK * PANEL


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape == (rows, columns):
        return matrix.contiguous()
    return functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0])).contiguous()


def _copy_transposed(panels: Tensor, rows: Tensor) -> None:
    """Copies `[panels * 16, inputs]` to `[panels, blocks, values]`, moving a pair as one element where it is one."""
    unit = {torch.bfloat16: torch.int32, torch.int8: torch.int16}.get(rows.dtype, rows.dtype)
    count, blocks, _ = panels.shape
    source = rows.view(unit).view(count, PANEL, blocks, -1).permute(0, 2, 3, 1)
    panels.view(unit).unflatten(2, (-1, PANEL)).copy_(source)


def _quantised(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises a matrix to int8. Returns the integers, and the scales as `[outputs, blocks]`."""
    groups = matrix.view(len(matrix), -1, INT8_BLOCK)
    scales = (groups.abs().amax(2, keepdim=True) / 127).bfloat16()
    integers = (groups / scales.float().clamp_min(1e-37)).round_().clamp_(-127, 127).to(torch.int8)
    return integers.flatten(1), scales[..., 0]


def _fill_panels(panels: Tensor, rows: Tensor) -> None:
    count, blocks, _ = panels.shape
    if panels.dtype != torch.int8:
        return _copy_transposed(panels, _padded(rows.to(panels.dtype), count * PANEL, blocks * FLOAT_BLOCK))
    integers, scales = _quantised(_padded(rows.float(), count * PANEL, blocks * INT8_BLOCK))
    _copy_transposed(panels[..., :_INT8_VALUES], integers)
    panels[..., _INT8_VALUES:].view(torch.bfloat16).copy_(scales.view(count, PANEL, blocks).transpose(1, 2))


def _fill_tiles(tiles: Tensor, rows: Tensor) -> None:
    count, blocks, _ = tiles.shape
    values = _padded(rows, count * TILE, blocks * TILE)
    if tiles.dtype == torch.int8:
        values, scales = _quantised(values.float())
        tiles[..., TILE**2 :].view(torch.float32).copy_(scales.view(count, TILE, blocks).transpose(1, 2))
    tiles[..., : TILE**2].unflatten(2, (TILE, TILE)).copy_(values.view(count, TILE, blocks, TILE).transpose(1, 2))


def is_tiled(packed: Tensor) -> bool:
    return packed.shape[2] >= TILE**2


def pack(weight: Tensor, dtype: torch.dtype, tiled: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Packs `[outputs, inputs]`, converting it to a floating-point type or quantising it to int8."""
    if out is None:
        out = weight.new_empty(packed_shape(weight.shape[0], weight.shape[1], dtype, tiled), dtype=dtype)
    if weight.is_meta:
        return out
    fill, height = (_fill_tiles, TILE) if tiled else (_fill_panels, PANEL)
    for rows, panels in zip(weight.split(_ROWS_AT_ONCE), out.split(_ROWS_AT_ONCE // height), strict=True):
        fill(panels, rows)
    return out


def unpack(packed: Tensor, outputs: int, inputs: int) -> Tensor:
    """The float32 `[outputs, inputs]` matrix that panels stand for."""
    paired = packed.dtype in (torch.bfloat16, torch.int8)
    values = packed[..., :_INT8_VALUES].float().unflatten(2, (-1, PANEL, 2 if paired else 1))
    if packed.dtype == torch.int8:
        values = values * packed[..., _INT8_VALUES:].view(torch.bfloat16).float()[:, :, None, :, None]
    return values.permute(0, 3, 1, 2, 4).flatten(2).flatten(0, 1)[:outputs, :inputs]


def interleave(gate: Tensor, up: Tensor) -> Tensor:
    """Alternates the panels of two matrices, so that a gated output is finished within one pair of panels."""
    rows = -(-gate.shape[0] // PANEL) * PANEL
    if gate.is_meta:  # Stacking on the meta device would import torch's compiler, which takes a second.
        return gate.new_empty(2 * rows, gate.shape[1])
    halves = [_padded(half, rows, half.shape[1]).unflatten(0, (-1, PANEL)) for half in (gate, up)]
    return torch.stack(halves, dim=1).flatten(0, 2)


def stack_experts(weights: Tensor) -> Tensor:
    """Joins `[experts, outputs, inputs]` into one matrix, in which each expert starts a pair of panels."""
    experts, outputs, inputs = weights.shape
    padding = -outputs % (2 * PANEL)
    if weights.is_meta:
        return weights.new_empty(experts * (outputs + padding), inputs)
    return (functional.pad(weights, (0, 0, 0, padding)) if padding else weights).reshape(-1, inputs)
