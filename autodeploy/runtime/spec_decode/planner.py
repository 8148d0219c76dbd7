"""The planner of automatic speculation: whether and how far to draft, and which drafts to verify.

It prices everything in seconds. An accepted draft saves the time that a token takes at the present load, and a
verified one costs its row.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autodeploy.core.tree import MAX_DEPTH
from autodeploy.runtime.spec_decode.acceptance import AcceptanceStats
from autodeploy.runtime.spec_decode.costs import CostModel, StepCost
from autodeploy.runtime.spec_decode.recent_trees import NUM_TREES, WIDTH, RecentRows

_TARGET_KNEE = 6
_DRAFTER_KNEE = 3
_GPU_KNEE = 128
_STEPS_PER_POLICY = 24
_MIN_SPEED_UP = 1.03  # What speculation must promise over doing without it.
_MIN_ACCEPT_PROB = 0.04
_GROWING_SHARE = 0.3  # Of the sequences, those that take part in a later pass of the drafter and share its cost.
_TRIAL_SHARE = 0.01  # Of the time, for trying an idle drafter.
_TRIAL_STEPS = 16
_HOPEFUL_PROBS = np.pad([0.75, 0.5], (0, WIDTH - 2))  # Stands in for a drafter until it has been tried.


class Policy(NamedTuple):
    token_seconds: float  # What a token takes at the present load.
    row_seconds: float  # What one more row adds to a step.
    drafter_saving: float  # The seconds that the drafter saves on each token, or 0 if it should not run.
    drafts_pay: bool  # Whether the drafts at hand repay even looking for them.
    drafter_could_pay: bool  # Whether rows are cheap enough for a good drafter to be worth a trial.


class Planner:
    """It is told what steps cost, and has no clock.

    `max_depth` is that of the drafter's deepest tree, or 0 without one. `buckets` are the row counts to which a GPU
    pads its steps.
    """

    def __init__(self, max_depth: int, buckets: Sequence[int] = ()) -> None:
        self.acceptance = AcceptanceStats()
        self.depth = max(max_depth, 1)  # How many levels the drafter drafts now.
        self.min_score = 0.0  # The drafter's least log-probability at which a node gets children.
        self._has_drafter = max_depth > 0
        self._target_cost = CostModel(_GPU_KNEE if buckets else _TARGET_KNEE, buckets)
        self._first_pass_cost = CostModel(_GPU_KNEE if buckets else _DRAFTER_KNEE)
        self._later_pass_cost = CostModel(_GPU_KNEE if buckets else _DRAFTER_KNEE)
        self._with_drafter = RecentRows(_HOPEFUL_PROBS)
        self._fed_nodes = RecentRows(np.pad([1, 1], (0, MAX_DEPTH - 2)))
        self._without_drafter = RecentRows(np.zeros(WIDTH))  # The same steps' suffix drafts.
        self._suffixes_alone = RecentRows(np.zeros(WIDTH))  # Those of the latest steps.
        self._batch_size = 0
        self._num_steps = 0
        self._next_revision = 0
        self._trial_budget = 0.0
        self._trial_steps_left = 0
        self._trial_unread = 0
        self.set_load(1)

    @property
    def may_draft(self) -> bool:
        """False when `choose_readers` would surely choose nobody."""
        return bool(self.policy.drafter_saving) or self.policy.drafter_could_pay

    def observe_step(self, cost: StepCost) -> None:
        self._num_steps += 1
        self._target_cost.observe(cost.target_rows, cost.target_seconds)
        if cost.first_pass_rows:
            self._first_pass_cost.observe(cost.first_pass_rows, cost.first_pass_seconds)
        if passes := len(cost.later_pass_rows):
            self._later_pass_cost.observe(sum(cost.later_pass_rows) / passes, cost.later_pass_seconds / passes)
        if self.policy.drafter_could_pay:
            self._trial_budget += _TRIAL_SHARE * cost.target_seconds

    def observe_trees(
        self,
        accept_probs: np.ndarray,
        suffix_probs: np.ndarray,
        depths: np.ndarray,
        from_drafter: np.ndarray,
        fed_nodes: np.ndarray,
    ) -> None:
        """Takes a row for each sequence that has new drafts, with its drafts likeliest first and padded with 0."""
        self._suffixes_alone.add(suffix_probs)
        has_drafted = fed_nodes[:, 0] > 0
        if has_drafted.any():
            self._with_drafter.add(accept_probs[has_drafted])
            self._without_drafter.add(suffix_probs[has_drafted])
            self._fed_nodes.add(fed_nodes[has_drafted])

    def set_load(self, batch_size: int) -> None:
        """Call before each step. It chooses its policy again when the load has changed, and every so often."""
        if abs(batch_size - self._batch_size) < batch_size / 8 and self._num_steps < self._next_revision:
            return
        self._batch_size = batch_size
        self._next_revision = self._num_steps + min(1 + self._num_steps // 3, _STEPS_PER_POLICY)
        plain_seconds = self._target_cost.seconds(batch_size) / batch_size
        token_seconds, rows = self._simulate(self._suffixes_alone.rows)
        saving = 0.0
        could_pay = False
        if self._has_drafter:
            could_pay = plain_seconds > _MIN_SPEED_UP * self._simulate(np.tile(_HOPEFUL_PROBS, (NUM_TREES, 1)))[0]
            seconds_with, rows_with = self._simulate(self._with_drafter.rows, self._drafting_seconds())
            seconds_without, _ = self._simulate(self._without_drafter.rows)
            if seconds_without > _MIN_SPEED_UP * seconds_with:
                saving = seconds_without - seconds_with
                token_seconds = seconds_with
                rows = rows_with
        row_seconds = (self._target_cost.seconds(rows + 1) - self._target_cost.seconds(max(rows - 1, 0))) / 2
        drafts_pay = plain_seconds > _MIN_SPEED_UP * token_seconds
        self.policy = Policy(token_seconds, row_seconds, saving, drafts_pay, could_pay)
        num_growing = max(_GROWING_SHARE * batch_size, 1)
        child_seconds = self._later_pass_seconds(num_growing) / num_growing + row_seconds
        top_accept_prob = max(float(self._with_drafter.rows[:, 0].mean()), 0.001)
        self.min_score = math.log(max(child_seconds / (top_accept_prob * token_seconds), 0.1))

    def choose_drafts(self, accept_probs: np.ndarray, rows: int, spare_rows: int) -> np.ndarray:
        """How many of each sequence's drafts, which come likeliest first, to add to a step of `rows` rows."""
        owners, places = np.nonzero(accept_probs > _MIN_ACCEPT_PROB)
        probs = accept_probs[owners, places]
        offers = np.argsort(-probs, kind="stable")[:spare_rows]
        gains = np.append(0, probs[offers]).cumsum() * self.policy.token_seconds
        total = (gains - self._target_cost.seconds_of_each(rows + np.arange(len(gains)))).argmax()
        return np.bincount(owners[offers[:total]], minlength=len(accept_probs))

    def draft_budget(self, num_sequences: int, rows: int, spare_rows: int) -> int:
        """The most drafts that each sequence may verify, in a step that is scheduled before its drafts are known."""
        trees = self._with_drafter if self.policy.drafter_saving else self._suffixes_alone
        probs = -np.sort(-trees.rows).mean(0)[: spare_rows // max(num_sequences, 1)]
        gains = np.append(0, probs[probs > _MIN_ACCEPT_PROB]).cumsum() * num_sequences * self.policy.token_seconds
        return int((gains - self._target_cost.seconds_of_each(rows + num_sequences * np.arange(len(gains)))).argmax())

    def choose_readers(self, num_unread: np.ndarray, num_to_come: np.ndarray, is_prefilling: np.ndarray) -> np.ndarray:
        """The sequences to draft for: those whose remaining tokens repay the drafter's reading of their text."""
        reading = self._reading_seconds(num_unread)
        chosen = reading < num_to_come * self.policy.drafter_saving
        if chosen.any():
            self._trial_budget = self._trial_steps_left = 0
        elif len(chosen) and self.may_draft:
            cheapest = num_unread.argmin()
            chosen[cheapest] = self._takes_trial_step(num_unread[cheapest], reading[cheapest], is_prefilling[cheapest])
        return chosen

    def _takes_trial_step(self, num_unread: int, reading_seconds: float, is_prefilling: bool) -> bool:
        """The text or the machine may have changed since the drafter last ran, so now and then it gets a trial."""
        # Reading a long text takes several steps, and is paid for in the first.
        is_paid_for = self._trial_steps_left and num_unread <= self._trial_unread
        seconds = self._first_pass_seconds(1) + (0 if is_paid_for else reading_seconds)
        if seconds > self._trial_budget + (self._target_cost.seconds(1) if self._trial_steps_left else 0):
            self._trial_steps_left = 0
            return False
        if not self._trial_steps_left:
            self._trial_steps_left = _TRIAL_STEPS
            self.acceptance.loosen()
            self._first_pass_cost.loosen()
        self._trial_budget -= seconds
        self._trial_unread = num_unread
        if not (is_prefilling or num_unread):
            self._trial_steps_left -= 1
        return True

    def _simulate(self, trees: np.ndarray, drafting_seconds: float = 0) -> tuple[float, float]:
        """The seconds a token and the rows a step, if steps at the present load were made of these trees."""
        size = self._batch_size
        drafts = np.append(0, -np.sort(-trees[trees > _MIN_ACCEPT_PROB]))
        rows = size * (1 + np.arange(len(drafts)) / len(trees))
        tokens = size * (1 + drafts.cumsum() / len(trees))
        token_seconds = (self._target_cost.seconds_of_each(rows) + drafting_seconds) / tokens
        best = token_seconds.argmin()
        return float(token_seconds[best]), float(rows[best])

    def _drafting_seconds(self) -> float:
        size = self._batch_size
        fed = self._fed_nodes.rows[:, 1:]
        chances = 1 - (fed == 0).mean(0) ** size
        passes = zip(chances, size * fed.mean(0), strict=True)
        later_seconds = sum(chance * self._later_pass_seconds(rows / chance) for chance, rows in passes if chance)
        return self._first_pass_seconds(size * (1 + self._with_drafter.rows[:, 0].mean())) + later_seconds

    def _first_pass_seconds(self, rows: float) -> float:
        """What was never timed is taken to be free, so that it is tried."""
        return self._first_pass_cost.seconds(rows) if self._first_pass_cost.is_measured else 0

    def _later_pass_seconds(self, rows: float) -> float:
        """At most a first pass's time, or else one stall could keep later passes from ever being timed again."""
        if not self._later_pass_cost.is_measured:
            return self._first_pass_seconds(rows) / 2
        return min(self._later_pass_cost.seconds(rows), self._first_pass_seconds(rows))

    def _reading_seconds(self, num_unread: np.ndarray) -> np.ndarray:
        cost = self._first_pass_cost
        return (cost.seconds_of_each(num_unread + 1) - cost.seconds(1)) * cost.is_measured
