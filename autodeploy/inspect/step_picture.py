"""Lays a step's sections out in columns. All the edges from one box run down one lane, beside its column."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autodeploy.inspect.folding import Repeat, fold
from autodeploy.inspect.step_sections import Item, Section

HEIGHT = 20
_COLUMN_OF = {"target": 0, "capture": 1, "accept": 1, "draft": 2, "drafter": 3}
_CHARACTER = 6.65
_ROW = 29
_LANE = 10
_INSET = 13  # Of the outermost frame.
_GUTTER = 46
_PAST_FRAME_TEXT = 114
_NUM_COLOURS = 6


@dataclass(eq=False)
class Box:
    """One item, or its place in every copy of a run that repeats."""

    number: int
    kind: str
    item: Item
    y: int
    x: int = 0
    width: int = 0
    module_x: int = 0
    formats: list[str] = field(default_factory=list)
    neighbours: set[int] = field(default_factory=set)


class Frame(NamedTuple):
    x: int
    y: int
    width: int
    height: int
    text: str


class Edge(NamedTuple):
    path: str
    style: str
    source: int
    user: int


class Heading(NamedTuple):
    x: int
    y: int
    text: str


@dataclass
class Picture:
    headings: list[Heading] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    width: int = 0
    height: int = 0


def _widest(texts: list[str]) -> int:
    longest = max(map(len, texts))
    return round(longest * _CHARACTER) + 10 if longest else 0


def _look(item: Item) -> tuple[str, str]:
    return item.label, item.module


def _last_round(section: Section, repeat: Repeat, following: list[int | Repeat]) -> int:
    """How many of the items after a repeat go most of the way through it once more. The drafter's last pass does."""
    count = 0
    for earlier, later in zip(repeat.body, following, strict=False):
        if not (isinstance(earlier, int) and isinstance(later, int)):
            break
        if _look(section.items[earlier]) != _look(section.items[later]):
            break
        count += 1
    return count if section.kind == "draft" and 2 * count > repeat.period else 0


def _lanes(pairs: list[tuple[Box, Box]]) -> dict[Box, int]:
    """A lane for each source, which no other uses at the same height. Short edges get the inner ones."""
    heights: dict[Box, list[int]] = defaultdict(list)
    for source, user in pairs:
        heights[source] += source.y, user.y
    lanes: dict[Box, int] = {}
    for source in sorted(heights, key=lambda box: max(heights[box]) - min(heights[box])):
        top, bottom = min(heights[source]), max(heights[source])
        taken = {lane for box, lane in lanes.items() if min(heights[box]) <= bottom and top <= max(heights[box])}
        lanes[source] = next(lane for lane in itertools.count() if lane not in taken)
    return lanes


class _Column:
    """Adds its sections to the picture, one below the other, and to the right of what is there."""

    def __init__(self, picture: Picture, sections: list[Section], boxes: dict[Hashable, Box]) -> None:
        self._picture = picture
        self._x = picture.width + _INSET + 4
        self._y = 0
        self._boxes: list[Box] = []
        self._frames: list[tuple[int, int, int, str]] = []  # Top, bottom, inset and text.
        self._items = [item for section in sections for item in section.items]
        for section in sections:
            picture.headings.append(Heading(self._x, self._y + 18, section.title))
            self._y += 30
            placed = self._place(section, fold(list(map(_look, section.items))), 0)
            for index, item in enumerate(section.items):
                box = boxes[item.key] = placed[index]
                box.formats += [item.weight_format] if item.weight_format not in ("", *box.formats) else []
            self._y += 14
        self._size_boxes()
        self._connect(boxes)
        picture.height = max(picture.height, self._y)

    def _place(self, section: Section, parts: list[int | Repeat], depth: int) -> dict[int, Box]:
        """The box of each item. In a run that repeats, that is the box of its first copy."""
        placed: dict[int, Box] = {}
        for place, part in enumerate(parts):
            if isinstance(part, Repeat):
                placed |= self._place_repeat(section, part, _last_round(section, part, parts[place + 1 :]), depth)
            elif part not in placed:
                placed[part] = Box(len(self._picture.boxes), section.kind, section.items[part], self._y, self._x)
                self._picture.boxes.append(placed[part])
                self._boxes.append(placed[part])
                self._y += _ROW
        return placed

    def _place_repeat(self, section: Section, repeat: Repeat, last_round: int, depth: int) -> dict[int, Box]:
        with self._frame(f"\N{MULTIPLICATION SIGN} {repeat.times + bool(last_round)}", depth):
            placed = self._place(section, repeat.body[: last_round or None], depth + 1)
            if last_round:
                with self._frame("but for the last", depth + 1):
                    placed |= self._place(section, repeat.body[last_round:], depth + 2)
        for index in range(repeat.start + repeat.period, repeat.start + repeat.period * repeat.times + last_round):
            placed[index] = placed[index - repeat.period]
        return placed

    @contextlib.contextmanager
    def _frame(self, text: str, depth: int) -> Iterator[None]:
        top = self._y
        self._y += 17
        yield
        self._frames.append((top, self._y - 4, max(_INSET - 4 * depth, 3), text))
        self._y += 5

    def _size_boxes(self) -> None:
        labels = _widest([box.item.label for box in self._boxes])
        modules = _widest([f"{box.item.module} {', '.join(box.formats)}".strip() for box in self._boxes])
        self._width = labels + modules + 2
        for box in self._boxes:
            box.width, box.module_x = self._width, self._x + labels + 2
        for top, bottom, inset, text in self._frames:
            self._picture.frames.append(Frame(self._x - inset, top, self._width + inset + 4, bottom - top, text))

    def _connect(self, boxes: dict[Hashable, Box]) -> None:
        pairs = dict.fromkeys(
            (boxes[source], boxes[item.key]) for item in self._items for source in item.sources if source in boxes
        )
        around = []
        for source, user in pairs:
            source.neighbours.add(user.number)
            user.neighbours.add(source.number)
            if source.x != user.x:
                self._add(source, user, "across", self._across(source, user))
            elif user.number == source.number + 1:
                x = user.x + min(_PAST_FRAME_TEXT, self._width - 8)
                self._add(source, user, "next", f"M{x} {source.y + HEIGHT}V{user.y}l-3 -4m3 4l3 -4")
            else:
                around.append((source, user))
        lanes = _lanes(around)
        right = self._x + self._width
        for source, user in around:
            # Edges leave a box near its bottom and enter above that, the one from the outermost lane lowest.
            entering = sorted(lanes[other] for other, consumer in around if consumer is user)
            y = user.y + (HEIGHT - 4) * (entering.index(lanes[source]) + 1) / (len(entering) + 1)
            lane = right + 14 + _LANE * lanes[source]
            path = f"M{right} {source.y + HEIGHT - 2}H{lane}V{y:.1f}H{right}l5 -2m-5 2l5 2"
            style = f"lane{lanes[source] % _NUM_COLOURS}" + " back" * (user.y <= source.y)
            self._add(source, user, style, path)
        self._picture.width = right + _LANE * max(lanes.values(), default=0) + _GUTTER

    def _across(self, source: Box, user: Box) -> str:
        """It goes straight through the lanes of the source's column, and bends only in the gap before this one."""
        y, other = source.y + HEIGHT - 5, user.y + HEIGHT // 2
        start = self._x - _INSET - _GUTTER + 16
        middle = (start + user.x) // 2
        return f"M{source.x + source.width} {y}H{start}C{middle} {y} {middle} {other} {user.x} {other}l-4 -3m4 3l-4 3"

    def _add(self, source: Box, user: Box, style: str, path: str) -> None:
        self._picture.edges.append(Edge(path, style, source.number, user.number))


def draw_step(sections: Sequence[Section]) -> Picture:
    picture = Picture()
    boxes: dict[Hashable, Box] = {}
    for _, column in itertools.groupby(sections, key=lambda section: _COLUMN_OF[section.kind]):
        _Column(picture, list(column), boxes)
    return picture
