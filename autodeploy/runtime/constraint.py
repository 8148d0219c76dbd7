"""Structured output: holds a sequence to its grammar, and gives each node of a tree the mask of its own path."""

import copy
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import numpy as np

from autodeploy.core.step import Tree

if TYPE_CHECKING:
    from llguidance import LLMatcher

_GRAMMAR = "the grammar of the tools, structured_outputs, json_schema or regex"


def _set(mask: np.ndarray, token: int, allowed: bool) -> None:
    bit = np.uint32(1 << token % 32)
    mask[token // 32] = mask[token // 32] | bit if allowed else mask[token // 32] & ~bit


class _Point:
    """A point in a grammar. Its methods raise a `ValueError` once the matcher has failed."""

    def __init__(self, matcher: "LLMatcher", end: int, endings: Collection[int]) -> None:
        self._matcher = matcher
        self._end = end
        self._endings = endings
        self._mask: np.ndarray | None = None
        self.is_over = False  # As of the last token. Computing a mask may stop the matcher too.

    def after(self, token: int) -> "_Point":
        """On a copy of the matcher. Rolling one back is no substitute: it may then serve the mask of another path."""
        point = copy.copy(self)
        point._matcher = self._matcher.deep_copy()
        point.consume(token)
        return point

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._mask = None
        self._raise_if_failed()
        self.is_over = self._matcher.is_stopped()
        if not (self.is_over or self._endings) and self._matcher.is_accepting():
            self.is_over = not self._computed_mask().any()  # The matcher may wait for an end token that cannot come.

    def allowed(self) -> np.ndarray:
        if not (mask := self._computed_mask()).any():
            raise ValueError(f"{_GRAMMAR} allows no token here, or only one of the stop_token_ids")
        return mask

    def _computed_mask(self) -> np.ndarray:
        if self._mask is None:
            mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32).copy()
            self._raise_if_failed()
            _set(mask, self._end, False)
            is_whole = self._matcher.is_accepting()
            for token in self._endings:
                _set(mask, token, is_whole)
            self._mask = mask
        return self._mask

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            raise ValueError(f"{_GRAMMAR} cannot be followed: {reason:.400}")


class Constraint:
    """One sequence's grammar. `endings` are the tokens that end it, which are allowed just after a whole match.

    Copies of a matcher share its lexer: the states that it has built, which count against its budget, and its failure.
    So the sequence has a matcher that sees the very calls that it would without drafts, and drafts are tried on a
    second one, the scout. A draft after which that fails is dropped.
    """

    def __init__(self, new_matcher: Callable[[], "LLMatcher"], end: int, endings: Collection[int]) -> None:
        self._new_point = lambda: _Point(new_matcher(), end, endings)
        self._endings = endings
        self._point = self._new_point()
        self._taken: list[int] = []
        self._scout: _Point | None = None
        self._num_scouted = 0

    def take(self, token: int) -> bool:
        """Moves past a token. Returns whether the match is now whole, and cannot go on."""
        self._point.allowed()  # As a step without drafts would have asked.
        self._point.consume(token)
        self._taken.append(token)
        return self._point.is_over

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
        masks = {0: self._point.allowed()}
        if len(tree.tokens) > 1:
            try:
                self._add_drafts(tree, masks)
            except ValueError:
                self._scout = None
        return masks

    def _add_drafts(self, tree: Tree, masks: dict[int, np.ndarray]) -> None:
        points = {0: self._scout_at_root()}
        for node, (token, parent) in enumerate(zip(*tree, strict=True)):
            if parent not in points or not int(masks[parent][token // 32]) >> token % 32 & 1:
                continue
            if token in self._endings or (point := points[parent].after(token)).is_over:
                masks[node] = np.full_like(masks[0], 0xFFFFFFFF)
            else:
                masks[node] = point.allowed()
                points[node] = point

    def _scout_at_root(self) -> _Point:
        if self._scout is None:
            self._scout = self._new_point()
            self._num_scouted = 0
        for token in self._taken[self._num_scouted :]:
            self._scout.consume(token)
        self._num_scouted = len(self._taken)
        return self._scout
