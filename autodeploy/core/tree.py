"""The shapes of draft trees: chains, static trees and dynamic trees."""

import ast
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from autodeploy.base.validation import is_integer

MAX_DEPTH = 32
MAX_DRAFTS = 255
MAX_TOP_K = 32
_MAX_TEXT = 2**16


class Choice(NamedTuple):
    """A draft node: its parent's place among the expanded nodes of the level above, and its token's top-k rank."""

    place: int
    rank: int
    may_grow: bool


@dataclass(frozen=True)
class TreeShape:
    """A draft tree's choices per level. Only a level's best `beam` are expanded, if set; the best `drafts` verified."""

    levels: list[list[Choice]]
    drafts: int
    beam: int = 0

    @classmethod
    def chain(cls, depth: int) -> Self:
        return cls.static([[0] * level for level in range(1, depth + 1)])

    @classmethod
    def static(cls, paths: list[list[int]]) -> Self:
        """A static tree, from `paths` as `sorted_paths` returns them."""
        parents = [path[:-1] for path in paths]
        levels = []
        growing: list[list[int]] = [[]]
        while level := [path for path in paths if path[:-1] in growing]:
            levels.append([Choice(growing.index(path[:-1]), path[-1], path in parents) for path in level])
            growing = [path for path in level if path in parents]
        return cls(levels, len(paths))

    @classmethod
    def dynamic(cls, depth: int, top_k: int, drafts: int) -> Self:
        depth = min(depth, drafts)
        levels = [
            [Choice(place, rank, level < depth) for place in range(top_k if level > 1 else 1) for rank in range(top_k)]
            for level in range(1, depth + 1)
        ]
        return cls(levels, min(drafts, sum(map(len, levels))), top_k)

    @property
    def depth(self) -> int:
        return len(self.levels)

    @property
    def generated(self) -> int:
        """The most drafts that are made before the best are picked."""
        return sum(map(len, self.levels))

    @property
    def fed(self) -> int:
        """The most drafts that the drafter is run on."""
        growing = [sum(choice.may_grow for choice in level) for level in self.levels]
        return sum(min(count, self.beam or count) for count in growing)


def sorted_paths(given: Any) -> list[list[int]]:
    """Checks `eagle_choices`, and returns its distinct paths by length, then value."""
    form = "eagle_choices must list paths of token ranks, such as [[0], [1], [0, 0]]"
    if isinstance(given, str):
        if len(given) > _MAX_TEXT:
            raise ValueError(f"eagle_choices is longer than {_MAX_TEXT} characters")
        try:
            given = ast.literal_eval(given.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise ValueError(f"{form}; got {given[:80]!r}") from None
    if not isinstance(given, list | tuple) or not given:
        raise ValueError(f"{form}; got {given!r:.80}")
    paths = set()
    for path in given:
        if not isinstance(path, list | tuple) or not 1 <= len(path) <= MAX_DEPTH:
            raise ValueError(f"{form}, each 1 to {MAX_DEPTH} long; it holds {path!r:.80}")
        if not all(is_integer(rank) and 0 <= rank < MAX_DRAFTS for rank in path):
            raise ValueError(f"{form}, with ranks from 0 to {MAX_DRAFTS - 1}; it holds {path!r:.80}")
        paths.add(tuple(map(int, path)))
        if len(paths) > MAX_DRAFTS:
            raise ValueError(f"eagle_choices has more than {MAX_DRAFTS} paths")
    for path in sorted(paths):
        if len(path) > 1 and path[:-1] not in paths:
            raise ValueError(f"eagle_choices has the path {list(path)}, but not its parent {list(path[:-1])}")
    return [list(path) for path in sorted(paths, key=lambda path: (len(path), path))]
