"""Lays out each step's tree of drafts."""

from typing import Any, NamedTuple

from autodeploy.core.outputs import RequestOutput, TraceEntry
from autodeploy.core.step import Tree

_CHARACTER = 7.3
_PADDING = 12
_GAP = 22
_ROW = 26


class Token(NamedTuple):
    x: float
    y: float
    width: float
    text: str
    kind: str  # "root", "accepted" or "rejected"
    edge: str


class TreePicture(NamedTuple):
    tokens: list[Token]
    width: float
    height: float
    accepted: int


def _visible(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text).replace(" ", "·")


def _draw(entry: TraceEntry, tokenizer: Any) -> TreePicture:
    texts = [_visible(tokenizer.decode([token])) for token in entry.tokens]
    depths = Tree(entry.tokens, entry.parents).depths()
    sizes = [len(text) * _CHARACTER + _PADDING for text in texts]
    widths = [
        max(size for size, depth in zip(sizes, depths, strict=True) if depth == level)
        for level in range(max(depths) + 1)
    ]
    tokens: list[Token] = []

    def place(node: int, y: float, parent: Token | None) -> float:
        """Places a subtree, with the accepted path along the top. Returns the y at which the next branch may start."""
        x = 1 + sum(widths[: depths[node]]) + _GAP * depths[node]
        kind = "accepted" if node in entry.accepted else "rejected" if node else "root"
        edge = f"M{parent.x + parent.width:.0f} {parent.y + 10}H{x - _GAP / 2:.0f}V{y + 10}H{x:.0f}" if parent else ""
        tokens.append(token := Token(round(x), y, round(sizes[node]), texts[node], kind, edge))
        children = [child for child, its_parent in enumerate(entry.parents) if its_parent == node]
        for child in sorted(children, key=lambda child: child not in entry.accepted):
            y = place(child, y, token)
        return y if children else y + _ROW

    height = place(0, 1, None)
    return TreePicture(tokens, round(sum(widths) + _GAP * len(widths)), height, len(entry.accepted))


def draw_trees(result: RequestOutput, tokenizer: Any) -> list[TreePicture]:
    return [_draw(entry, tokenizer) for entry in result.trace or ()]
