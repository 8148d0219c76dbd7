"""Lays out a step's tree of drafts."""

import unicodedata
from typing import NamedTuple

from autodeploy.core.step import Tree
from autodeploy.inspect.answer import TreeNode
from autodeploy.inspect.summary import escaped

_CHARACTER = 7.3
_PADDING = 12
_GAP = 22
_ROW = 26


class Token(NamedTuple):
    x: float
    y: float
    width: float
    text: str
    claims: dict[str, str]  # What each source says of it.
    kind: str  # "root", "accepted" or "rejected"
    edge: str


class TreePicture(NamedTuple):
    tokens: list[Token]
    width: float
    height: float
    accepted: int


def _visible(text: str) -> str:
    return "".join(map(escaped, text)).replace(" ", "·")


def _claims(node: TreeNode) -> dict[str, str]:
    return {source: f"{source[0].upper()} {prob:.0%}" for source, prob in node.sources.items()}


def _width(text: str, claims: dict[str, str]) -> float:
    columns = sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
    return (columns + sum(1 + len(claim) for claim in claims.values())) * _CHARACTER + _PADDING


def draw_tree(nodes: list[TreeNode]) -> TreePicture:
    labels = [(_visible(node.text), _claims(node)) for node in nodes]
    depths = Tree([node.token for node in nodes], [node.parent for node in nodes]).depths()
    sizes = [_width(*label) for label in labels]
    widths = [0.0] * (max(depths) + 1)
    for size, depth in zip(sizes, depths, strict=True):
        widths[depth] = max(widths[depth], size)
    tokens: list[Token] = []

    def place(node: int, y: float, parent: Token | None) -> float:
        """Places a subtree, with the accepted path along the top. Returns the y at which the next branch may start."""
        x = 1 + sum(widths[: depths[node]]) + _GAP * depths[node]
        kind = "accepted" if nodes[node].accepted else "rejected" if node else "root"
        edge = f"M{parent.x + parent.width:.0f} {parent.y + 10}H{x - _GAP / 2:.0f}V{y + 10}H{x:.0f}" if parent else ""
        tokens.append(token := Token(round(x), y, round(sizes[node]), *labels[node], kind, edge))
        children = [child for child, candidate in enumerate(nodes) if candidate.parent == node]
        for child in sorted(children, key=lambda child: not nodes[child].accepted):
            y = place(child, y, token)
        return y if children else y + _ROW

    height = place(0, 1, None)
    return TreePicture(tokens, round(sum(widths) + _GAP * len(widths)), height, sum(node.accepted for node in nodes))
