"""Structured output: holds a sequence to its grammar, and gives each node of a tree the mask of its own path."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from autodeploy.core.step import Tree

if TYPE_CHECKING:
    from llguidance import LLMatcher


def _set(mask: np.ndarray, token: int, allowed: bool) -> None:
    bit = np.uint32(1 << token % 32)
    mask[token // 32] = mask[token // 32] | bit if allowed else mask[token // 32] & ~bit


class Constraint:
    """A point in a grammar. `endings` are the tokens that end the request, which are allowed just after a whole match.

    Each draft gets a copy of its parent's matcher, and an accepted one's carries on. So a matcher sees the very calls
    that it would without drafts. Rolling one back is no substitute: it may then serve the mask of another path.
    A draft after which the matcher fails is dropped, so that only the sequence's own tokens can fail it.
    """

    def __init__(self, matcher: "LLMatcher", end: int, endings: Collection[int]) -> None:
        self._matcher = matcher
        self._end = end
        self._endings = endings
        self._mask: np.ndarray | None = None
        self._is_over = False  # As of the last token. Computing a mask may stop the matcher too.
        self._drafted: dict[int, Constraint | None] = {}

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._end, self._endings)

    def take(self, token: int) -> bool:
        """Moves past a token. Returns whether the match is now whole, and cannot go on."""
        if drafted := self._drafted.get(token):
            vars(self).update(vars(drafted))
        else:
            self._consume(token)
        return self._is_over

    def pruned(self, tree: Tree, *, keep_first_forbidden: bool) -> tuple[Tree, list[np.ndarray]]:
        """The tree without the drafts that the grammar rules out, and each remaining node's mask.

        Rejection sampling must see its chain's first forbidden draft: the token drawn in its place depends on that.
        """
        masks = self.masks(tree)
        kept = sorted(masks)
        if keep_first_forbidden and len(kept) < len(tree.tokens):
            kept.append(len(kept))
        return tree.only(kept), [masks.get(node, masks[0]) for node in kept]

    def masks(self, tree: Tree) -> dict[int, np.ndarray]:
        """The tokens allowed after each node that the grammar allows, as bits. After a last token, all are."""
        masks = {0: self._allowed()}
        points = {0: self}
        for node, (token, parent) in enumerate(zip(*tree, strict=True)):
            if parent not in points or not int(masks[parent][token // 32]) >> token % 32 & 1:
                continue
            if token in self._endings:
                masks[node] = np.full_like(masks[0], 0xFFFFFFFF)
            elif point := points[parent]._after(token):
                masks[node] = np.full_like(masks[0], 0xFFFFFFFF) if point._is_over else point._allowed()
                if not point._is_over:
                    points[node] = point
        return masks

    def _after(self, token: int) -> "Constraint | None":
        """The point after a draft; `None` if the matcher fails there."""
        if token not in self._drafted:
            point = self._drafted[token] = self.copy()
            try:
                point._consume(token)
                if not point._is_over:
                    point._allowed()
            except ValueError:
                self._drafted[token] = None
        return self._drafted[token]

    def _consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._mask = None
        self._drafted = {}
        self._raise_if_failed()
        self._is_over = self._matcher.is_stopped()

    def _allowed(self) -> np.ndarray:
        if self._mask is None:
            mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32).copy()
            self._raise_if_failed()
            _set(mask, self._end, False)
            is_whole = self._matcher.is_accepting()
            for token in self._endings:
                _set(mask, token, is_whole)
            if not mask.any():
                raise ValueError("the json_schema or regex allows no token here, or only one of the stop_token_ids")
            self._mask = mask
        return self._mask

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            raise ValueError(f"the json_schema or regex cannot be followed: {reason:.400}")
