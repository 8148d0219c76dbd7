"""The packed layout of a quantised matrix on a CPU: `[panels, blocks, bytes]`.

A block starts with its format's `scale_fields` in turn, each `[values, 16 outputs]`. Then come its chunks of 32 inputs.
A chunk is lines of `[16 outputs, 4 bytes]`, as many as a code has bits. Quad q is the inputs from 4q to 4q + 3:

- With 8 bits, line q holds quad q.
- With fewer, line q % 4 holds its low four bits, in the high nibbles from quad 4 on.
- Its fifth bits are bit q of line 4. Or its fifth and sixth are pair q % 4 of line 4 + q // 4.
"""

import torch
from torch import Tensor

from autodeploy.kernels.ops.registry import define, nothing
from autodeploy.kernels.quantized_rows import QuantizedRows, quantize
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


@define(nothing, writes=("codes",))
def split_bit_fields(codes: Tensor, blocks: Tensor, start: int, bits: int, run: int, shift: int) -> None:
    """Takes apart the bytes from `start` in each block. Both tensors are `[rows, blocks, bytes]`.

    A run of bytes holds its first `run` fields in its lowest bits, and so on upwards. Each field replaces the bits of
    its code from `shift` up.
    """
    runs = blocks.narrow(2, start, codes.shape[2] * bits // 8).view(torch.uint8).unflatten(2, (-1, run))
    fields = torch.stack([runs >> low & 2**bits - 1 for low in range(0, 8, bits)], dim=3).flatten(2)
    codes.copy_(codes.view(torch.uint8) & 2**shift - 1 | fields << shift)


def _narrowed(codes: Tensor, bits: int) -> Tensor:
    """From a byte for each code to each chunk's lines."""
    quads = codes.view(torch.int32).unflatten(2, (-1, CHUNK // 4))
    nibbles = quads & 15 * _EACH_BYTE
    lines = torch.cat([nibbles[..., :4] | nibbles[..., 4:] << 4, torch.zeros_like(quads[..., : bits - 4])], dim=3)
    for quad in range(8 if bits > 4 else 0):
        line, shift, mask = _high_bits(bits, quad)
        lines[..., line] |= (quads[..., quad] >> 4 & mask) << shift
    return lines.flatten(2).view(torch.int8)


@define(nothing, writes=("panels",))
def fill_lanes(panels: Tensor, rows: Tensor, places: Tensor, start: int, value_bytes: int, bits: int) -> None:
    """Writes `[rows, blocks, bytes]` to the outputs `places`, from the byte `start` of each block on.

    The 16 outputs' values take turns. With fewer than 8 `bits`, the bytes are codes, which are narrowed to that.
    """
    values = (rows if bits == 8 else _narrowed(rows, bits)).unflatten(2, (-1, value_bytes))
    field = panels.narrow(2, start, values.shape[2] * PANEL * value_bytes).unflatten(2, (-1, PANEL, value_bytes))
    field[places // PANEL, :, :, places % PANEL] = values


def fill_panels(panels: Tensor, places: Tensor, rows: QuantizedRows) -> None:
    """Writes each of the rows to its place among the outputs of `panels`, which are on the host."""
    starts = field_starts(rows.format)

    def in_blocks(matrix: Tensor) -> Tensor:
        return matrix.cpu().contiguous().flatten().view(torch.int8).view(len(places), panels.shape[1], -1)

    for name, (kind, _) in rows.format.scale_fields.items():
        dtype = SCALE_TYPES[kind]
        fill_lanes(panels, in_blocks(rows.fields[name].to(dtype)), places, starts[name], dtype.itemsize, 8)
    fill_lanes(panels, in_blocks(rows.codes), places, starts["codes"], 4, rows.format.bits)


@define(nothing, writes=("panels",))
def round_into_panels(panels: Tensor, rows: Tensor, places: Tensor, weight_format: str) -> None:
    """Rounds rows of floats to one of `QUANTIZATIONS`, and writes them to the outputs `places`."""
    fill_panels(panels, places, quantize(rows, WeightFormat.of(weight_format)))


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
