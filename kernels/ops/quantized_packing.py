"""The packed layout of a quantised matrix, on a CPU and on a GPU: `[panels, blocks, bytes]`.

A block starts with its format's `scale_fields` in turn, each `[values, 16 outputs]`. Then come its chunks of 32 inputs.
A chunk is lines of `[16 outputs, 4 bytes]`, as many as a code has bits. Quad q is the inputs from 4q to 4q + 3:

- With 8 bits, line q holds quad q.
- With fewer, line q % 4 holds its low four bits, in the high nibbles from quad 4 on.
- Its fifth bits are bit q of line 4. Or its fifth and sixth are pair q % 4 of line 4 + q // 4.
"""

import torch
from torch import Tensor

from autodeploy.kernels.quantized_rows import QuantizedRows
from autodeploy.kernels.weight_format import CHUNK, SCALE_TYPES, WeightFormat

PANEL = 16
_EACH_BYTE = 0x01010101


def field_starts(weight_format: WeightFormat) -> dict[str, int]:
    """Where in a block each of its fields starts, and under "codes" its first chunk, in bytes."""
    starts = {}
    position = 0
    for name, (kind, count) in weight_format.scale_fields.items():
        starts[name] = position
        position += count * PANEL * SCALE_TYPES[kind].itemsize
    return starts | {"codes": position}


def block_bytes(weight_format: WeightFormat) -> int:
    return field_starts(weight_format)["codes"] + weight_format.block * PANEL * weight_format.bits // 8


def _fields_in(panels: Tensor, weight_format: WeightFormat) -> dict[str, Tensor]:
    """Views of each field, as `[panels, 16 outputs, blocks, values]`."""
    starts = field_starts(weight_format)
    views = {}
    for name, (kind, count) in weight_format.scale_fields.items():
        dtype = SCALE_TYPES[kind]
        field = panels.narrow(2, starts[name], count * PANEL * dtype.itemsize).view(dtype)
        views[name] = field.unflatten(2, (count, PANEL)).permute(0, 3, 1, 2)
    return views


def _lines_in(panels: Tensor, weight_format: WeightFormat) -> Tensor:
    """A view of the codes, as `[panels, blocks, chunks, lines, 16 outputs]` words."""
    words = panels[..., field_starts(weight_format)["codes"] :].view(torch.int32)
    return words.unflatten(2, (-1, weight_format.bits, PANEL))


def _high_bits(bits: int, quad: int) -> tuple[int, int, int]:
    """The line, the shift and the mask of the bits of a quad's codes beyond the fourth."""
    line, shift = divmod(quad * (bits - 4), 8)
    return 4 + line, shift, (2 ** (bits - 4) - 1) * _EACH_BYTE


def fill_panels(panels: Tensor, rows: QuantizedRows) -> None:
    """There must be 16 rows for each panel."""
    bits = rows.format.bits
    for name, view in _fields_in(panels, rows.format).items():
        view.copy_(rows.fields[name].reshape(view.shape))
    lines = _lines_in(panels, rows.format)
    count, blocks, chunks, *_ = lines.shape
    quads = rows.codes.contiguous().view(torch.int32).view(count, PANEL, blocks, chunks, CHUNK // 4).movedim(1, -1)
    if bits == 8:
        lines.copy_(quads)
        return
    quads = quads.contiguous()
    nibbles = quads if bits == 4 else quads & 15 * _EACH_BYTE
    torch.add(nibbles[..., :4, :], nibbles[..., 4:, :], alpha=16, out=lines[..., :4, :])
    lines[..., 4:, :] = 0
    for quad in range(8 if bits > 4 else 0):
        line, shift, mask = _high_bits(bits, quad)
        lines[..., line, :] |= (quads[..., quad, :] >> 4 & mask) << shift


def read_panels(panels: Tensor, weight_format: WeightFormat) -> QuantizedRows:
    """The inverse of `fill_panels`."""
    bits = weight_format.bits
    quads = lines = _lines_in(panels, weight_format)
    if bits < 8:
        quads = torch.cat([lines[..., :4, :], lines[..., :4, :] >> 4], dim=-2) & 15 * _EACH_BYTE
    for quad in range(8 if 4 < bits < 8 else 0):
        line, shift, mask = _high_bits(bits, quad)
        quads[..., quad, :] |= (lines[..., line, :] >> shift & mask) << 4
    codes = quads.movedim(-1, 1).contiguous().view(len(panels) * PANEL, -1).view(torch.uint8)
    fields = {name: view.flatten(2).flatten(0, 1) for name, view in _fields_in(panels, weight_format).items()}
    return QuantizedRows(weight_format, codes, fields)
