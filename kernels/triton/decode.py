"""Reads the codes and scales of quantised panels, as `kernels/ops/quantized_packing.py` lays them out."""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl
from autodeploy.kernels.ops import quantized_packing
from autodeploy.kernels.triton.launch import Value
from autodeploy.kernels.weight_format import CHUNK, CODEBOOKS, WeightFormat
from triton.language import constexpr

PANEL = constexpr(quantized_packing.PANEL)
_CHUNK = constexpr(CHUNK)
PIECE = constexpr(CHUNK // 2)  # The inputs that are decoded at once. They share their scales.
_CODEBOOKS = {name: tuple(map(float, values)) for name, values in CODEBOOKS.items()}
_IQ4, _NF4 = constexpr(_CODEBOOKS["iq4"]), constexpr(_CODEBOOKS["nf4"])


@dataclass(frozen=True)
class Layout:
    """A quantised format, as a kernel's constant. A field is where it starts in a block, or -1 if there is none."""

    codes: str
    bits: int
    zero: int
    group: int
    block: int
    block_bytes: int
    divides: bool
    scale_type: str
    offset_type: str
    block_scale_type: str
    chunks: int
    scales: int
    offsets: int
    zero_points: int
    block_scales: int
    block_offsets: int

    def __repr__(self) -> str:
        """Triton names functions after their constants."""
        return "_".join(str(value).replace("-", "n") for value in vars(self).values())


@functools.cache
def layout_of(weight_format: str) -> Layout | None:
    """`None` for floats."""
    if not (form := WeightFormat.of(weight_format)).is_quantized:
        return None
    starts = quantized_packing.field_starts(form)
    sizes = form.bits, form.zero, form.group, form.block, quantized_packing.block_bytes(form)
    fields = "codes", "scales", "offsets", "zero_points", "block_scales", "block_offsets"
    types = form.scale, form.offset, form.block_scale
    return Layout(form.codes, *sizes, form.divides, *types, *(starts.get(name, -1) for name in fields))


@triton.jit
def _from_e4m3(codes: Value) -> Value:
    as_half = ((codes & 127) << 7) | ((codes & 128) << 8)
    return as_half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _look_up(codes: Value, CODEBOOK: constexpr) -> Value:
    values = tl.zeros(codes.shape, tl.float32)
    for code in tl.static_range(16):
        values = tl.where(codes == code, CODEBOOK[code], values)
    return values


@triton.jit
def _field(starts: Value, lanes: Value, group: Value, TYPE: constexpr) -> Value:
    """Triton fetches only whole words ahead, so each value is shifted out of one."""
    BYTES: constexpr = 4 if TYPE == "float32" else 2 if TYPE == "float16" or TYPE == "bfloat16" else 1
    words = tl.load((starts + group * PANEL * BYTES).to(tl.pointer_type(tl.uint32)) + lanes * BYTES // 4)
    bits = words >> (lanes * BYTES % 4 * 8).to(tl.uint32)
    if TYPE == "float32":
        values = bits.to(tl.float32, bitcast=True)
    elif TYPE == "float16":
        values = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    elif TYPE == "bfloat16":
        values = (bits << 16).to(tl.float32, bitcast=True)
    elif TYPE == "int8":
        values = bits.to(tl.int8).to(tl.float32)
    elif TYPE == "e4m3":
        values = _from_e4m3(bits)
    elif TYPE == "e8m0":
        values = tl.where(bits & 255 == 0, 1 << 22, (bits & 255) << 23).to(tl.float32, bitcast=True)
    else:
        values = (bits & 255).to(tl.float32)
    return values


@triton.jit
def _blocks(weight: Value, outputs: Value, start: Value, INPUTS: constexpr, LAYOUT: constexpr) -> Value:
    PANEL_BYTES: constexpr = (INPUTS + LAYOUT.block - 1) // LAYOUT.block * LAYOUT.block_bytes
    return weight + (outputs // PANEL).to(tl.int64) * PANEL_BYTES + start // LAYOUT.block * LAYOUT.block_bytes


@triton.jit
def _bytes(chunks: Value, lines: Value) -> Value:
    """For each output and each input of a piece, the byte of that input's line."""
    offsets = lines * (4 * PANEL) + tl.arange(0, PIECE)[None, :] % 4
    offsets = tl.max_contiguous(tl.multiple_of(offsets, (1, 4)), (1, 4))
    return tl.load(chunks.to(tl.pointer_type(tl.uint8))[:, None] + offsets).to(tl.uint16)


@triton.jit
def _codes(chunks: Value, HALF: constexpr, BITS: constexpr) -> Value:
    quads = tl.arange(0, PIECE)[None, :] // 4
    if BITS == 8:
        codes = _bytes(chunks, quads + 4 * HALF)
    else:
        codes = (_bytes(chunks, quads) >> 4 * HALF) & 15
        if BITS > 4:
            place = (quads + 4 * HALF) * (BITS - 4)
            high = _bytes(chunks, quads * 0 + 4 + HALF * (BITS - 5)) >> (place % 8).to(tl.uint16)
            codes |= (high & 2 ** (BITS - 4) - 1) << 4
    return codes


@triton.jit
def _raised(codes: Value, BITS: constexpr) -> Value:
    """The integers plus a power of two from which on floats have steps of 1. That is quicker than converting them."""
    if BITS == 8:
        values = (codes.to(tl.int32) + 0x4B000000).to(tl.float32, bitcast=True)
    else:
        values = (codes.to(tl.uint16) + 0x4300).to(tl.bfloat16, bitcast=True)
    return values


@triton.jit
def decode_values(
    weight: Value, outputs: Value, start: Value, HALF: constexpr, INPUTS: constexpr, LAYOUT: constexpr
) -> Value:
    """`[outputs, PIECE]` values before their scales: one half of the chunk at the input `start`.

    Bfloat16 holds them exactly, except for NF4's. Where each value follows from loads and constants alone, Triton
    decodes it in the register from which the tensor cores read it, and otherwise goes through shared memory.
    """
    blocks = _blocks(weight, outputs, start, INPUTS, LAYOUT)
    lanes = outputs % PANEL
    within = start % LAYOUT.block
    codes = _codes(blocks + LAYOUT.chunks + within // _CHUNK * (LAYOUT.bits * 4 * PANEL) + lanes * 4, HALF, LAYOUT.bits)
    if LAYOUT.codes == "iq4":
        values = _look_up(codes, _IQ4)
    elif LAYOUT.codes == "nf4":
        values = _look_up(codes, _NF4)
    elif LAYOUT.codes == "e2m1":
        values = _from_e4m3(((codes & 7) << 2) | ((codes & 8) << 4)) * 64.0
    elif LAYOUT.codes == "e4m3":
        values = _from_e4m3(codes)
    elif LAYOUT.zero_points >= 0:
        group = (within + HALF * PIECE * (LAYOUT.group == PIECE)) // LAYOUT.group
        zeros = tl.load(blocks + LAYOUT.zero_points + group * PANEL + lanes).to(tl.uint8)
        values = _raised(codes, LAYOUT.bits) - _raised(zeros, LAYOUT.bits)[:, None]
    else:
        values = _raised(codes, LAYOUT.bits) - (LAYOUT.zero + (2.0**23 if LAYOUT.bits == 8 else 2.0**7))
    return values


@triton.jit
def decode_scales(weight: Value, outputs: Value, start: Value, INPUTS: constexpr, LAYOUT: constexpr) -> Value:
    """Each output's scale and offset at the input `start`."""
    blocks = _blocks(weight, outputs, start, INPUTS, LAYOUT)
    lanes = outputs % PANEL
    group = start % LAYOUT.block // LAYOUT.group
    # Triton passes a string on only as a constexpr.
    scales = _field(blocks + LAYOUT.scales, lanes, group, constexpr(LAYOUT.scale_type))
    if LAYOUT.block_scales >= 0:
        block_scales = _field(blocks + LAYOUT.block_scales, lanes, 0, constexpr(LAYOUT.block_scale_type))
        scales = tl.div_rn(scales, block_scales) if LAYOUT.divides else scales * block_scales
    offsets = tl.zeros(scales.shape, tl.float32)
    if LAYOUT.offsets >= 0:
        offsets = _field(blocks + LAYOUT.offsets, lanes, group, constexpr(LAYOUT.offset_type))
    if LAYOUT.block_offsets >= 0:
        offsets *= _field(blocks + LAYOUT.block_offsets, lanes, 0, constexpr(LAYOUT.block_scale_type))
    return scales, offsets
