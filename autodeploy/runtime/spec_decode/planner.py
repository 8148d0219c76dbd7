"""The planner of automatic speculation: whether and how far to draft, and which drafts to verify.

It prices everything in seconds. An accepted draft saves the time that a token takes at the present load, and a
verified one costs its row.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autodeploy.runtime.spec_decode.acceptance import AcceptanceStats
from autodeploy.runtime.spec_decode.costs import Costs, StepCost
from autodeploy.runtime.spec_decode.forecast import MIN_ACCEPT_PROB, Forecast, Prices, mean_tree
from autodeploy.runtime.spec_decode.growth import Growth, Limits
from autodeploy.runtime.spec_decode.readers import Trials, profitable_readers
from autodeploy.runtime.spec_decode.recent_trees import HOPEFUL_PROBS, DrafterTrees, RecentRows, hopeful_trees

_STEPS_PER_POLICY = 24
_SECONDS_PER_POLICY = 0.05  # Or revising it would be much of the time of very short steps.
_MIN_SPEED_UP = 1.02  # What a source of drafts must promise over doing without it.
_TREES_PER_STEP = 16  # The most that are learnt from.
_KNOWN_STRIDE = 3  # Of a well-known drafter, one tree in this many is learnt from.
_SAVING_ERROR = 0.3  # Of a token's time, how far one tree's saving may be from the mean.
_PREFILL_WEIGHT = 0.7  # Reading counts for less before the first token than as a stall in mid-answer.
_POOR_FIRST_PROB = 0.5  # A drafter that is right less often starts each trial afresh.


class Policy(NamedTuple):
    token_seconds: float  # What a token takes at the present load.
    drafts_pay: bool  # Whether the drafts at hand repay even looking for them.
    drafter_could_pay: bool  # Whether rows are cheap enough for a good drafter to be worth a trial.
    drafter_saving: float  # The seconds that the drafter saves on each token, or 0 if it should not run.
    shared_seconds: float  # A token's share of what the drafter takes however few it drafts for.


class Planner:
    """It is told what steps cost, and has no clock.

    `max_depth` is that of the drafter's deepest tree, or 0 without one. `buckets` are the row counts to which a GPU
    pads its steps.
    """

    def __init__(self, max_depth: int, buckets: Sequence[int] = ()) -> None:
        self.acceptance = AcceptanceStats()
        self._has_drafter = max_depth > 0
        self._costs = Costs(buckets)
        self._max_depth = max(max_depth, 1)
        self.start_over()

    def start_over(self) -> None:
        """Forgets how good drafts were, but not what steps cost."""
        self.acceptance.forget()
        self._growth = Growth(self._costs, self._max_depth)
        self._trials = Trials()
        stand_ins = hopeful_trees()
        self._drafter_trees = RecentRows(*stand_ins)
        self._suffix_trees = RecentRows(stand_ins.suffix_probs)
        self._is_drafting = False  # Trials aside.
        self._batch_size = 0
        self._num_steps = 0
        self._next_revision = 0
        self.set_load(1)

    @property
    def depth(self) -> int:
        """How many levels the drafter drafts now."""
        return self._limits.depth

    @property
    def min_score(self) -> float:
        """The drafter's least log-probability at which a node gets children."""
        return self._growth.score_of(self._limits.min_prob)

    @property
    def may_draft(self) -> bool:
        """False when `choose_readers` would surely choose nobody."""
        return self.policy.drafter_saving > 0 or (self.policy.drafter_could_pay and self._trials.is_possible)

    def observe_step(self, cost: StepCost) -> None:
        self._num_steps += 1
        self._costs.observe(cost)
        if self.policy.drafter_could_pay:
            self._trials.on_step(cost.target_seconds, cost.first_pass_seconds + cost.later_pass_seconds)

    def observe_trees(
        self,
        accept_probs: np.ndarray,
        suffix_probs: np.ndarray,
        depths: np.ndarray,
        from_drafter: np.ndarray,
        fed_nodes: np.ndarray,
    ) -> None:
        """Takes a row for each sequence that has looked for drafts, with those likeliest first and padded with 0.

        `fed_nodes` counts the nodes of each depth that have children from the drafter, from the root on.
        """
        self._suffix_trees.add(suffix_probs[self._sample(len(suffix_probs))])
        drafted = fed_nodes[:, 0].nonzero()[0]
        # Requests differ, so a running drafter is judged by trees that are spread over several.
        is_known = self._is_drafting and self._drafter_trees.is_full
        rows = drafted[self._sample(len(drafted), _KNOWN_STRIDE if is_known else 1)]
        if not len(rows):
            return
        levels = depths[rows] * from_drafter[rows]
        depth_limits = np.full((len(rows), 1), self.depth)
        trees = DrafterTrees(accept_probs[rows], suffix_probs[rows], levels, fed_nodes[rows], depth_limits)
        self._drafter_trees.add(*trees)
        self._growth.calibrate(trees, self._limits)
        self._trials.on_trees(len(rows))

    def set_load(self, batch_size: int) -> None:
        """Call before each step. It chooses its policy again when the load has changed, and every so often."""
        if abs(batch_size - self._batch_size) < batch_size / 8 and self._num_steps < self._next_revision:
            return
        self._batch_size = batch_size
        most_steps = max(_STEPS_PER_POLICY, int(_SECONDS_PER_POLICY / self._costs.target(batch_size)))
        self._next_revision = self._num_steps + min(1 + self._num_steps // 3, most_steps)
        self._trials.forget_offer()
        self._revise_policy()

    def choose_drafts(self, accept_probs: np.ndarray, rows: int, spare_rows: int) -> np.ndarray:
        """How many of each sequence's drafts, which come likeliest first, to add to a step of `rows` rows."""
        owners, places = np.nonzero(accept_probs > MIN_ACCEPT_PROB)
        probs = accept_probs[owners, places]
        offers = np.argsort(-probs)[:spare_rows]
        total = self._num_worth_verifying(probs[offers], rows, 1)
        return np.bincount(owners[offers[:total]], minlength=len(accept_probs))

    def draft_budget(self, num_sequences: int, rows: int, spare_rows: int) -> int:
        """The most drafts that each sequence may verify, in a step that is scheduled before its drafts are known."""
        step = num_sequences, rows, spare_rows
        if step not in self._budgets:
            affordable = mean_tree(self._expected_trees)[: spare_rows // max(num_sequences, 1)]
            self._budgets[step] = self._num_worth_verifying(affordable, rows, num_sequences)
        return self._budgets[step]

    def choose_readers(self, num_unread: np.ndarray, num_to_come: np.ndarray, is_prefilling: np.ndarray) -> np.ndarray:
        """The sequences to draft for: those whose remaining tokens repay the drafter's reading of their text."""
        if not (len(num_unread) and self.may_draft):
            return np.zeros(len(num_unread), bool)
        savings = np.full(len(num_unread), self.policy.drafter_saving)
        if num_unread.any():
            savings -= self._reading_seconds(num_unread, is_prefilling) / np.maximum(num_to_come, 1)
            savings -= self._saving_error * (num_unread > 1)  # Time that luck has lured into reading is lost.
        chosen = profitable_readers(savings, self.policy.shared_seconds)
        if chosen.any() != self._is_drafting:
            self._is_drafting = not self._is_drafting
            self._next_revision = 0
        if not self._is_drafting:
            return self._trial_readers(num_unread)
        self._trials.cancel()
        return chosen

    @property
    def _limits(self) -> Limits:
        return self._growth.trial_limits if self._trials.is_running else self._growth.limits

    @property
    def _saving_error(self) -> float:
        return _SAVING_ERROR * self.policy.token_seconds / math.sqrt(self._drafter_trees.count)

    def _reading_seconds(self, num_unread: np.ndarray, is_prefilling: np.ndarray) -> np.ndarray:
        seconds = self._costs.first_pass(num_unread + 1) - self._costs.first_pass(1)
        return np.where(is_prefilling, _PREFILL_WEIGHT * seconds, seconds)

    def _trial_readers(self, num_unread: np.ndarray) -> np.ndarray:
        """In a trial, the sequence with the least to read, and any with nothing."""
        cheapest = num_unread.argmin()
        was_running = self._trials.is_running
        self._trials.offer(int(num_unread[cheapest]), float(self._costs.first_pass(num_unread[cheapest] + 1)))
        if self._trials.is_running and not was_running:
            self._doubt_drafter()
        chosen = num_unread == 0
        chosen[cheapest] = True
        return np.asarray(chosen & self._trials.is_running)

    def _doubt_drafter(self) -> None:
        """Lets a trial outweigh what is held against the drafter."""
        self._costs.doubt_drafter()
        if DrafterTrees(*self._drafter_trees.tables).first_probs.mean() < _POOR_FIRST_PROB:
            self.acceptance.loosen()
            self._drafter_trees.forget_most()

    def _sample(self, count: int, least_stride: int = 1) -> slice:
        stride = max(count // _TREES_PER_STEP + 1, least_stride)
        return slice(self._num_steps % stride, None, stride)

    def _num_worth_verifying(self, accept_probs: np.ndarray, rows: int, copies: int) -> int:
        """Of drafts that come likeliest first, `copies` of each. Rows differ in cost, so every total is weighed."""
        if not len(accept_probs):
            return 0
        gains = np.append(0, accept_probs).cumsum() * (copies * self.policy.token_seconds)
        return int((gains - self._costs.target(rows + copies * np.arange(len(gains)))).argmax())

    def _revise_policy(self) -> None:
        forecast = Forecast(self._costs, self._batch_size)
        plain_seconds = float(self._costs.target(self._batch_size)) / self._batch_size
        idle_seconds = self._costs.idle_drafter_share * plain_seconds * self._batch_size
        could_pay = self._has_drafter and plain_seconds > _MIN_SPEED_UP * forecast.chain_token_seconds(HOPEFUL_PROBS)
        saving = shared_seconds = 0.0
        if could_pay:
            recent, old_depth = DrafterTrees(*self._drafter_trees.tables), self.depth
            trees, prices = self._growth.revise(recent, forecast, self._num_steps)
            if self._costs.is_gpu and self.depth > old_depth:
                self._drafter_trees.forget_most()  # Shallow trees would hold the budget down.
            seconds_without = forecast.prices(recent.without_drafter(), idle_seconds).token_seconds
            if seconds_without > _MIN_SPEED_UP * prices.token_seconds:
                saving = seconds_without - prices.token_seconds
                shared_seconds = self._shared_seconds(trees, prices, idle_seconds)
        if saving and self._is_drafting:
            self._expected_trees, drafts_pay = trees.accept_probs, True
        else:
            [self._expected_trees] = self._suffix_trees.tables
            prices = forecast.prices(self._expected_trees, idle_seconds)
            drafts_pay = plain_seconds * (1 + self._costs.idle_drafter_share) > _MIN_SPEED_UP * prices.token_seconds
        self.policy = Policy(prices.token_seconds, drafts_pay, could_pay, saving, shared_seconds)
        self._budgets: dict[tuple[int, int, int], int] = {}

    def _shared_seconds(self, trees: DrafterTrees, prices: Prices, idle_seconds: float) -> float:
        """The drafter's time for a step, extrapolated from all sequences through one to none, for each token."""
        for_one = self._costs.drafting(1, trees.fed_nodes, trees.num_tokens)
        for_none = for_one - (prices.drafter_seconds - for_one) / max(self._batch_size - 1, 1)
        return max(for_none - idle_seconds, 0) * prices.token_seconds / prices.step_seconds
