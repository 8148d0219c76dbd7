"""Puts a case's load on an engine, and reads its device's totals before and after a while."""

import gc
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.paced import loads
from benchmarks.paced.cases import Case
from benchmarks.paced.meter import Totals, read_totals
from benchmarks.paced.model import Model
from benchmarks.paced.setup import Pace, Setup

_STEPS = 200
_POLL_SECONDS = 0.1


class Measured(NamedTuple):
    totals: Totals
    tokens: float

    @property
    def busy_share(self) -> float:
        return self.totals.busy_seconds / self.totals.seconds

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.totals.seconds

    @property
    def host_step_seconds(self) -> float:
        """CPU time, which other work on the machine disturbs less than it does the busy share."""
        return (self.totals.cpu_seconds - self.totals.stopped_seconds) / self.totals.steps

    @property
    def busy_step_seconds(self) -> float:
        return self.totals.busy_seconds / self.totals.steps


def _after_steps(load: loads.Load, totals: Path, steps: float, seconds: float) -> Measured:
    """Waits for some seconds, and then until the device has run this many steps in all."""
    time.sleep(seconds)
    load.check()
    while read_totals(totals).steps < steps:
        time.sleep(_POLL_SECONDS)
        load.check()
    return Measured(read_totals(totals), load.count_tokens())


def measure(case: Case, model: Model, pace: Pace | None, seconds: float, steps: int = _STEPS) -> Measured:
    """Warms up for `steps`, then measures at least so many, and `seconds`. Without a `pace`, the device is a GPU."""
    gc.collect()  # The last case's engine must not be freed on this one's time.
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(Path(folder) / "totals", model.vocab_size, pace)
        with (loads.over_http if case.is_served else loads.in_process)(case, model, setup) as load:
            start = _after_steps(load, setup.totals, steps, 0)
            end = _after_steps(load, setup.totals, start.totals.steps + steps, seconds)
    return Measured(end.totals.since(start.totals), end.tokens - start.tokens)
