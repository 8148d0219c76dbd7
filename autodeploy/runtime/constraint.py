"""Structured output: holds a sequence to its grammar, and gives each node of a tree the mask of its own path."""

import collections
import functools
import os
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from autodeploy.base.log import logger
from autodeploy.core.step import Tree

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

Masks = dict[int, np.ndarray]  # For each node, the tokens allowed after it, as the bits of uint32 words.

ALL_TOKENS = 0xFFFFFFFF  # As a word of a mask.
_GRAMMAR = "the grammar of the tools, structured_outputs, json_schema or regex"
_MAX_THREADS = 16


def mask_words(vocab_size: int) -> int:
    """A mask has a bit for each token, and one for the grammar's own end."""
    return vocab_size // 32 + 1


def _set(words: memoryview, token: int, allowed: bool) -> None:
    bit = 1 << token % 32
    words[token // 32] = words[token // 32] | bit if allowed else words[token // 32] & ~bit


def _allows(mask: np.ndarray, token: int) -> bool:
    return bool(mask.item(token // 32) >> token % 32 & 1)


class Point:
    """A point in a grammar. Its methods raise a `ValueError` once the matcher has failed.

    It computes its mask when that is first needed, unless `_compute_together` has done so.
    """

    def __init__(self, matcher: "LLMatcher", end: int, endings: Collection[int]) -> None:
        self.matcher = matcher
        self.end = end
        self.mask: np.ndarray | None = None
        self.is_stopped = False  # As of the last token. Computing a mask may stop the matcher too.
        self.may_be_over = False  # The matcher may wait for an end token that cannot come. Only the mask tells.
        self._endings = endings
        self._allows_nothing = False

    def after(self, token: int) -> "Point":
        """On a copy of the matcher. Rolling one back is no substitute: it may then serve the mask of another path."""
        point = Point(self.matcher.deep_copy(), self.end, self._endings)
        point.consume(token)
        return point

    def consume(self, token: int) -> None:
        self.matcher.consume_token(token)
        self.mask = None
        self.raise_if_failed()
        self.is_stopped = self.matcher.is_stopped()
        self.may_be_over = not (self.is_stopped or self._endings) and self.matcher.is_accepting()

    def is_over(self) -> bool:
        if self.may_be_over:
            self.computed_mask()
            return self._allows_nothing
        return self.is_stopped

    def allowed(self) -> np.ndarray:
        mask = self.computed_mask()
        if self._allows_nothing:
            raise ValueError(f"{_GRAMMAR} allows no token here, or only one of the stop_token_ids")
        return mask

    def keep_mask(self, mask: np.ndarray) -> np.ndarray:
        """Takes the matcher's mask, and puts the sequence's endings in the place of the grammar's end token."""
        words = mask.data
        _set(words, self.end, False)
        is_whole = self.matcher.is_accepting()
        for token in self._endings:
            _set(words, token, is_whole)
        self.mask = mask
        self._allows_nothing = not np.count_nonzero(mask)
        return mask

    def computed_mask(self) -> np.ndarray:
        mask = self.mask
        if mask is None:
            mask = self.keep_mask(np.frombuffer(self.matcher.compute_bitmask(), np.uint32).copy())
        self.raise_if_failed()
        return mask

    def raise_if_failed(self) -> None:
        if self.matcher.is_error():
            reason = self.matcher.get_error().partition("\n")[0]
            raise ValueError(f"{_GRAMMAR} cannot be followed: {reason:.400}")


@functools.cache
def _executor_of(process_id: int) -> "LLExecutor":
    """A forked process has none of its parent's threads, so it needs an executor of its own."""
    from llguidance import LLExecutor
    from loky import cpu_count

    return LLExecutor(min(cpu_count(), _MAX_THREADS))


def _compute_together(points: list[Point]) -> None:
    """Computes the missing masks on llguidance's threads, without the GIL. One alone is not worth the hand-over."""
    points = [point for point in points if point.mask is None]
    if len(points) < 2:
        return
    from llguidance.numpy import fill_next_token_bitmask_par

    masks = np.empty((len(points), mask_words(points[0].end)), np.uint32)
    rows = [(point.matcher, row) for row, point in enumerate(points)]
    try:
        fill_next_token_bitmask_par(_executor_of(os.getpid()), rows, masks.view(np.int32))
        for point, mask in zip(points, masks, strict=True):
            point.keep_mask(mask)
    except BaseException:  # A panic does not say whose it is. It comes again when that point computes its mask alone.
        logger.debug("The grammars' masks could not be computed together.", exc_info=True)


class Constraint:
    """One sequence's grammar. `endings` are the tokens that end it, which are allowed just after a whole match.

    Copies of a matcher share its lexer: the states that it has built, which count against its budget and spare later
    masks their fuel, and its failure. So the sequence has a matcher that sees the very calls that it would without
    drafts, and drafts are tried on a second one, the scout. The mask after an accepted draft is therefore computed by
    both, which `follow` does for a whole batch. Every other mask is computed once.
    """

    def __init__(self, new_matcher: Callable[[], "LLMatcher"], end: int, endings: Collection[int]) -> None:
        self._new_matcher = new_matcher
        self._end = end
        self._start(endings)

    def _start(self, endings: Collection[int]) -> None:
        self.endings = endings
        self.point = self._new_point()
        self._consumed: list[int] = []
        self._outcomes: collections.deque[bool | BaseException] = collections.deque()  # From `follow`, for `take`.
        self._scout: Point | None = None
        self._num_scouted = 0

    @property
    def needs_masks(self) -> bool:
        """Whether a step that is planned now may reach a token that is not free."""
        return True

    def take(self, token: int) -> bool:
        """Moves past a token. Returns whether the match is now whole, and cannot go on.

        An ending moves nothing, but raises the error that a step without drafts would have met before it.
        """
        if not self._outcomes:
            return self._consume(token) and self.point.is_over()
        outcome = self._outcomes.popleft()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def masks(self, tree: Tree) -> Masks:
        """As `masks_of`, for this sequence alone."""
        (masks,) = masks_of([self], [tree])
        if isinstance(masks, BaseException):
            raise masks
        return masks

    def _consume(self, token: int) -> bool:
        """Returns whether the matcher has moved, which it does not for an ending."""
        self.point.allowed()  # As a step without drafts would have asked.
        if token in self.endings:
            return False
        self.point.consume(token)
        self._consumed.append(token)
        return True

    def _new_point(self) -> Point:
        return Point(self._new_matcher(), self._end, self.endings)

    def _scout_at_root(self) -> Point:
        if self._scout is None:
            self._scout = self._new_point()
            self._num_scouted = 0
        for token in self._consumed[self._num_scouted :]:
            self._scout.consume(token)
        self._num_scouted = len(self._consumed)
        return self._scout

    def _replayed(self, drafts: list[int]) -> Point:
        """A new matcher that has seen the calls that the sequence's own will have, if it accepts these drafts."""
        point = self._new_point()
        for token in self._consumed + drafts:
            point.allowed()
            point.consume(token)
        return point


class _Scouting:
    """Finds the masks of one tree's drafts, a level at a time."""

    def __init__(self, constraint: Constraint, tree: Tree, masks: Masks, may_drop: bool) -> None:
        self._constraint = constraint
        self._tree = tree
        self._masks = masks
        self._may_drop = may_drop
        self._parents: dict[int, Point | None] = {0: None}  # The last level. The root's point is the scout.
        self._nodes: list[int] = []  # The next level's drafts that have to be read.
        self._points: dict[int, Point] = {}  # Theirs, unless the scout has failed.

    @property
    def has_levels_left(self) -> bool:
        return bool(self._parents)

    def start_level(self) -> list[Point]:
        """Reads the next level's drafts, and returns the points whose masks it needs."""
        tokens, parents = self._tree
        self._nodes = []
        for node, parent in enumerate(parents):
            if parent in self._parents and _allows(self._masks[parent], tokens[node]):
                if tokens[node] in self._constraint.endings:
                    self._allow_all_after(node)
                else:
                    self._nodes.append(node)
        try:
            self._points = {node: self._point_of(parents[node]).after(tokens[node]) for node in self._nodes}
        except ValueError:
            self._points = {}
        return [point for point in self._points.values() if not point.is_stopped]

    def finish_level(self) -> None:
        self._parents = {}
        try:
            for point in self._points.values():
                if not point.is_stopped:
                    point.computed_mask()
        except ValueError:  # Its siblings have the same lexer, so their masks are in doubt too.
            self._points = {}
        if self._nodes and not self._points:
            self._constraint._scout = None
            if self._may_drop:
                return
        for node in self._nodes:
            self._add(node)

    def _add(self, node: int) -> None:
        try:
            point = self._points.get(node) or self._constraint._replayed(self._drafts_up_to(node))
            if point.is_over():
                self._allow_all_after(node)
            else:
                self._masks[node] = point.allowed()
                self._parents[node] = point
        except ValueError:  # The sequence's own matcher fails here too, if this draft is accepted.
            return

    def _point_of(self, node: int) -> Point:
        return self._parents[node] or self._constraint._scout_at_root()

    def _allow_all_after(self, node: int) -> None:
        self._masks[node] = np.full_like(self._masks[0], ALL_TOKENS)

    def _drafts_up_to(self, node: int) -> list[int]:
        return [*self._drafts_up_to(self._tree.parents[node]), self._tree.tokens[node]] if node else []


def masks_of(
    constraints: Sequence[Constraint], trees: Sequence[Tree], *, may_drop: bool = False
) -> list[Masks | BaseException]:
    """For each sequence, the mask of each node that its grammar allows, or the error that fails it alone.

    Node 0 always has a mask, and after a last token all tokens are allowed. Any mask will do for a node that has none:
    either its draft is never accepted, or `take` raises for whatever follows it.

    Where a scout fails, that promise costs a replay of the whole sequence. A caller that verifies only `pruned` trees
    passes `may_drop`, and those drafts are then left out instead.
    """
    results: list[Masks | BaseException] = []
    scoutings: dict[int, _Scouting] = {}
    _compute_together([constraint.point for constraint in constraints])
    for index, (constraint, tree) in enumerate(zip(constraints, trees, strict=True)):
        try:
            masks = {0: constraint.point.allowed()}
        except BaseException as error:  # Even a panic in the grammar's library.
            results.append(error)
            continue
        results.append(masks)
        if len(tree.tokens) > 1:
            scoutings[index] = _Scouting(constraint, tree, masks, may_drop)
    while scoutings:
        points: list[Point] = []
        for index, scouting in scoutings.items():
            try:
                points += scouting.start_level()
            except BaseException as error:
                results[index] = error
        _compute_together(points)
        for index, scouting in list(scoutings.items()):
            try:
                scouting.finish_level()
            except BaseException as error:
                results[index] = error
            if isinstance(results[index], BaseException) or not scouting.has_levels_left:
                del scoutings[index]
    return results


def follow(constraints: Sequence[Constraint], accepted: Sequence[Sequence[int]]) -> None:
    """Does the work of `take` for each sequence's accepted tokens, with the masks of a batch computed together.

    It never raises. `take` must then be called with those tokens in order, until the sequence ends, and only reports
    what was found here. Without this call it gives the same answers, and computes any missing masks one by one.
    """
    paths = list(zip(constraints, accepted, strict=True))
    depth = 0
    while paths := [(constraint, tokens) for constraint, tokens in paths if depth < len(tokens) and tokens[depth] >= 0]:
        _compute_together([constraint.point for constraint, _ in paths])
        moved = []
        for constraint, tokens in paths:
            try:
                if constraint._consume(tokens[depth]):
                    moved.append((constraint, tokens))
                else:
                    constraint._outcomes.append(False)
            except BaseException as error:
                constraint._outcomes.append(error)
        _compute_together([constraint.point for constraint, _ in moved if constraint.point.may_be_over])
        for constraint, _ in moved:
            try:
                constraint._outcomes.append(constraint.point.is_over())
            except BaseException as error:
                constraint._outcomes.append(error)
        paths = [(constraint, tokens) for constraint, tokens in moved if constraint._outcomes[-1] is False]
        depth += 1


def pruned(tree: Tree, masks: Masks, *, keep_first_forbidden: bool) -> list[int]:
    """The nodes of the tree that are worth verifying, which are those that have a mask.

    Rejection sampling must see its chain's first forbidden draft: the token drawn in its place depends on that.
    """
    kept = sorted(masks)
    if keep_first_forbidden and len(kept) < len(tree.tokens):
        kept.append(len(kept))
    return kept
