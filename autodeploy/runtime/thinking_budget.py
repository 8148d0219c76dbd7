"""Closes an answer's reasoning at its `thinking_token_budget`.

The closer is forced by masks, as a grammar's text is. A node's mask follows from its own path, so the tokens are the
same under any drafts.
"""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from autodeploy.core.tree import MAX_DEPTH
from autodeploy.runtime.constraint import ALL_TOKENS, Constraint, Point, mask_words
from autodeploy.runtime.reasoning import ReasoningState

if TYPE_CHECKING:
    from llguidance import LLMatcher

NewMatcher = Callable[[], "LLMatcher"] | None  # `None` stands for no grammar.

# Whether a step has masks is settled while the one before it is still running.
_MOST_TOKENS_IN_TWO_STEPS = 2 * (1 + MAX_DEPTH)


class Thinking(NamedTuple):
    reasoning: ReasoningState
    num_left: int
    due: tuple[int, ...] = ()  # The tokens that must come next, to close it.


class ThinkingBudget:
    """What a request's samples share. `spell` gives ordinary tokens for some bytes.

    If the template has a line break before the closer, that is the budget's last token. A model that meets the closer
    in the middle of a line mostly does not take it for the end, and goes on thinking in its answer.
    """

    def __init__(
        self,
        limit: int,
        start: ReasoningState,
        spell: Callable[[bytes], list[int]],
        vocab_size: int,
        endings: Collection[int],
    ) -> None:
        self._markers = start.markers
        self._spell = spell
        self.vocab_size = vocab_size
        self.endings = endings
        self.closer = self._tokens_of(self._markers.close)
        line_break = spell(b"\n") if self._markers.ends_line else []
        self.line_break = tuple(token for token in line_break if token not in endings)
        self.empty_reasoning = self.closer if start.is_inside else self._tokens_of(self._markers.open) + self.closer
        self.start = self._thinking(start, limit)

    def after(self, thinking: Thinking, token: int) -> Thinking:
        reasoning = thinking.reasoning.after(token)
        if thinking.due:
            return Thinking(reasoning, 0, thinking.due[1:])
        is_counted = thinking.reasoning.is_inside and reasoning.is_inside
        return self._thinking(reasoning, thinking.num_left - is_counted)

    def _thinking(self, reasoning: ReasoningState, num_left: int) -> Thinking:
        if reasoning.is_inside and num_left == len(self.line_break) > 0 and not reasoning.unfinished:
            return Thinking(reasoning, num_left, self.line_break + self.closer)
        is_spent = reasoning.is_inside and num_left == 0
        return Thinking(reasoning, num_left, self._tokens_of(reasoning.rest_of_closer) if is_spent else ())

    def _tokens_of(self, symbols: str) -> tuple[int, ...]:
        control_tokens = self._markers.control_tokens
        tokens: list[int] = []
        for is_control, run in itertools.groupby(symbols, control_tokens.__contains__):
            text = "".join(run)
            tokens += map(control_tokens.__getitem__, text) if is_control else self._spell(text.encode("latin-1"))
        if "".join(map(self._markers.of_token, tokens)) != symbols or max(tokens) >= self.vocab_size:
            raise ValueError(
                "thinking_token_budget cannot be kept: the model's tokens do not spell its reasoning markers"
            )
        return tuple(tokens)


@functools.lru_cache(64)
def _mask_of(token: int | None, vocab_size: int) -> np.ndarray:
    """It allows that token alone, or all for `None`."""
    mask = np.full(mask_words(vocab_size), ALL_TOKENS if token is None else 0, np.uint32)
    if token is not None:
        mask[token // 32] = 1 << token % 32
    mask.flags.writeable = False
    return mask


class _BoundedPoint(Point):
    """A point in the reasoning, and in the grammar of the whole answer if there is one."""

    def __init__(self, budget: ThinkingBudget, new_matcher: NewMatcher, matcher: Any, thinking: Thinking) -> None:
        super().__init__(matcher, budget.vocab_size, budget.endings)
        self._budget = budget
        self._new_matcher = new_matcher
        self._enter(thinking)

    def after(self, token: int) -> Point:
        point = _BoundedPoint(self._budget, self._new_matcher, self.matcher and self.matcher.deep_copy(), self.thinking)
        point.consume(token)
        return point

    def consume(self, token: int) -> None:
        """The limit may fall within a character, where a grammar allows no closer. So that is shown no reasoning."""
        was_forced = bool(self.thinking.due)
        self._enter(self._budget.after(self.thinking, token))
        if self._new_matcher is None or self.thinking.due:
            return
        if was_forced:
            self.matcher = self._new_matcher()
        for each in self._budget.empty_reasoning if was_forced else [token]:
            super().consume(each)

    def _enter(self, thinking: Thinking) -> None:
        self.thinking = thinking
        if thinking.due or self.matcher is None:
            self.mask = _mask_of(next(iter(thinking.due), None), self.end)
            self.may_be_over = False

    def raise_if_failed(self) -> None:
        if self.matcher is not None:
            super().raise_if_failed()


class BoundedConstraint(Constraint):
    """One sequence's budget, around its grammar if `new_matcher` gives it one."""

    point: _BoundedPoint

    def __init__(self, budget: ThinkingBudget, new_matcher: NewMatcher) -> None:
        self.budget = budget
        self.new_matcher = new_matcher
        self._start(budget.endings)

    @property
    def needs_masks(self) -> bool:
        """Without a grammar, only the few steps around the limit do."""
        reasoning, num_left, due = self.point.thinking
        is_near = num_left <= _MOST_TOKENS_IN_TWO_STEPS and not reasoning.is_over
        return self.new_matcher is not None or is_near or bool(due)

    def _new_point(self) -> Point:
        matcher = self.new_matcher() if self.new_matcher else None
        return _BoundedPoint(self.budget, self.new_matcher, matcher, self.budget.start)

    def _scout_at_root(self) -> Point:
        return super()._scout_at_root() if self.new_matcher else self.point
