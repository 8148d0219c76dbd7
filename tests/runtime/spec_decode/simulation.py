"""An engine without models: a made-up text and drafter, run on a `Machine` under a planner or as a fixed chain."""

from typing import NamedTuple

import numpy as np

from autodeploy.core.tree import MAX_DEPTH
from autodeploy.runtime.spec_decode.costs import StepCost

DEPTH = 8
_ANSWER = 100  # Tokens.
_LEVELS = np.arange(DEPTH)


def observe_chains(planner, accept_probs, suffix_probs=None):
    """Tells a planner of chains from the drafter, a row of probabilities for each, padded with 0."""
    is_draft = (accept_probs > 0).astype(np.int64)
    fed_nodes = np.pad(is_draft, ((0, 0), (0, MAX_DEPTH - is_draft.shape[1])))
    suffix_probs = np.zeros_like(accept_probs) if suffix_probs is None else suffix_probs
    planner.observe_trees(accept_probs, suffix_probs, is_draft.cumsum(1) * is_draft, is_draft, fed_nodes)


class Drafter(NamedTuple):
    """It is right about `rate` of the time. The probabilities that it claims are the true ones to the `modesty`."""

    rate: float
    modesty: float = 1


class FixedChain:
    """Has the planner's part in a simulation."""

    min_score = -np.inf

    def __init__(self, depth):
        self.depth = depth
        self.may_draft = depth > 0

    def choose_drafts(self, accept_probs, rows, spare_rows):
        return np.count_nonzero(accept_probs, axis=1)

    def draft_budget(self, num_sequences, rows, spare_rows):
        return self.depth

    def choose_readers(self, num_unread, num_to_come, is_prefilling):
        return np.ones(len(num_unread), bool)

    def ignore(self, *observed):
        pass

    set_load = observe_step = observe_trees = ignore


class NoisyMachine:
    """Its speed drifts, its timings scatter, and one in 50 is of a stall."""

    def __init__(self, machine):
        self._machine, self._rng, self._drift = machine, np.random.default_rng(0), 0.0

    def timed(self, cost):
        self._drift = 0.99 * self._drift + self._rng.normal(0, 0.02)
        factors = self._rng.lognormal(self._drift, 0.06, 3) * np.where(self._rng.random(3) < 0.02, 3, 1)
        cost = self._machine.timed(cost)
        return cost._replace(
            target_seconds=cost.target_seconds * factors[0],
            first_pass_seconds=cost.first_pass_seconds * factors[1],
            later_pass_seconds=cost.later_pass_seconds * factors[2],
        )


class Simulation:
    """A full batch, in which a new prompt follows each answer. The planner sees noisy times, but the rate is true."""

    def __init__(self, planner, machine, drafter, batch_size, prompt_length=30):
        self._planner, self._machine, self._drafter, self._prompt_length = planner, machine, drafter, prompt_length
        planner.machine = NoisyMachine(machine)
        rng = np.random.default_rng(1)
        self._true_probs = rng.beta(2 * drafter.rate, 2 * (1 - drafter.rate), (batch_size, 8192)).clip(0.001)
        self._is_right = rng.random(self._true_probs.shape) < self._true_probs
        self._positions = np.zeros(batch_size, np.int64)
        self._to_come = 1 + _ANSWER * np.arange(batch_size) // batch_size
        self._unread = np.zeros(batch_size, np.int64)
        self._drafts = np.zeros((batch_size, DEPTH), np.float32)
        self.depths = []  # Of each step in which the drafter ran.

    def rate(self, num_steps):
        """The tokens a second of the next steps."""
        tokens, seconds = np.sum([self._step() for _ in range(num_steps)], 0)
        return tokens / seconds

    def _step(self):
        planner, size = self._planner, len(self._positions)
        is_new = self._to_come <= 0
        self._to_come[is_new], self._unread[is_new], self._drafts[is_new] = _ANSWER, self._prompt_length, 0
        rows = size + self._prompt_length * int(is_new.sum())
        planner.set_load(size)
        if self._machine.buckets:
            counts = planner.draft_budget(int((~is_new).sum()), rows, 512) * ~is_new
        else:
            counts = planner.choose_drafts(self._drafts, rows, 512)
        readers = planner.choose_readers(self._unread, self._to_come, is_new) if planner.may_draft else is_new & False
        is_accepted = self._ahead(self._is_right) & (self._drafts > 0) & (counts[:, None] > _LEVELS)
        gained = 1 + is_accepted.cumprod(1).sum(1)
        self._positions += gained
        self._to_come -= gained
        self._unread += gained
        cost = StepCost(rows + int(counts.sum()), 0, int(self._unread[readers].sum()), 0, self._draft(readers))
        self._unread[readers] = 0
        planner.observe_step(cost)
        true = self._machine.timed(cost)
        return gained.sum(), true.target_seconds + true.first_pass_seconds + true.later_pass_seconds

    def _draft(self, readers):
        """Returns the rows of the later passes."""
        planner, probs = self._planner, self._ahead(self._true_probs).cumprod(1)
        parent_scores = np.pad(self._drafter.modesty * np.log(probs[:, :-1]), ((0, 0), (1, 0)))
        is_drafted = readers[:, None] & (planner.depth > _LEVELS) & (parent_scores >= min(planner.min_score, 0))
        self._drafts = (probs * is_drafted).astype(np.float32)
        if not readers.any():
            return []
        self.depths.append(planner.depth)
        observe_chains(planner, self._drafts[readers])
        return [rows for rows in is_drafted.sum(0)[1 : planner.depth].tolist() if rows or self._machine.buckets]

    def _ahead(self, table):
        return np.take_along_axis(table, self._positions[:, None] + _LEVELS, 1)
