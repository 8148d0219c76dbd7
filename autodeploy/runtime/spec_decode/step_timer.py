"""Counts the rows of a step and times its parts, for the planner."""

import time
from collections.abc import Callable

import numpy as np

from autodeploy.runtime.batch import Batch
from autodeploy.runtime.model_runner import ModelRunner
from autodeploy.runtime.spec_decode.costs import StepCost


class StepTimer:
    """A step's time runs to its commit, from its start or from the commit of the step that it overlapped."""

    def __init__(self, runner: ModelRunner, clock: Callable[[], float] = time.perf_counter) -> None:
        self._runner = runner
        self._clock = clock
        self._stopped_at = 0.0
        self._drafter_seconds = runner.drafter_seconds()

    def start(self, batch: Batch, num_rows: int) -> None:
        batch.started = self._clock(), num_rows, self._runner.num_captures

    def stop(self, batch: Batch, fed_nodes: np.ndarray | None) -> StepCost | None:
        """`None` if a CUDA graph was captured meanwhile. `fed_nodes` are by depth, and only given with a drafter."""
        started_at, num_rows, num_captures = batch.started
        began_at, self._stopped_at = max(started_at, self._stopped_at), self._clock()
        cost = StepCost(num_rows, self._stopped_at - began_at)
        if fed_nodes is not None:
            cost = self._with_drafter(cost, batch, fed_nodes)
        return None if self._runner.num_captures > num_captures else cost

    def _with_drafter(self, cost: StepCost, batch: Batch, fed_nodes: np.ndarray) -> StepCost:
        reads = batch.draft_limit > 0
        if not np.count_nonzero(reads | (batch.draft_backlog > 0)):
            return cost
        before, self._drafter_seconds = self._drafter_seconds, self._runner.drafter_seconds()
        first_seconds = self._drafter_seconds.first_pass - before.first_pass
        later_seconds = self._drafter_seconds.later_passes - before.later_passes
        first_rows = int((batch.draft_backlog + reads * (batch.num_prefill + batch.num_new)).sum())
        later_rows = fed_nodes[1 : batch.draft_depth.max()].tolist()
        return StepCost(
            target_rows=cost.target_rows,
            target_seconds=cost.target_seconds - first_seconds - later_seconds,
            first_pass_rows=first_rows if fed_nodes[0] else 0,
            first_pass_seconds=first_seconds,
            # A GPU runs every pass, even without rows.
            later_pass_rows=later_rows if self._runner.row_buckets else list(filter(None, later_rows)),
            later_pass_seconds=later_seconds,
        )
