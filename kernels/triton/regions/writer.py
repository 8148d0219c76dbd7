"""Writes the lines of Triton that compute some outputs of one width, a tile of columns for each program.

A vector is asked for at an array of columns, and asks its sources in turn. So any chain of rearrangements only changes
which columns are loaded in the end, and whatever is asked for twice is written once. A result that many lanes read,
such as a norm's scale, is *held*: computed for the range of columns that a tile needs, and then fetched from there.
"""

from typing import NamedTuple

import numpy as np

from autodeploy.kernels.ops.operand import Operand
from autodeploy.kernels.ops.region import is_unrolled
from autodeploy.kernels.triton.launch import cdiv, lanes
from autodeploy.kernels.triton.regions import indices
from autodeploy.kernels.triton.regions.primitives import (
    NOWHERE,
    Flags,
    Literal,
    Loaded,
    Mapped,
    Picked,
    Ranked,
    Reduced,
    Scattered,
    Taken,
    Vector,
)

_NARROW = 256  # Holding a vector of up to this width is cheaper than computing it for each arrangement.
_MANY_READERS = 8  # And so is holding one of any width, if each value has so many.


class Layout(NamedTuple):
    """Each tile has `groups` runs of `size` places, both padded to powers of two. All tiles have `total` places."""

    groups: int
    size: int
    total: int

    @classmethod
    def of(cls, groups: int, size: int, total: int) -> "Layout":
        return cls(1, groups * size, total) if size == lanes(size, 1) else cls(groups, size, total)

    @property
    def places(self) -> int:
        return self.groups * self.size

    @property
    def lanes(self) -> int:
        return lanes(self.groups, 1) * lanes(self.size, 1)

    def lane_of_each_place(self) -> np.ndarray:
        group, within = np.divmod(np.arange(self.total) % self.places, self.size)
        return group * lanes(self.size, 1) + within


class Request(NamedTuple):
    """The column that is wanted at each place of a layout, or `NOWHERE`."""

    layout: Layout
    columns: np.ndarray

    @property
    def is_wanted(self) -> np.ndarray:
        return self.columns != NOWHERE

    def at(self, columns: np.ndarray) -> "Request":
        """The same places, at other columns."""
        return Request(self.layout, np.where(self.is_wanted, columns, NOWHERE))


def number_code(value: float) -> str:
    """By its bits, since Triton has no literal for -0.0 or NaN."""
    return f"from_bits({np.float32(value).view(np.int32)})"


def mapping_code(kind: str, operands: list[str]) -> str:
    """See `Mapped`."""
    if kind == "where":
        return "tl.where({} != 0, {}, {})".format(*operands)
    return f"{'apply' if len(operands) == 1 else 'combine'}({', '.join(operands)}, {kind!r})"


def _row_of(vector: Loaded) -> tuple[str, str]:
    """A pointer to this program's row, and the input's `Parts`."""
    pointer, parts = f"in{vector.number}", f"IN{vector.number}"
    return pointer if vector.is_shared else f"{pointer} + row * {parts}.row_stride", parts


def _is_computed(vector: Vector) -> bool:
    """Whether it is more than a rearrangement of inputs and constants."""
    if isinstance(vector, Taken):
        return _is_computed(vector.source)
    if isinstance(vector, Mapped) and isinstance(vector.sources[0], Flags):
        return any(map(_is_computed, vector.sources))
    return not isinstance(vector, Loaded | Literal | Flags)


class Writer:
    """Its lines use `row`, `tile`, `tables`, and for each input and output the names that `source.py` gives them."""

    def __init__(self, width: int, tile: int, prefix: str, first_entry: int) -> None:
        self.tiles = cdiv(width, tile)
        self.tables: list[np.ndarray] = []  # They follow each other from `first_entry` on.
        self.widest = 1  # In lanes.
        self.work = 0  # The lanes of all lines and tiles.
        self.has_ranking = False
        self._whole = Request(Layout(1, tile, width), np.arange(width))
        self._prefix = prefix
        self._first_entry = first_entry
        self._early: list[str] = []  # Indices and weights, since no compiler moves a load up across a barrier.
        self._late: list[str] = []
        self._names: dict[str, str] = {}
        self._values: dict[tuple[Vector, Layout, bytes], str] = {}

    @property
    def lines(self) -> list[str]:
        return self._early + self._late

    def store(self, vector: Vector, output: int, operand: Operand) -> None:
        """For FP8, a tile must be the whole row."""
        layout, row = self._whole.layout, f"out{output} + row * OUT{output}"
        values, at, inside = self._filling(self._value(vector, self._whole), layout), *self._places(layout)
        if operand.is_fp8:
            padded = f"tl.where({inside}, {values}, 0.0)"
            self._late.append(f"store_row({row}, {at}, {padded}, {vector.width}, {operand.by_block})")
        else:
            self._late.append(f"tl.store({row} + {at}, {values}, {inside})")

    def _line(self, code: str, count: int = 1, *, is_early: bool = False) -> str:
        """The name of a variable of `count` lanes that holds this."""
        if code.isidentifier():
            return code
        if code not in self._names:
            name = self._names[code] = f"{self._prefix}{len(self._names)}"
            (self._early if is_early else self._late).append(f"{name} = {code}")
            self.widest = max(self.widest, count)
            self.work += count * self.tiles * (not is_early)
        return self._names[code]

    def _filling(self, name: str, layout: Layout) -> str:
        """A value that is the same for all lanes may have one, or none."""
        return self._line(f"tl.broadcast_to({name}, ({layout.lanes},))")

    def _places(self, layout: Layout) -> tuple[str, str]:
        """Each lane's place among those of all tiles, and whether it has one."""
        at = lane = self._line(f"tl.arange(0, {layout.lanes})", layout.lanes, is_early=True)
        padded, bounds = lanes(layout.size, 1), []
        if layout.groups > 1:
            at = f"{lane} // {padded} * {layout.size} + {lane} % {padded}"
            bounds.append(f"({lane} % {padded} < {layout.size})")
        if (used := (layout.groups - 1) * padded + layout.size) < layout.lanes:
            bounds.append(f"({lane} < {used})")
        at = self._line(f"tile * {layout.places} + {at}" if self.tiles > 1 else at, is_early=True)
        if layout.total % layout.places:
            bounds.append(f"({at} < {layout.total})")
        return at, self._line(" & ".join(bounds) or "True", is_early=True)

    def _looked_up(self, layout: Layout, entries: np.ndarray) -> str:
        start = self._first_entry
        for table in self.tables:
            if np.array_equal(table, entries):
                break
            start += len(table)
        else:
            self.tables.append(entries)
        at, inside = self._places(layout)
        return self._line(f"tl.load(tables + {start} + {at}, {inside}, 0)", is_early=True)

    def _columns(self, request: Request) -> str:
        """Anything, where none is wanted. One column for all has one lane."""
        wanted = request.columns[request.is_wanted]
        if (wanted == wanted[0]).all():
            return self._line(f"tl.full((1,), {wanted[0]}, tl.int32)", is_early=True)
        code = indices.formula(request.columns, self._places(request.layout)[0])
        return self._line(code, is_early=True) if code else self._looked_up(request.layout, request.columns)

    def _flags(self, layout: Layout, flags: np.ndarray) -> str:
        """False for a lane without a place."""
        at, inside = self._places(layout)
        bounds = indices.conditions(flags, at)
        if bounds is None:
            bounds = [f"({self._looked_up(layout, flags.astype(np.int64))} != 0)"]
        return self._line(" & ".join(bounds + [inside] * (inside != "True")) or "True", is_early=True)

    def _value(self, vector: Vector, request: Request) -> str:
        if not request.is_wanted.any():
            return self._line(number_code(0), is_early=True)
        key = vector, request.layout, request.columns.tobytes()
        if key not in self._values:
            self._values[key] = self._written(vector, request)
        return self._values[key]

    def _written(self, vector: Vector, request: Request) -> str:
        match vector:
            case Literal():
                return self._line(number_code(vector.value), is_early=True)
            case Loaded():
                return self._loaded(vector, request)
            case Mapped():
                return self._mapped(vector, request)
            case Taken():
                return self._taken(vector, request)
            case Reduced() if is_unrolled(vector.count, vector.inner):
                return self._unrolled(vector, request)
            case Reduced():
                return self._reduced(vector, request)
            case Ranked():
                return self._ranked(vector, request)
            case Picked():
                return self._picked(vector, request)
        assert isinstance(vector, Scattered)
        return self._scattered(vector, request)

    def _load(self, vector: Loaded, columns: str, mask: str, count: int, *, is_early: bool = False) -> str:
        row, parts = _row_of(vector)
        code = f"load_sum({row} + {columns}, {mask}, {parts}.num_parts, {parts}.part_stride)"
        return self._line(code, count, is_early=is_early)

    def _loaded(self, vector: Loaded, request: Request) -> str:
        wanted = request.columns[request.is_wanted]
        if (wanted == wanted[0]).all():
            return self._load(vector, str(wanted[0]), "True", 1, is_early=True)
        mask = self._flags(request.layout, request.is_wanted)
        return self._load(vector, self._columns(request), mask, request.layout.lanes, is_early=vector.is_shared)

    def _mapped(self, vector: Mapped, request: Request) -> str:
        first, *others = vector.sources
        if isinstance(first, Flags):
            flags = first.values[request.columns] & request.is_wanted
            if not flags.any() or np.array_equal(flags, request.is_wanted):
                return self._value(others[0 if flags.any() else 1], request)
            operands = [self._flags(request.layout, flags), *(self._value(x, request) for x in others)]
        else:
            operands = [self._value(source, request) for source in vector.sources]
        return self._line(mapping_code(vector.kind, operands), request.layout.lanes)

    def _taken(self, vector: Taken, request: Request) -> str:
        source = vector.source
        request = request.at(vector.columns[request.columns])
        is_worth_holding = source.width <= max(_NARROW, vector.width // _MANY_READERS)
        if not (is_worth_holding and _is_computed(source) and request.is_wanted.any()):
            return self._value(source, request)
        held, local = self._range_for(request, source.width)
        return self._fetched(self._value(source, held), held.layout.lanes, local)

    def _range_for(self, request: Request, width: int) -> tuple[Request, Request]:
        """Consecutive columns for each tile, among them all that it wants; and where each of those is."""
        layout = request.layout
        if self.tiles == 1:
            return Request(Layout(1, width, width), np.arange(width)), request
        padding = 0, self.tiles * layout.places - layout.total
        by_tile = np.pad(request.columns, padding, constant_values=NOWHERE).reshape(self.tiles, -1)
        firsts = np.where(by_tile == NOWHERE, width, by_tile).min(1)
        count = int((by_tile.max(1) - firsts).max()) + 1
        columns = (firsts[:, None] + np.arange(count)).ravel()
        held = Request(Layout(1, count, len(columns)), np.where(columns < width, columns, NOWHERE))
        return held, request.at(request.columns - firsts.repeat(layout.places)[: layout.total])

    def _fetched(self, held: str, count: int, request: Request) -> str:
        """`request` is for lanes of `held`, which has `count`."""
        if count == 1:
            return held
        layout, is_wanted = request.layout, request.is_wanted
        held = self._filling(held, Layout(1, count, count))
        times = max(layout.lanes // count, 1)
        if count <= layout.lanes and (request.columns == layout.lane_of_each_place() // times)[is_wanted].all():
            return held if times == 1 else self._line(f"repeated({held}, {times})", layout.lanes)
        return self._line(f"gathered({held}, {self._columns(request)})", layout.lanes)

    def _in_groups(self, source: Vector, firsts: Request, size: int, stride: int) -> tuple[str, Layout]:
        """For each of the columns `firsts`, the `size` values from there on."""
        layout = Layout.of(firsts.layout.places, size, firsts.layout.total * size)
        columns = np.where(firsts.is_wanted[:, None], firsts.columns[:, None] + stride * np.arange(size), NOWHERE)
        return self._filling(self._value(source, Request(layout, columns.ravel())), layout), layout

    def _reduced(self, vector: Reduced, request: Request) -> str:
        held, local = self._range_for(request, vector.width)
        values, layout = self._in_groups(vector.source, held.at(_first_terms(vector, held)), vector.count, vector.inner)
        function, neutral = ("group_sums", "0.0") if vector.kind == "sum" else ("group_peaks", "float('-inf')")
        padded = f"tl.where({self._places(layout)[1]}, {values}, {neutral})"
        reduced = self._line(f"{function}({padded}, {held.layout.lanes})", layout.lanes)
        return self._fetched(reduced, held.layout.lanes, local)

    def _unrolled(self, vector: Reduced, request: Request) -> str:
        firsts, kind = _first_terms(vector, request), "add" if vector.kind == "sum" else "maximum"
        result = self._value(vector.source, request.at(firsts))
        for term in range(1, vector.count):
            value = self._value(vector.source, request.at(firsts + term * vector.inner))
            result = self._line(mapping_code(kind, [result, value]), request.layout.lanes)
        return result

    def _ranked(self, vector: Ranked, request: Request) -> str:
        groups, ranks = np.divmod(request.columns, vector.count)
        held, local = self._range_for(request.at(groups), vector.width // vector.count)
        values, layout = self._in_groups(vector.source, held.at(held.columns * vector.group), vector.group, 1)
        count, places = held.layout.lanes, lanes(vector.count, 1)
        ranking = f"group_ranking({values}, {count}, {vector.group}, {vector.count}, {places})"
        self.has_ranking = True
        return self._fetched(
            self._line(ranking, layout.lanes), count * places, request.at(local.columns * places + ranks)
        )

    def _held_whole(self, vector: Vector) -> str:
        layout = Layout(1, vector.width, self.tiles * vector.width)
        return self._filling(self._value(vector, Request(layout, np.arange(layout.total) % vector.width)), layout)

    def _picked(self, vector: Picked, request: Request) -> str:
        source, count = vector.source, request.layout.lanes
        runs, within = np.divmod(request.columns, vector.length)
        limit = (source.width - vector.length) // vector.unit + 1
        run = self._line(f"as_index({self._value(vector.runs, request.at(runs))}, {limit})", count)
        columns = self._line(f"{run}[0] * {vector.unit} + {self._columns(request.at(within))}", count)
        columns = self._filling(columns, request.layout)
        if isinstance(source, Loaded):
            values = self._load(source, columns, self._flags(request.layout, request.is_wanted), count)
        else:
            values = self._line(f"gathered({self._held_whole(source)}, {columns})", count)
        return self._line(f"tl.where({run}[1], {values}, float('nan'))", count)

    def _scattered(self, vector: Scattered, request: Request) -> str:
        row = self._filling(self._value(vector.source, request), request.layout), self._columns(request)
        columns, values = (
            _row_of(x) if isinstance(x, Loaded) else (self._held_whole(x), None)
            for x in (vector.columns, vector.values)
        )
        arguments = *row, *columns, *values, vector.columns.width, vector.width, vector.accumulate
        return self._line(f"scattered({', '.join(map(str, arguments))})", request.layout.lanes)


def _first_terms(vector: Reduced, request: Request) -> np.ndarray:
    """The source's column at which each result's terms start."""
    outer, inner = np.divmod(request.columns, vector.inner)
    return outer * vector.count * vector.inner + inner
