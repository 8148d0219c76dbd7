"""Counts the rows of a step and times its parts, for the planner."""

import time
from collections import Counter
from collections.abc import Callable, Sequence

from autodeploy.core.step import Phase, Tree
from autodeploy.runtime.drafting.planner import Load, Seconds
from autodeploy.runtime.request import Request
from autodeploy.runtime.scheduler import Work


class StepMeter:
    """`phase_seconds` gives the time that steps have spent so far in each `Phase`.

    On a GPU, steps are padded to `buckets`, and `captures` counts those that were the first of their kind.
    """

    def __init__(
        self,
        phase_seconds: Callable[[], Sequence[float]],
        buckets: Sequence[int] = (),
        captures: Callable[[], int] = int,
    ) -> None:
        self._phase_seconds, self.buckets, self._captures = phase_seconds, buckets, captures
        self._requests: list[Request] = []
        self.start([])

    def start(self, batch: list[Work]) -> None:
        self._started, requests = time.perf_counter(), [work.request for work in batch]
        self._requests, self.is_new = requests, requests != self._requests
        self._fed: Counter[int] = Counter()  # The nodes of each level that the drafter was run on.
        self._first_rows, self._captured = 0, self._captures()
        self._before: Sequence[float] | None = None

    def will_read(self, rows: int) -> None:
        """The drafter is about to run, on this many known tokens among others."""
        self._first_rows += rows
        self._before = self._before or self._phase_seconds()

    def has_drafted(self, new: int, tree: Tree) -> None:
        """The drafter has read `new` tokens of a request, and grown `tree` from them."""
        self._first_rows += new
        depths = tree.depths()
        self._fed.update(depths[parent] for parent in {0, *tree.parents[1:]})

    def stop(self, batch: list[Work]) -> tuple[Load, Seconds]:
        first = later = 0.0
        if self._before:
            after = self._phase_seconds()
            first, later = (after[phase] - self._before[phase] for phase in (Phase.FIRST_PASS, Phase.LATER_PASSES))
        load = Load(
            verified=sum(work.rows for work in batch),
            first=self._first_rows if self._fed[0] else 0,
            later=[rows for level, rows in self._fed.items() if level],
            has_prompts=any(work.chunk for work in batch),
            is_new=self.is_new,
            is_cold=self._captures() > self._captured,
        )
        return load, Seconds(first, later, max(time.perf_counter() - self._started - first - later, 0))
