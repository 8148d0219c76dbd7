"""Keeps the costs and prospects up to date, and decides from them. It is told the times, and has no clock."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autodeploy.runtime.drafting.choices import Costs, Offers, Policy, choose_policy
from autodeploy.runtime.drafting.costs import CostModel, Curve
from autodeploy.runtime.drafting.outlook import THRESHOLDS, Outlook

_TARGET_KNEE, _DRAFTER_KNEE, _GPU_KNEE = 6, 3, 128
_SECONDS_PER_POLICY = 1.5
_TRIAL_SHARE = 0.01  # Of the time, for trying an idle model, and as much for timing other numbers of rows.
_TRIAL_SCALES = np.array([0.5, 0.7, 1.4, 2])
_SURE_ENOUGH = 0.06**2


class Load(NamedTuple):
    """The rows of a step."""

    verified: int
    first: int = 0  # Of the drafter's first pass, if that drafted.
    later: Sequence[int] = ()  # Of each later pass.
    has_prompts: bool = False
    is_new: bool = False  # Whether its requests differ from those of the step before.
    is_cold: bool = False  # Whether it had to capture its graph.


class Seconds(NamedTuple):
    """A step's time: in the drafter's first pass, in its later ones, and in all the rest, the host's work included."""

    first: float
    later: float
    rest: float


class Reader(NamedTuple):
    """A request as the model sees it: the tokens that it has yet to read, and a guess at those still to come."""

    unread: int
    to_come: int


class Planner:
    """`deepest` is 0 if there is no model. `buckets` are the rows to which a GPU pads its steps."""

    def __init__(self, deepest: int, beam: int, buckets: Sequence[int] = ()) -> None:
        self.outlook, self._deepest, self._beam = Outlook(), deepest, beam
        self._verify = CostModel(_GPU_KNEE if buckets else _TARGET_KNEE, buckets)
        self._first, self._later = (CostModel(_GPU_KNEE if buckets else _DRAFTER_KNEE) for _ in range(2))
        self._step = self._due = self._requests = 0
        self._earned = self._allowance = self._row_allowance = self._until_due = 0.0
        self._unlearnt: list[tuple[int, Load, Seconds]] = []
        self._may_try_rows = False
        self._on_trial: Hashable = None
        self.revise(1)

    def observe(self, load: Load, seconds: Seconds) -> None:
        if load.is_cold:
            return
        self._step += 1
        self._unlearnt.append((self._step, load, seconds))
        self._earned, self._until_due = _TRIAL_SHARE * sum(seconds), self._until_due - sum(seconds)
        self._row_allowance = min(self._row_allowance + self._earned, 0)

    def revise(self, requests: int) -> None:
        """Call before each step. It thinks again when the load changes, and otherwise less often the more it knows."""
        if abs(requests - self._requests) < requests / 8 and self._step < self._due and self._until_due > 0:
            return
        self._requests, self._due, self._until_due = requests, self._step + self._step // 3, _SECONDS_PER_POLICY
        self._learn()
        verify, self._may_try_rows = self._verify.curve(self._step), self._step > 2
        # What was never timed is taken to be cheap, so that it is tried.
        first = self._first.curve(self._step) if self._first.is_measured else Curve(verify.rows, 0 * verify.seconds)
        later = self._later.curve(self._step).seconds if self._later.is_measured else first.seconds / 2
        # Trials time only first passes, so this bound is what ends a later pass's bad name.
        self.costs = Costs(verify, first, Curve(first.rows, np.minimum(later, first.seconds)))
        self.policy: Policy = choose_policy(self.costs, self.outlook.prospects(), requests, self._deepest, self._beam)
        self.min_score = self.outlook.score_for(self.policy.threshold)
        # Half of what a few more rows must earn. Drafts that are less likely are not worth following.
        row = (verify.at(requests + 3) - verify.at(requests)) / 3
        self.floor = min(max(self.policy.rate * row / 2, float(THRESHOLDS[0])), 0.5)

    def drafts(self, chances: Sequence[Sequence[float]], rows: int, room: int, *, is_steady: bool) -> list[int]:
        """How many drafts to verify for each request, of `room` in all. `is_steady` says that only those differ from
        the last step, which makes it a fair one to time another number in. That number may exceed the drafts.
        """
        offers = Offers(chances, self.costs.verify, self.policy.rate, rows)
        total = offers.best(room)
        if is_steady and self._may_try_rows and self._row_allowance >= 0:
            total, self._may_try_rows = self._trial(offers, rows, total, room), False
        return offers.counts(total)

    def depths(self, readers: Mapping[Hashable, Reader]) -> list[int]:
        """How deep the model drafts for each request. It leaves out those that it would take too long to read."""
        if self.policy.depth:
            worth = [not r.unread or self._reading(r) < r.to_come * self.policy.saving for r in readers.values()]
            if any(worth):
                self._allowance, self._on_trial = 0, None
                return [self.policy.depth * is_worth for is_worth in worth]
        is_paid = self._on_trial in readers and readers[self._on_trial].unread  # A long text takes several steps.
        if not is_paid and readers and self._deepest:
            self._on_trial = min(readers, key=lambda request: readers[request].unread)
            self._allowance += self._earned
            if (cost := self.costs.first.at(readers[self._on_trial].unread + 1)) <= self._allowance:
                self._allowance -= cost
            else:
                self._on_trial = None
        return [int(request == self._on_trial) for request in readers]

    def _learn(self) -> None:
        for step, load, seconds in self._unlearnt:
            if not (load.has_prompts and self._verify.is_measured):  # A prompt's rows need no logits, and cost less.
                self._verify.observe(load.verified, seconds.rest, step, under_new_load=load.is_new)
            if load.first:
                self._first.observe(load.first, seconds.first, step, under_new_load=load.is_new)
            if passes := len(load.later):
                self._later.observe(sum(load.later) / passes, seconds.later / passes, step, under_new_load=load.is_new)
        self._unlearnt = []

    def _trial(self, offers: Offers, rows: int, total: int, room: int) -> int:
        """The total that would teach the most for what it loses, if the costs nearby are in doubt."""
        totals = np.clip(np.rint((rows + total) * _TRIAL_SCALES).astype(np.int64) - rows, 0, room)
        doubts = self._verify.doubt(rows + total, rows + totals)
        if doubts.max() < _SURE_ENOUGH:
            return total
        losses = np.array([max(offers.worth(total) - offers.worth(other), 0) for other in totals])
        choice = (doubts * (doubts >= _SURE_ENOUGH) / (losses + self.costs.verify(rows) / 4)).argmax()
        self._row_allowance, self._due = -float(losses[choice]), self._step + 1
        return int(totals[choice])

    def _reading(self, reader: Reader) -> float:
        return self.costs.first.at(reader.unread + 1) - self.costs.first.at(1)
