"""The planner of automatic speculation: whether and how far to draft, and which drafts to verify.

It prices everything in seconds. An accepted draft saves the time that a token takes at the present load, and a
verified one costs its row.
"""

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from autodeploy.runtime.spec_decode.acceptance import AcceptanceStats, Candidate
from autodeploy.runtime.spec_decode.costs import CostModel
from autodeploy.runtime.spec_decode.step_timer import StepCost

T = TypeVar("T")

_TARGET_KNEE = 6
_DRAFTER_KNEE = 3
_GPU_KNEE = 128
_RECENT_TREES = 32
_STEPS_PER_POLICY = 24
_MIN_SPEED_UP = 1.03  # What speculation must promise over doing without it.
_GROWING_SHARE = 0.3  # Of the sequences, those that take part in a later pass of the drafter and share its cost.
_PREFILL_WEIGHT = 0.5  # Time before the first token counts for less than a stall in mid-answer.
_TRIAL_SHARE = 0.01  # Of the time, for trying an idle drafter.
_TRIAL_STEPS = 16


class RecentTree(NamedTuple):
    """The acceptance probabilities of one tree's drafts, and the nodes of each depth that the drafter was run on."""

    accept_probs: Sequence[float] = ()
    fed_nodes: Mapping[int, int] = {}


_HOPEFUL_TREE = RecentTree([0.75, 0.5], {0: 1, 1: 1})  # Stands in for a drafter until it has been tried.


class Policy(NamedTuple):
    token_seconds: float  # What a token takes at the present load.
    row_seconds: float  # What one more row adds to a step.
    drafter_saving: float  # The seconds that the drafter saves on each token, or 0 if it should not run.
    drafts_pay: bool  # Whether the drafts at hand repay even looking for them.
    drafter_could_pay: bool  # Whether rows are cheap enough for a good drafter to be worth a trial.


class Reader(NamedTuple):
    """A sequence as the drafter sees it: the tokens that it has yet to read, and a guess at those still to come."""

    num_unread: int
    num_to_come: int
    is_prefilling: bool = False


class Planner:
    """It is told what steps cost, and has no clock. `buckets` are the row counts to which a GPU pads them."""

    def __init__(self, has_drafter: bool, buckets: Sequence[int] = ()) -> None:
        self.acceptance = AcceptanceStats()
        self._has_drafter = has_drafter
        self._target_cost = CostModel(_GPU_KNEE if buckets else _TARGET_KNEE, buckets)
        self._first_pass_cost = CostModel(_GPU_KNEE if buckets else _DRAFTER_KNEE)
        self._later_pass_cost = CostModel(_GPU_KNEE if buckets else _DRAFTER_KNEE)
        self._with_drafter = deque([_HOPEFUL_TREE] * _RECENT_TREES, _RECENT_TREES)
        self._without_drafter = deque([RecentTree()] * _RECENT_TREES, _RECENT_TREES)  # The same steps' suffix drafts.
        self._suffixes_alone = deque([RecentTree()] * _RECENT_TREES, _RECENT_TREES)  # Those of the latest steps.
        self._top_accept_prob = 0.7  # A running mean, for the drafter's first draft.
        self._batch_size = 0
        self._num_steps = 0
        self._next_revision = 0
        self._trial_budget = 0.0
        self._trial_steps_left = 0
        self._trial_unread = 0
        self.set_load(1)

    def observe_step(self, cost: StepCost) -> None:
        self._num_steps += 1
        self._target_cost.observe(cost.target_rows, cost.target_seconds)
        if cost.first_pass_rows:
            self._first_pass_cost.observe(cost.first_pass_rows, cost.first_pass_seconds)
        if passes := len(cost.later_pass_rows):
            self._later_pass_cost.observe(sum(cost.later_pass_rows) / passes, cost.later_pass_seconds / passes)
        if self.policy.drafter_could_pay:
            self._trial_budget += _TRIAL_SHARE * cost.target_seconds

    def observe_tree(self, candidates: Sequence[Candidate], fed_nodes: Mapping[int, int]) -> None:
        """Takes what `merge` returned. `fed_nodes` is as in `RecentTree`, and empty if the drafter did not run."""
        drafts = candidates[1:]
        self._suffixes_alone.append(RecentTree([draft.suffix_prob for draft in drafts if draft.suffix_prob]))
        if fed_nodes:
            self._with_drafter.append(RecentTree([draft.accept_prob for draft in drafts], fed_nodes))
            self._without_drafter.append(self._suffixes_alone[-1])
            top = next((draft.accept_prob for draft in drafts if draft.model_node == 1), 0.001)
            self._top_accept_prob += (top - self._top_accept_prob) / _RECENT_TREES

    def set_load(self, batch_size: int) -> None:
        """Call before each step. It chooses its policy again when the load has changed, and every so often."""
        if abs(batch_size - self._batch_size) < batch_size / 8 and self._num_steps < self._next_revision:
            return
        self._batch_size = batch_size
        self._next_revision = self._num_steps + min(1 + self._num_steps // 3, _STEPS_PER_POLICY)
        plain_seconds = self._target_cost.seconds(batch_size) / batch_size
        token_seconds, rows = self._simulate(self._suffixes_alone)
        saving = 0.0
        could_pay = False
        if self._has_drafter:
            free_drafts = [RecentTree(_HOPEFUL_TREE.accept_probs)]
            could_pay = plain_seconds > _MIN_SPEED_UP * self._simulate(free_drafts)[0]
            seconds_with, rows_with = self._simulate(self._with_drafter)
            seconds_without, _ = self._simulate(self._without_drafter)
            if seconds_without > _MIN_SPEED_UP * seconds_with:
                saving = seconds_without - seconds_with
                token_seconds = seconds_with
                rows = rows_with
        row_seconds = (self._target_cost.seconds(rows + 1) - self._target_cost.seconds(max(rows - 1, 0))) / 2
        drafts_pay = plain_seconds > _MIN_SPEED_UP * token_seconds
        self.policy = Policy(token_seconds, row_seconds, saving, drafts_pay, could_pay)

    @property
    def min_score(self) -> float:
        """The drafter's least log-probability at which a node's child repays a pass of the drafter and a row."""
        num_growing = max(_GROWING_SHARE * self._batch_size, 1)
        seconds = self._later_pass_seconds(num_growing) / num_growing + self.policy.row_seconds
        return math.log(max(seconds / (self._top_accept_prob * self.policy.token_seconds), 0.1))

    def choose_drafts(self, accept_probs: Sequence[Sequence[float]], rows: int, spare_rows: int) -> list[int]:
        """How many of each sequence's drafts, which come likeliest first, to add to a step of `rows` rows."""
        offers = sorted((-prob, owner) for owner, probs in enumerate(accept_probs) for prob in probs)[:spare_rows]
        total = self._num_worth_verifying([-prob for prob, _ in offers], rows, self.policy.token_seconds)
        counts = Counter(owner for _, owner in offers[:total])
        return [counts[owner] for owner in range(len(accept_probs))]

    def choose_readers(self, sequences: Sequence[T], describe: Callable[[T], Reader]) -> list[T]:
        """The sequences to draft for: those whose remaining tokens repay the drafter's reading of their text."""
        if not sequences or not (self.policy.drafter_saving or self.policy.drafter_could_pay):
            return []
        readers = {sequence: describe(sequence) for sequence in sequences}
        if chosen := [key for key, reader in readers.items() if self._repays_reading(reader)]:
            self._trial_budget = self._trial_steps_left = 0
            return chosen
        cheapest = min(readers, key=lambda key: readers[key].num_unread)
        return [cheapest] if self._takes_trial_step(readers[cheapest]) else []

    def _takes_trial_step(self, reader: Reader) -> bool:
        """The text or the machine may have changed since the drafter last ran, so now and then it gets a trial."""
        # Reading a long text takes several steps, and is paid for in the first.
        is_paid_for = self._trial_steps_left and reader.num_unread <= self._trial_unread
        seconds = self._first_pass_seconds(1) + (0 if is_paid_for else self._reading(reader))
        if seconds > self._trial_budget + (self._target_cost.seconds(1) if self._trial_steps_left else 0):
            self._trial_steps_left = 0
            return False
        if not self._trial_steps_left:
            self._trial_steps_left = _TRIAL_STEPS
            self.acceptance.loosen()
            self._first_pass_cost.loosen()
        self._trial_budget -= seconds
        self._trial_unread = reader.num_unread
        if not (reader.is_prefilling or reader.num_unread):
            self._trial_steps_left -= 1
        return True

    def _num_worth_verifying(self, accept_probs: Sequence[float], rows: int, token_seconds: float) -> int:
        """Of drafts that come likeliest first. Rows do not all cost the same, so every total is weighed."""
        gains = itertools.accumulate((prob * token_seconds for prob in accept_probs if prob > 0.04), initial=0.0)
        profits = [gain - self._target_cost.seconds(rows + count) for count, gain in enumerate(gains)]
        return profits.index(max(profits))

    def _simulate(self, trees: Sequence[RecentTree]) -> tuple[float, float]:
        """The seconds a token and the rows a step, if steps at the present load were made of these trees."""
        size = self._batch_size
        supply = itertools.cycle(trees)
        steps = [list(itertools.islice(supply, size)) for _ in range(-(-len(trees) // size))]
        offers = [sorted((prob for tree in step for prob in tree.accept_probs), reverse=True) for step in steps]
        token_seconds = self._target_cost.seconds(size) / size
        for _ in range(3):  # What to verify depends on a token's price, and that on what is verified.
            seconds = tokens = rows = 0.0
            for step, probs in zip(steps, offers, strict=True):
                count = self._num_worth_verifying(probs, size, token_seconds)
                step_tokens = size + sum(probs[:count])
                seconds += self._target_cost.seconds(size + count) + self._drafting_seconds(step, step_tokens)
                tokens += step_tokens
                rows += size + count
            token_seconds = seconds / tokens
        return token_seconds, rows / len(steps)

    def _drafting_seconds(self, step: Sequence[RecentTree], num_new_tokens: float) -> float:
        depths = {depth for tree in step for depth in tree.fed_nodes}
        if not depths:
            return 0
        later_rows = [sum(tree.fed_nodes.get(depth, 0) for tree in step) for depth in depths if depth]
        return self._first_pass_seconds(num_new_tokens) + sum(map(self._later_pass_seconds, later_rows))

    def _first_pass_seconds(self, rows: float) -> float:
        """What was never timed is taken to be free, so that it is tried."""
        return self._first_pass_cost.seconds(rows) if self._first_pass_cost.is_measured else 0

    def _later_pass_seconds(self, rows: float) -> float:
        """At most a first pass's time, or else one stall could keep later passes from ever being timed again."""
        if not self._later_pass_cost.is_measured:
            return self._first_pass_seconds(rows) / 2
        return min(self._later_pass_cost.seconds(rows), self._first_pass_seconds(rows))

    def _repays_reading(self, reader: Reader) -> bool:
        weight = _PREFILL_WEIGHT if reader.is_prefilling else 1
        return weight * self._reading(reader) < reader.num_to_come * self.policy.drafter_saving

    def _reading(self, reader: Reader) -> float:
        return self._first_pass_seconds(reader.num_unread + 1) - self._first_pass_seconds(1)
