"""Counts and times the steps of one sequence."""

import time
from dataclasses import replace

from autodeploy.core.outputs import RequestMetrics, add_counts
from autodeploy.core.step import Tree


class MetricsRecorder:
    """`current` is replaced and never changed, so that updates can carry it to other threads."""

    def __init__(self) -> None:
        self.current = RequestMetrics()
        self._started_at: float | None = None
        self._has_work_to_lose = False

    def on_scheduled(self, num_cached: int) -> None:
        self._has_work_to_lose = True
        if self._started_at is None:
            self._started_at = time.perf_counter()
            self.current = replace(self.current, cached_tokens=num_cached)

    def on_preempted(self) -> None:
        """It does not count if no step has run the sequence since it was admitted."""
        if self._has_work_to_lose:
            self._has_work_to_lose = False
            self.current = replace(self.current, preemptions=self.current.preemptions + 1)

    def on_verified(self, tree: Tree, num_accepted: int, regret: float) -> None:
        before = self.current
        depth = max(tree.depths())
        was_accepted = [position < num_accepted for position in range(depth)]
        elapsed = time.perf_counter() - (self._started_at or 0)
        prefill_seconds = before.prefill_seconds if before.steps else elapsed
        self.current = replace(
            before,
            steps=before.steps + 1,
            drafted=before.drafted + len(tree.tokens) - 1,
            accepted=before.accepted + num_accepted,
            drafted_per_position=add_counts(before.drafted_per_position, [1] * depth),
            accepted_per_position=add_counts(before.accepted_per_position, was_accepted),
            asd_regret=before.asd_regret + regret,
            prefill_seconds=prefill_seconds,
            decode_seconds=elapsed - prefill_seconds,
        )
