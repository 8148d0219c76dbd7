"""Spells a region's ops with a few kinds of vector, each of which stands for one row's values."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from autodeploy.kernels import ops
from autodeploy.kernels.ops.region import NARROW, Filled, Region, Result, Starts

NOWHERE = -1
"""In place of a column, where nothing is read, and the value may be anything."""


@dataclass(frozen=True, eq=False)
class Vector:
    width: int


@dataclass(frozen=True, eq=False)
class Loaded(Vector):
    """One of the region's inputs."""

    number: int
    is_shared: bool  # By all rows.


@dataclass(frozen=True, eq=False)
class Literal(Vector):
    value: float


@dataclass(frozen=True, eq=False)
class Flags(Vector):
    """Constant truth values."""

    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Mapped(Vector):
    """A function of each element. Its `kind` is "where", or one that `pointwise.apply` or `combine` takes."""

    kind: str
    sources: tuple[Vector, ...]


@dataclass(frozen=True, eq=False)
class Taken(Vector):
    source: Vector
    columns: np.ndarray


@dataclass(frozen=True, eq=False)
class Reduced(Vector):
    """See `ops.reduce_columns`."""

    source: Vector
    count: int
    inner: int
    kind: str


@dataclass(frozen=True, eq=False)
class Ranked(Vector):
    """See `ops.top_columns`."""

    source: Vector
    group: int
    count: int


@dataclass(frozen=True, eq=False)
class Picked(Vector):
    """Runs of `length` columns, which start at the values of `runs` times `unit`."""

    source: Vector
    runs: Vector
    length: int
    unit: int


@dataclass(frozen=True, eq=False)
class Scattered(Vector):
    """See `ops.put_columns`."""

    source: Vector
    columns: Vector
    values: Vector
    accumulate: bool


def _mapped(kind: str, *sources: Vector | float) -> Vector:
    widths = {source.width for source in sources if isinstance(source, Vector)}
    if len(widths) > 1:
        raise ValueError(f"the operands of {kind} differ in width: {' and '.join(map(str, sorted(widths)))}")
    [width] = widths
    return Mapped(width, kind, tuple(x if isinstance(x, Vector) else Literal(width, x) for x in sources))


def _taken(source: Vector, columns: np.ndarray) -> Vector:
    if columns.max() >= source.width:
        raise ValueError(f"a row of {source.width} has no column {columns.max()}")
    return source if np.array_equal(columns, np.arange(source.width)) else Taken(len(columns), source, columns)


def _groups_in(x: Vector, size: int) -> int:
    if x.width % size:
        raise ValueError(f"a row of {x.width} cannot be cut into groups of {size}")
    return x.width // size


def _tiled(source: Vector, like: Vector) -> Vector:
    return _taken(source, np.tile(np.arange(source.width), _groups_in(like, source.width)))


def _spread(source: Vector, like: Vector) -> Vector:
    """Each value stands for all of its group."""
    return _taken(source, np.arange(source.width).repeat(like.width // source.width))


def _reduce(x: Vector, count: int, inner: int, kind: str) -> Vector:
    return Reduced(_groups_in(x, count * inner) * inner, x, count, inner, kind)


def _concat(a: Vector, b: Vector) -> Vector:
    columns = np.arange(a.width + b.width)
    is_first = columns < a.width
    first = _taken(a, np.where(is_first, columns, NOWHERE))
    second = _taken(b, np.where(is_first, NOWHERE, columns - a.width))
    return _mapped("where", Flags(len(columns), is_first), first, second)


def _pick(x: Vector, runs: Vector, length: int, unit: int) -> Vector:
    return Picked(runs.width * length, x, runs, length, unit)


def _take(x: Vector, starts: Vector | Starts, length: int) -> Vector:
    return _taken(x, starts.columns(length)) if isinstance(starts, Starts) else _pick(x, starts, length, 1)


def _norm(x: Vector, weight: Vector, bias: Vector | None, eps: float, *, centred: bool) -> Vector:
    def means(values: Vector) -> Vector:
        return _mapped("div", _reduce(values, weight.width, 1, "sum"), weight.width)

    if centred:
        x = _mapped("sub", x, _spread(means(x), x))
    scales = _mapped("div", 1, _mapped("sqrt", _mapped("add", means(_mapped("mul", x, x)), eps)))
    normed = _mapped("mul", _mapped("mul", x, _spread(scales, x)), _tiled(weight, x))
    return normed if bias is None else _mapped("add", normed, _tiled(bias, x))


def _add_norm(x: Vector, residual: Vector, *parameters: Any, centred: bool) -> tuple[Vector, Vector]:
    total = _mapped("add", x, residual)
    return _norm(total, *parameters, centred=centred), total


def _rope(x: Vector, cos: Vector, sin: Vector) -> Vector:
    """It has the bits of `rotation.rotated`."""
    columns, half = np.arange(x.width), cos.width // 2
    is_first_half = columns % cos.width < half
    partners = _taken(x, np.where(is_first_half, columns + half, columns - half))
    turned = _mapped("where", Flags(x.width, is_first_half), _mapped("mul", partners, -1), partners)
    return _mapped("add", _mapped("mul", x, _tiled(cos, x)), _mapped("mul", turned, _tiled(sin, x)))


def _rope_angles(positions: Vector, frequencies: Vector, scale: float) -> tuple[Vector, Vector]:
    twice = _taken(frequencies, np.tile(np.arange(frequencies.width), 2))
    angles = _mapped("mul", _spread(positions, twice), twice)
    return _mapped("mul", _mapped("cos", angles), scale), _mapped("mul", _mapped("sin", angles), scale)


_SPELLINGS: dict[Any, Callable[..., Vector | tuple[Vector, ...]]] = {
    ops.activation: lambda x, kind: _mapped(kind, x),
    ops.unary: lambda x, kind: _mapped(kind, x),
    ops.binary: lambda a, b, kind: _mapped(kind, a, b),
    ops.add: functools.partial(_mapped, "add"),
    ops.mul: functools.partial(_mapped, "mul"),
    ops.where: functools.partial(_mapped, "where"),
    NARROW: lambda x, dim, start, length: _taken(x, start + np.arange(length)),
    ops.take_columns: _take,
    ops.concat: _concat,
    ops.pick_columns: lambda x, runs, length: _pick(x, runs, length, length),
    ops.put_columns: lambda x, *rest: Scattered(x.width, x, *rest),
    ops.top_columns: lambda x, group, count: Ranked(_groups_in(x, group) * count, x, group, count),
    ops.reduce_columns: _reduce,
    ops.as_floats: lambda ids: ids,
    ops.rms_norm: functools.partial(_norm, centred=False),
    ops.layer_norm: functools.partial(_norm, centred=True),
    ops.add_rms_norm: functools.partial(_add_norm, centred=False),
    ops.add_layer_norm: functools.partial(_add_norm, centred=True),
    ops.rope: _rope,
    ops.rope_angles: _rope_angles,
}


def outputs_of(region: Region) -> list[Vector]:
    results: list[Vector] = [Loaded(x.width, number, x.is_vector) for number, x in enumerate(region.inputs)]

    def spelt(arg: Any) -> Any:
        match arg:
            case Result(number):
                return results[number]
            case Filled(width, text):
                return Literal(width, float(text))
        return arg

    for member in region.members:
        result = _SPELLINGS[member.op](*map(spelt, member.args))
        results += result if isinstance(result, tuple) else [result]
    return list(map(spelt, region.outputs))
