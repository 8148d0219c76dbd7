"""The packed layout of a weight matrix.

Outputs are grouped in panels of 16 (an even number of them), each contiguous along the inputs, in blocks:
`[panels, blocks, values]`. A floating-point block holds 16 inputs, and in bfloat16 keeps neighbouring inputs of one
output side by side, as kernels load them. `quantized_packing` has the quantised blocks.

A GPU takes floats as tiles instead: panels of 64 outputs, in blocks of 64 inputs, each output's side by side.
"""

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.kernels.ops.quantized_packing import PANEL, block_bytes, fill_panels, read_panels
from autodeploy.kernels.quantized_rows import QuantizedRows, quantize
from autodeploy.kernels.quantized_tensor import QuantizedTensor
from autodeploy.kernels.weight_format import SCALE_TYPES, WeightFormat

FLOAT_BLOCK = 16
TILE = 64
_WEIGHTS_AT_ONCE = 2**21  # Bounds the temporary copies that conversion makes.
_CODES_AT_ONCE = 2**23


def packed_shape(outputs: int, inputs: int, weight_format: WeightFormat, tiled: bool) -> tuple[int, int, int]:
    panels = 2 * -(-outputs // (2 * PANEL))
    if weight_format.is_quantized:
        return panels, -(-inputs // weight_format.block), block_bytes(weight_format)
    if tiled:
        return -(-outputs // TILE), -(-inputs // TILE), TILE * TILE
    return panels, -(-inputs // FLOAT_BLOCK), FLOAT_BLOCK * PANEL


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape == (rows, columns):
        return matrix.contiguous()
    return functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0])).contiguous()


def _fill_float_panels(panels: Tensor, rows: Tensor) -> None:
    """Moves a pair of bfloat16 values as one element."""
    count, blocks, _ = panels.shape
    rows = _padded(rows.to(panels.dtype), count * PANEL, blocks * FLOAT_BLOCK)
    unit = torch.int32 if rows.dtype == torch.bfloat16 else rows.dtype
    source = rows.view(unit).view(count, PANEL, blocks, -1).permute(0, 2, 3, 1)
    panels.view(unit).unflatten(2, (-1, PANEL)).copy_(source)


def _fill_tiles(tiles: Tensor, rows: Tensor) -> None:
    count, blocks, _ = tiles.shape
    values = _padded(rows, count * TILE, blocks * TILE)
    tiles.unflatten(2, (TILE, TILE)).copy_(values.view(count, TILE, blocks, TILE).transpose(1, 2))


def _padding_rows(count: int, blocks: int, weight_format: WeightFormat) -> QuantizedRows:
    """They have scales of 0, and nothing to divide by 0."""
    fields = {
        name: torch.full((count, blocks * size), name == "block_scales", dtype=SCALE_TYPES[kind])
        for name, (kind, size) in weight_format.scale_fields.items()
    }
    return QuantizedRows(weight_format, torch.zeros(count, blocks * weight_format.block, dtype=torch.uint8), fields)


def _fill_with_stored_rows(panels: Tensor, weight: QuantizedTensor, start: int, weight_format: WeightFormat) -> None:
    """Codes and scales stay as the checkpoint has them."""
    is_padding = torch.ones(len(panels) * PANEL, dtype=torch.bool)
    for places, rows in weight.read_rows(start, start + len(is_padding)):
        if weight.input_dim != 1 or rows.format != weight_format:
            raise ValueError(f"{weight} cannot be packed as {weight_format}, which would round it again")
        fill_panels(panels, places, rows)
        is_padding[places] = False
    if len(places := is_padding.nonzero()[:, 0]):
        fill_panels(panels, places, _padding_rows(len(places), panels.shape[1], weight_format))


def _floats(rows: Tensor, device: torch.device) -> Tensor:
    return (rows.dequantize() if isinstance(rows, QuantizedTensor) else rows).to(device)


def is_tiled(packed: Tensor) -> bool:
    return packed.is_floating_point() and packed.shape[2] == TILE**2


def pack(
    weight: Tensor, weight_format: WeightFormat | str, tiled: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Packs `[outputs, inputs]`. Floats are converted or rounded to the format, and codes are kept as they are."""
    form = WeightFormat.of(weight_format)
    outputs, inputs = weight.shape
    if out is None:
        out = torch.empty(packed_shape(outputs, inputs, form, tiled), dtype=form.dtype, device=weight.device)
    if weight.is_meta:
        return out
    stored = weight if form.is_quantized and isinstance(weight, QuantizedTensor) and weight.has_codes else None
    height = TILE if is_tiled(out) else PANEL
    step = max((_WEIGHTS_AT_ONCE if stored is None else _CODES_AT_ONCE) // (inputs * TILE), 1) * TILE
    for start, panels in zip(range(0, outputs, step), out.split(step // height), strict=True):
        if not form.is_quantized:
            (_fill_tiles if tiled else _fill_float_panels)(panels, _floats(weight[start : start + step], out.device))
            continue
        on_host = panels if panels.is_cpu else torch.empty_like(panels, device="cpu")
        if stored is not None:
            _fill_with_stored_rows(on_host, stored, start, form)
        else:
            rows = _padded(_floats(weight[start : start + step], out.device), len(panels) * PANEL, inputs)
            fill_panels(on_host, torch.arange(len(rows)), quantize(rows, form))
        panels.copy_(on_host)
    return out


def unpack(packed: Tensor, weight_format: WeightFormat | str, outputs: int, inputs: int) -> Tensor:
    """The float32 `[outputs, inputs]` matrix that panels stand for."""
    if (form := WeightFormat.of(weight_format)).is_quantized:
        return read_panels(packed, form).dequantize()[:outputs, :inputs]
    values = packed.float().unflatten(2, (-1, PANEL, 2 if packed.dtype == torch.bfloat16 else 1))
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
