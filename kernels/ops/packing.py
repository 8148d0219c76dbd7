"""The packed layout of a weight matrix.

Outputs are grouped in panels of 16 (an even number of them), each contiguous along the inputs, in blocks:
`[panels, blocks, values]`. A floating-point block holds 16 inputs. An int8 block holds 64, then one bfloat16
scale per output. Bfloat16 and int8 keep neighbouring inputs of one output side by side, as kernels load them.
"""

import torch
from torch import Tensor
from torch.nn import functional

PANEL = 16
FLOAT_BLOCK = 16
INT8_BLOCK = 64
_INT8_VALUES = INT8_BLOCK * PANEL
_ROWS_AT_ONCE = 1024  # Bounds the temporary copies that conversion makes.


def packed_shape(outputs: int, inputs: int, dtype: torch.dtype) -> tuple[int, int, int]:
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


def pack(weight: Tensor, dtype: torch.dtype, *, out: Tensor | None = None) -> Tensor:
    """Packs `[outputs, inputs]`, converting it to a floating-point type or quantising it to int8."""
    if out is None:
        out = weight.new_empty(packed_shape(weight.shape[0], weight.shape[1], dtype), dtype=dtype)
    if weight.is_meta:
        return out
    for rows, panels in zip(weight.split(_ROWS_AT_ONCE), out.split(_ROWS_AT_ONCE // PANEL), strict=True):
        count, blocks, _ = panels.shape
        if dtype != torch.int8:
            _copy_transposed(panels, _padded(rows.to(dtype), count * PANEL, blocks * FLOAT_BLOCK))
            continue
        groups = _padded(rows.float(), count * PANEL, blocks * INT8_BLOCK).view(-1, blocks, INT8_BLOCK)
        scales = (groups.abs().amax(2, keepdim=True) / 127).bfloat16()
        integers = (groups / scales.float().clamp_min(1e-37)).round_().clamp_(-127, 127).to(torch.int8)
        _copy_transposed(panels[..., :_INT8_VALUES], integers.flatten(1))
        panels[..., _INT8_VALUES:].view(torch.bfloat16).copy_(scales.view(count, PANEL, blocks).transpose(1, 2))
    return out


def unpack(packed: Tensor, outputs: int, inputs: int) -> Tensor:
    """The float32 `[outputs, inputs]` matrix that a packed weight stands for."""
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
