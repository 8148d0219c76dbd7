"""Counts the rows of a step and times its parts, for the planner."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from autodeploy.runtime.batch import Batch
from autodeploy.runtime.model_runner import ModelRunner


class StepCost(NamedTuple):
    """The rows and the seconds of a step's parts. The target's seconds include the host's work."""

    target_rows: int
    target_seconds: float
    first_pass_rows: int = 0  # Of the drafter, if it drafted.
    first_pass_seconds: float = 0.0
    later_pass_rows: Sequence[int] = ()  # Of each such pass.
    later_pass_seconds: float = 0.0


class StepTimer:
    """Times a step from the end of its scheduling to the end of its commit."""

    def __init__(self, runner: ModelRunner, clock: Callable[[], float] = time.perf_counter) -> None:
        self._runner = runner
        self._clock = clock
        self.start([])

    def start(self, batch: Batch) -> None:
        self._started_at = self._clock()
        self._num_captures = self._runner.num_captures
        reading = [s for s in batch if s.draft_plan.num_backlog or s.draft_plan.max_draft_seq_len]
        self._first_pass_rows = sum(s.draft_plan.num_backlog + s.num_prefill for s in reading)
        self._drafter_seconds = self._runner.drafter_seconds() if reading else None
        self._fed_nodes: Counter[int] = Counter()

    def on_drafted(self, num_new_tokens: int, fed_nodes: Counter[int]) -> None:
        """The drafter has read a sequence's new tokens, and was then run on so many nodes of each depth."""
        self._first_pass_rows += num_new_tokens
        self._fed_nodes += fed_nodes

    def stop(self, batch: Batch) -> StepCost | None:
        """`None` for a step that had to capture its CUDA graph."""
        if self._runner.num_captures > self._num_captures:
            return None
        first_seconds = later_seconds = 0.0
        if before := self._drafter_seconds:
            after = self._runner.drafter_seconds()
            first_seconds = after.first_pass - before.first_pass
            later_seconds = after.later_passes - before.later_passes
        return StepCost(
            target_rows=sum(scheduled.num_rows for scheduled in batch),
            target_seconds=self._clock() - self._started_at - first_seconds - later_seconds,
            first_pass_rows=self._first_pass_rows if self._fed_nodes else 0,
            first_pass_seconds=first_seconds,
            later_pass_rows=[rows for depth, rows in self._fed_nodes.items() if depth],
            later_pass_seconds=later_seconds,
        )
