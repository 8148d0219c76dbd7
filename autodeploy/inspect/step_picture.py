"""Lays the step graph out: a column for each part, with its ops in the order in which they run."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from autodeploy.core.step import Phase
from autodeploy.inspect.folding import Repeat, fold
from autodeploy.inspect.listing import op_name
from autodeploy.kernels import ops

PARTS = ("target", "capture", "accept", "draft")
WIDTH = 200
HEIGHT = 18
_ROW = 24
_COLUMN = 305
_TOP = 44
_MARGIN = 30
_VIEWS = (operator.getitem, torch.ops.aten.narrow.default)


class Box(NamedTuple):
    x: int
    y: int
    part: str
    label: str


class Frame(NamedTuple):
    x: int
    y: int
    width: int
    height: int
    times: int


@dataclass
class Picture:
    boxes: list[Box] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)
    edges: dict[str, bool] = field(default_factory=dict)  # Each path, and whether it leaves its column.
    columns: dict[str, int] = field(default_factory=dict)

    @property
    def size(self) -> tuple[int, int]:
        return len(self.columns) * _COLUMN, max(box.y for box in self.boxes) + 3 * _ROW


def _producer(node: Node) -> Node:
    while node.target in _VIEWS:
        node = node.all_input_nodes[0]
    return node


def _label(node: Node) -> str:
    meta_tensor: Any = node.meta.get("val")
    meta_tensor = meta_tensor[0] if isinstance(meta_tensor, tuple | list) and meta_tensor else meta_tensor
    return op_name(node) + (f" [{meta_tensor.shape[-1]}]" if getattr(meta_tensor, "ndim", 0) == 2 else "")


def _part(node: Node) -> str:
    if node.meta.get("phase", Phase.VERIFY) != Phase.VERIFY:
        return "draft"
    return "target" if node.meta.get("graph") == "target" else "accept"


def _path(source: Box, user: Box) -> str:
    if source.x != user.x:
        start = source.x + WIDTH
        end = user.x
        y = source.y + HEIGHT // 2
        other = user.y + HEIGHT // 2
        return f"M{start} {y}C{start + 70} {y} {end - 70} {other} {end} {other}"
    if 0 < user.y - source.y <= 2 * _ROW - 2:
        return f"M{source.x + WIDTH // 2} {source.y + HEIGHT}V{user.y}"
    x = source.x + WIDTH
    bulge = min(10 + abs(user.y - source.y) // 8, 45)
    return f"M{x} {source.y + HEIGHT // 2}c{bulge} 0 {bulge} {user.y - source.y} 0 {user.y - source.y}"


class _Column:
    """One column of the picture. `boxes` gives each node's box; in a folded run, that of its first copy."""

    def __init__(self, picture: Picture, part: str, keys: Sequence[Any], labels: list[str]) -> None:
        picture.columns[part] = self._x = _MARGIN + len(picture.columns) * _COLUMN
        self._picture = picture
        self._part = part
        self._labels = labels
        self._y = _TOP
        self._by_index: dict[int, Box] = {}
        self._shown: list[int] = []
        self._place(fold(labels), 0)
        self.boxes = {key: self._by_index[index] for index, key in enumerate(keys)}
        self.shown = [keys[index] for index in self._shown]

    def _place(self, items: list[int | Repeat], depth: int) -> None:
        for item in items:
            if isinstance(item, int):
                self._by_index[item] = Box(self._x, self._y, self._part, self._labels[item])
                self._picture.boxes.append(self._by_index[item])
                self._shown.append(item)
                self._y += _ROW
                continue
            top = self._y
            self._y = self._y + 16
            inset = max(20 - 6 * depth, 3)
            self._place(item.body, depth + 1)
            self._picture.frames.append(Frame(self._x - inset, top, WIDTH + 2 * inset, self._y - top, item.times))
            self._y += 6
            for index in range(item.start + item.period, item.start + item.period * item.times):
                self._by_index[index] = self._by_index[index - item.period]


def _captures(nodes: list[Node], count: int) -> tuple[Node | None, list[Node], list[Node]]:
    """The `features` node, the hidden states that it concatenates, and the concat nodes."""
    features = joined = next((node for node in nodes if node.meta.get("is_features")), None)
    states = list[Node]()
    joins = []
    while joined and len(states) < count - 1 and joined.target is ops.concat:
        joins.append(joined)
        joined, last = joined.args  # type: ignore[assignment]
        states.insert(0, last)  # type: ignore[arg-type]
    return features, [joined, *states] if joined else [], joins


def draw_step(steps: Sequence[GraphModule], captured: list[str]) -> Picture:
    nodes = [node for module in steps for node in module.graph.nodes]
    features, states, joins = _captures(nodes, len(captured))
    shown = [node for node in nodes if node.op.startswith("call") and node.target not in _VIEWS and node not in joins]
    picture = Picture()
    boxes = dict[Node, Box]()
    users = []
    taps = []
    for part in PARTS:
        if part == "capture" and states:
            taps = list(_Column(picture, part, range(len(captured) + 1), [*captured, "features"]).boxes.values())
        elif members := [node for node in shown if _part(node) == part]:
            column = _Column(picture, part, members, list(map(_label, members)))
            boxes |= column.boxes
            users += column.shown
    pairs = [(boxes.get(_producer(state)), tap) for state, tap in zip(states, taps, strict=False)]
    pairs += [(tap, taps[-1]) for tap in taps[:-1]]
    for user in users:
        for source in user.all_input_nodes:
            is_features = _part(user) == "draft" and (source is features or source.name == "features")
            pairs.append((taps[-1] if is_features and taps else boxes.get(_producer(source)), boxes[user]))
    picture.edges = {_path(source, user): source.x != user.x for source, user in pairs if source and source != user}
    return picture
