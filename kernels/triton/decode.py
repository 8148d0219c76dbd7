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
_CODEBOOKS = {name: tuple(map(float, values)) for name, values in CODEBOOKS.items()}
_IQ4, _NF4 = constexpr(_CODEBOOKS["iq4"]), constexpr(_CODEBOOKS["nf4"])


@dataclass(frozen=True)
class Layout:
    """A quantised format, as a kernel's constant. A field is where it starts in a block, or -1 if there is none."""

    codes: str
    bits: int
    zero: int
    group: int
    run: int  # The inputs that are decoded at once. They share their scales.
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
    sizes = form.bits, form.zero, form.group, min(form.group, CHUNK), form.block, quantized_packing.block_bytes(form)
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
def _field(starts: Value, index: Value, TYPE: constexpr) -> Value:
    if TYPE == "float32":
        values = tl.load(starts.to(tl.pointer_type(tl.float32)) + index)
    elif TYPE == "float16":
        values = tl.load(starts.to(tl.pointer_type(tl.float16)) + index).to(tl.float32)
    elif TYPE == "bfloat16":
        values = tl.load(starts.to(tl.pointer_type(tl.bfloat16)) + index).to(tl.float32)
    elif TYPE == "int8":
        values = tl.load(starts + index).to(tl.float32)
    else:
        unsigned = tl.load(starts + index).to(tl.int32) & 255
        if TYPE == "e4m3":
            values = _from_e4m3(unsigned)
        elif TYPE == "e8m0":
            values = tl.where(unsigned == 0, 1 << 22, unsigned << 23).to(tl.float32, bitcast=True)
        else:
            values = unsigned.to(tl.float32)
    return values


@triton.jit
def _codes(blocks: Value, lanes: Value, within: Value, LAYOUT: constexpr) -> Value:
    lines = (blocks + LAYOUT.chunks).to(tl.pointer_type(tl.int32)) + within // _CHUNK * LAYOUT.bits * PANEL + lanes
    quads = (within % _CHUNK // 4 + tl.arange(0, LAYOUT.run // 4))[None, :]
    if LAYOUT.bits == 8:
        words = tl.load(lines[:, None] + quads * PANEL)
    else:
        words = (tl.load(lines[:, None] + quads % 4 * PANEL) >> quads // 4 * 4) & 0x0F0F0F0F
        if LAYOUT.bits > 4:
            place = quads * (LAYOUT.bits - 4)
            high = tl.load(lines[:, None] + (4 + place // 8) * PANEL) >> place % 8
            words |= (high & (2 ** (LAYOUT.bits - 4) - 1) * 0x01010101) << 4
    codes = (words[:, :, None] >> 8 * tl.arange(0, 4)[None, None, :]) & 255
    return tl.reshape(codes, (lanes.shape[0], LAYOUT.run))


@triton.jit
def decode_run(weight: Value, outputs: Value, start: Value, INPUTS: constexpr, LAYOUT: constexpr) -> Value:
    """The run of inputs from `start`: its values, `[outputs, run]`, and each output's scale and offset."""
    PANEL_BYTES: constexpr = (INPUTS + LAYOUT.block - 1) // LAYOUT.block * LAYOUT.block_bytes
    blocks = weight + (outputs // PANEL).to(tl.int64) * PANEL_BYTES + start // LAYOUT.block * LAYOUT.block_bytes
    lanes = outputs % PANEL
    within = start % LAYOUT.block
    in_group = within // LAYOUT.group * PANEL + lanes

    codes = _codes(blocks, lanes, within, LAYOUT)
    if LAYOUT.codes == "iq4":
        values = _look_up(codes, _IQ4)
    elif LAYOUT.codes == "nf4":
        values = _look_up(codes, _NF4)
    elif LAYOUT.codes == "e2m1":
        values = _from_e4m3(((codes & 7) << 2) | ((codes & 8) << 4)) * 64.0
    elif LAYOUT.codes == "e4m3":
        values = _from_e4m3(codes)
    else:
        values = (codes - LAYOUT.zero).to(tl.float32)
    if LAYOUT.zero_points >= 0:
        values -= _field(blocks + LAYOUT.zero_points, in_group, "uint8")[:, None]

    # Triton passes a string on only as a constexpr.
    scales = _field(blocks + LAYOUT.scales, in_group, constexpr(LAYOUT.scale_type))
    if LAYOUT.block_scales >= 0:
        block_scales = _field(blocks + LAYOUT.block_scales, lanes, constexpr(LAYOUT.block_scale_type))
        scales = tl.div_rn(scales, block_scales) if LAYOUT.divides else scales * block_scales
    offsets = tl.zeros(scales.shape, tl.float32)
    if LAYOUT.offsets >= 0:
        offsets = _field(blocks + LAYOUT.offsets, in_group, constexpr(LAYOUT.offset_type))
    if LAYOUT.block_offsets >= 0:
        offsets *= _field(blocks + LAYOUT.block_offsets, lanes, constexpr(LAYOUT.block_scale_type))
    return values, scales, offsets
