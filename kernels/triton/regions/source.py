"""Shares a region's outputs among programs, and puts their lines together as one Triton function."""

import hashlib
import linecache
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import triton
import triton.language as tl
from autodeploy.kernels.ops.operand import Operand
from autodeploy.kernels.ops.region import MOST_LANES, Region
from autodeploy.kernels.triton import pointwise
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.launch import cdiv
from autodeploy.kernels.triton.parts import load_sum
from autodeploy.kernels.triton.regions import functions
from autodeploy.kernels.triton.regions.indices import divisors
from autodeploy.kernels.triton.regions.primitives import Vector, outputs_of
from autodeploy.kernels.triton.regions.writer import Writer
from autodeploy.kernels.triton.rounding import store_row

_USUAL_TILES = 1024, 2048, 4096, 8192, MOST_LANES  # Columns, in the order of preference.
_SMALL_TILES = 256, 64, 16, 4, 1
_MOST_REPEATED_WORK = 1.2
_LANES_OF_A_WARP = 256
_LANES_OF_A_RANKING_WARP = 512  # Each rank takes two reductions, which need no barrier within one warp.
_MOST_WARPS = 16

_CALLED = (
    *(wait_for_inputs, load_sum, store_row, pointwise.apply, pointwise.combine, functions.from_bits),
    *(functions.group_sums, functions.group_peaks, functions.group_ranking, functions.repeated, functions.gathered),
    *(functions.as_index, functions.scattered),
)


class Source(NamedTuple):
    """The function takes the outputs, the inputs, any `tables`, the outputs' strides and the inputs' `Parts`."""

    text: str
    widths: list[int]  # Of the outputs.
    tables: np.ndarray
    programs: int  # For each row.
    warps: int


def compiled(text: str) -> Any:
    """The text's one function, for Triton. That reads a function's source from `linecache`, as tracebacks do."""
    filename = f"<autodeploy kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    scope = {function.__name__: function for function in _CALLED} | {"tl": tl, "__name__": __package__}
    defined: dict[str, Any] = {}
    exec(compile(text, filename, "exec"), scope, defined)
    return triton.jit(*defined.values())


def _tile(width: int, most: int) -> int:
    """One that divides the width is likelier to hold whole heads."""
    even = next(divisor for divisor in divisors(width) if divisor <= most)
    return even if even == width or 2 * even > most else most


def _write(outputs: Mapping[int, Vector], operands: Sequence[Operand], earlier: Sequence[Writer]) -> Writer:
    """With the smallest tile that makes programs repeat little of each other's work, as they would a norm's sum."""
    width = next(iter(outputs.values())).width

    def by_tiles(*sizes: int) -> list[Writer]:
        first_entry = sum(len(table) for writer in earlier for table in writer.tables)
        tiles = dict.fromkeys(_tile(width, most) for most in sizes)
        writers = [Writer(width, tile, f"v{len(earlier)}_", first_entry) for tile in tiles]
        for writer in writers:
            for number, vector in outputs.items():
                writer.store(vector, number, operands[number])
        return writers

    if any(operands[number].is_fp8 for number in outputs):
        return by_tiles(width)[0]
    writers = by_tiles(*_USUAL_TILES)
    widest = writers[0].widest
    for size in _SMALL_TILES:  # They help a narrow result of many groups, but not where each needs the whole row.
        if widest <= MOST_LANES:
            break
        writers += by_tiles(size)
        if writers[-1].widest == widest and size < width:
            break
        widest = writers[-1].widest
    most_lanes = max(min(writer.widest for writer in writers), MOST_LANES)
    fitting = [writer for writer in writers if writer.widest <= most_lanes]
    least_work = min(writer.work for writer in fitting)
    return next(writer for writer in fitting if writer.work <= _MOST_REPEATED_WORK * least_work)


def source_of(region: Region, operands: Sequence[Operand]) -> Source:
    """Outputs of one width share their programs. Each output is rounded to its one of `operands`."""
    vectors = outputs_of(region)
    by_width: dict[int, dict[int, Vector]] = defaultdict(dict)
    for number, vector in enumerate(vectors):
        by_width[vector.width][number] = vector
    writers: list[Writer] = []
    for outputs in by_width.values():
        writers.append(_write(outputs, operands, writers))

    outs, ins = (
        [f"{name}{number}" for number in range(len(tensors))]
        for name, tensors in (("out", vectors), ("in", region.inputs))
    )
    constants = [f"{name.upper()}: tl.constexpr" for name in outs + ins]
    lines = ["wait_for_inputs()", "row, program = tl.program_id(0).to(tl.int64), tl.program_id(1)"]
    programs = 0
    for writer in writers:
        lines.append(f"{'elif' if programs else 'if'} program < {programs + writer.tiles}:")
        lines += [f"    {line}" for line in (f"tile = program - {programs}", *writer.lines)]
        programs += writer.tiles
    text = "\n    ".join([f"def region({', '.join([*outs, *ins, 'tables', *constants])}):", *lines]) + "\n"
    tables = np.concatenate([np.zeros(0, np.int64), *(table for writer in writers for table in writer.tables)])
    lanes_of_a_warp = _LANES_OF_A_RANKING_WARP if any(writer.has_ranking for writer in writers) else _LANES_OF_A_WARP
    warps = min(cdiv(max(writer.widest for writer in writers), lanes_of_a_warp), _MOST_WARPS)
    return Source(text, [vector.width for vector in vectors], tables.astype(np.int32), programs, warps)
