"""The packed layout of a weight matrix.

Outputs are grouped in panels of 16 (an even number of them), each contiguous along the inputs, in blocks:
`[panels, blocks, values]`. A floating-point block holds 16 inputs, and in bfloat16 keeps neighbouring inputs of one
output side by side, as kernels load them. `quantized_packing` has the quantised blocks.

A GPU has the layouts of `gpu_packing` instead.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.kernels.ops import gpu_packing
from autodeploy.kernels.ops.quantized_packing import (
    PANEL,
    block_bytes,
    fill_lanes,
    fill_panels,
    read_panels,
    round_into_panels,
)
from autodeploy.kernels.quantized_rows import QuantizedRows, quantize
from autodeploy.kernels.quantized_tensor import QuantizedTensor
from autodeploy.kernels.weight_format import FLOAT_TYPES, SCALE_TYPES, WeightFormat

PlacedRows = tuple[Tensor, Tensor]
"""The outputs of a packed matrix that some rows are, and those rows."""

FLOAT_BLOCK = 16
_WEIGHTS_AT_ONCE = 2**21  # Bounds the temporary copies that conversion makes.
_CODES_AT_ONCE = 2**23


def _allocated(outputs: int, inputs: int, form: WeightFormat, capability: int, device: torch.device) -> Tensor:
    panels = 2 * -(-outputs // (2 * PANEL))
    if capability:
        dtype = gpu_packing.packed_dtype(form, capability)
        columns = gpu_packing.Layout.of(form, dtype).columns(inputs)
        return torch.empty(panels * PANEL, columns, dtype=dtype, device=device)
    block, size = (form.block, block_bytes(form)) if form.is_quantized else (FLOAT_BLOCK, FLOAT_BLOCK * PANEL)
    return torch.empty(panels, -(-inputs // block), size, dtype=form.dtype, device=device)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape == (rows, columns):
        return matrix.contiguous()
    return functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0])).contiguous()


def _fill_floats(panels: Tensor, places: Tensor, rows: Tensor) -> None:
    """Moves a pair of bfloat16 values as one. A panel's blocks have nothing between them, so they count as one."""
    count, blocks, _ = panels.shape
    rows = _padded(rows.to(panels.dtype), len(rows), blocks * FLOAT_BLOCK).view(torch.int8)
    value_bytes = 2 if panels.dtype == torch.float16 else 4
    fill_lanes(panels.view(torch.int8).view(count, 1, -1), rows[:, None], places, 0, value_bytes, 8)


def _padding_rows(count: int, blocks: int, weight_format: WeightFormat) -> QuantizedRows:
    """They have scales of 0, and nothing to divide by 0."""
    fields = {
        name: torch.full((count, blocks * size), name == "block_scales", dtype=SCALE_TYPES[kind])
        for name, (kind, size) in weight_format.scale_fields.items()
    }
    return QuantizedRows(weight_format, torch.zeros(count, blocks * weight_format.block, dtype=torch.uint8), fields)


def _is_stored(weight: Tensor) -> bool:
    return isinstance(weight, QuantizedTensor) and weight.has_codes


def _row_ranges(weight: Tensor, form: WeightFormat) -> Iterator[slice]:
    """Whole panels, as many as are converted at once."""
    outputs, inputs = weight.shape
    at_once = _CODES_AT_ONCE if form.is_quantized and _is_stored(weight) else _WEIGHTS_AT_ONCE
    step = max(at_once // (inputs * 4 * PANEL), 1) * 4 * PANEL
    return (slice(start, start + step) for start in range(0, outputs, step))


def _floats(rows: Tensor, device: torch.device) -> Tensor:
    return (rows.dequantize() if isinstance(rows, QuantizedTensor) else rows).to(device)


def _float_pieces(given: Iterable[PlacedRows], form: WeightFormat, device: torch.device) -> Iterator[PlacedRows]:
    """A matrix that a kernel can read as it lies is one piece."""
    readable = FLOAT_TYPES.values() if form.is_quantized else [form.dtype]
    for places, weight in given:
        is_ready = type(weight) is Tensor and weight.dtype in readable and weight.device == device
        for span in [slice(None)] if is_ready and weight.is_contiguous() else _row_ranges(weight, form):
            yield places[span], _floats(weight[span], device)


def _quantized_pieces(
    given: Iterable[PlacedRows], form: WeightFormat, device: torch.device
) -> Iterator[tuple[Tensor, QuantizedRows]]:
    """Rows, each piece with its places. Stored codes stay as they are, and floats are rounded on the device."""
    for places, weight in given:
        stored = weight if isinstance(weight, QuantizedTensor) and weight.has_codes else None
        for span in _row_ranges(weight, form):
            if stored is None:
                yield places[span], quantize(_floats(weight[span], device), form)
                continue
            for picked, rows in stored.read_rows(span.start, span.stop):
                if stored.input_dim != 1 or rows.format != form:
                    raise ValueError(f"{weight} cannot be packed as {form}, which would round it again")
                yield places[span][picked], rows


def _write_for_cpu(panels: Tensor, placed: PlacedRows, form: WeightFormat, is_padding: Tensor) -> None:
    """Clears `is_padding` for the rows that it writes. A stored matrix may have padding of its own."""
    if form.is_quantized and _is_stored(placed[1]):
        for places, codes in _quantized_pieces([placed], form, panels.device):
            fill_panels(panels, places, codes)
            is_padding[places] = False
        return
    for places, rows in _float_pieces([placed], form, panels.device):
        if form.is_quantized:
            round_into_panels(panels, rows if rows.dtype in FLOAT_TYPES.values() else rows.float(), places, str(form))
        else:
            _fill_floats(panels, places, rows)
        is_padding[places] = False


def _fill_for_cpu(panels: Tensor, given: Iterable[PlacedRows], form: WeightFormat, kept: Tensor | None) -> None:
    is_padding = torch.ones(len(panels) * PANEL, dtype=torch.bool)
    if kept is not None:
        is_padding[: len(kept)] = ~kept
    for placed in given:
        _write_for_cpu(panels, placed, form, is_padding)
    if not (count := len(places := is_padding.nonzero()[:, 0])):
        return
    if form.is_quantized:
        fill_panels(panels, places, _padding_rows(count, panels.shape[1], form))
    else:
        _fill_floats(panels, places, torch.zeros(count, 1))


def _fill_for_gpu(packed: Tensor, given: Iterable[PlacedRows], form: WeightFormat, kept: Tensor | None) -> None:
    if kept is None:
        packed.view(torch.uint8).zero_()
    if form.is_quantized:
        gpu_packing.fill_rows(packed, form, _quantized_pieces(given, form, packed.device))
        return
    for places, rows in _float_pieces(given, form, packed.device):
        packed[places.to(packed.device), : rows.shape[1]] = rows.to(packed.dtype)


def fill(
    packed: Tensor,
    given: Iterable[PlacedRows],
    weight_format: WeightFormat | str,
    capability: int = 0,
    kept: Tensor | None = None,
) -> None:
    """Writes rows into a packed matrix. The outputs that `kept` marks stay as they are, and the others are padding.

    Floats are converted or rounded to the format, and codes are kept as they are.
    """
    (_fill_for_gpu if capability else _fill_for_cpu)(packed, given, WeightFormat.of(weight_format), kept)


def pack(
    weight: Tensor, weight_format: WeightFormat | str, capability: int = 0, *, out: Tensor | None = None
) -> Tensor:
    """Packs `[outputs, inputs]`, for a CPU, or for a GPU of this compute capability."""
    outputs, inputs = weight.shape
    if out is None:
        out = _allocated(outputs, inputs, WeightFormat.of(weight_format), capability, weight.device)
    if not weight.is_meta:
        fill(out, [(torch.arange(outputs, device="cpu"), weight.detach())], weight_format, capability)
    return out


def unpack(packed: Tensor, weight_format: WeightFormat | str, outputs: int, inputs: int) -> Tensor:
    """The float32 `[outputs, inputs]` matrix that panels stand for."""
    if (form := WeightFormat.of(weight_format)).is_quantized:
        return read_panels(packed, form).dequantize()[:outputs, :inputs]
    values = packed.float().unflatten(2, (-1, PANEL, 2 if packed.dtype == torch.bfloat16 else 1))
    return values.permute(0, 3, 1, 2, 4).flatten(2).flatten(0, 1)[:outputs, :inputs]


def rounded(rows: Tensor, weight_format: WeightFormat) -> QuantizedRows:
    """As `quantize`, for rows on the host, where the way through panels is the faster one."""
    padded = read_panels(pack(rows, weight_format), weight_format)
    fields = {name: field[: len(rows)] for name, field in padded.fields.items()}
    return QuantizedRows(weight_format, padded.codes[: len(rows)], fields)


def interleave(gate: Tensor, up: Tensor) -> Tensor:
    """Alternates the panels of two matrices, so that a gated output is finished within one pair of panels."""
    rows = -(-gate.shape[0] // PANEL) * PANEL
    if gate.is_meta:  # Stacking on the meta device would import torch's compiler, which takes a second.
        return gate.new_empty(2 * rows, gate.shape[1])
    halves = [_padded(half, rows, half.shape[1]).unflatten(0, (-1, PANEL)) for half in (gate, up)]
    return torch.stack(halves, dim=1).flatten(0, 2)


def interleaved_places(outputs: int) -> tuple[Tensor, Tensor]:
    """Where `interleave` puts the rows of each matrix."""
    rows = torch.arange(outputs)
    gate = rows + rows // PANEL * PANEL
    return gate, gate + PANEL


def stack_experts(weights: Tensor) -> Tensor:
    """Joins `[experts, outputs, inputs]` into one matrix, in which each expert starts a pair of panels."""
    experts, outputs, inputs = weights.shape
    padding = -outputs % (2 * PANEL)
    if weights.is_meta:
        return weights.new_empty(experts * (outputs + padding), inputs)
    return (functional.pad(weights, (0, 0, 0, padding)) if padding else weights).reshape(-1, inputs)
