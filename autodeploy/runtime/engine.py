"""The loop that schedules, runs and commits steps, on a thread that lives while there are requests."""

import atexit
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from autodeploy.core.errors import RankError
from autodeploy.core.step import StepInputs, StepOutputs
from autodeploy.kernels.native import StopFlag
from autodeploy.runtime.batch import apply_outputs, build_inputs
from autodeploy.runtime.drafting.coordinator import Coordinator
from autodeploy.runtime.helper import Helper
from autodeploy.runtime.request import Request
from autodeploy.runtime.scheduler import Scheduler, Work

Step = Callable[[StepInputs, int], StepOutputs]
"""Runs one step on a number of threads."""


class Census(NamedTuple):
    running: int
    waiting: int
    cache_use: float


_ENGINES: "weakref.WeakSet[Engine]" = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A thread that is still inside torch when the interpreter ends would abort the process."""
    for engine in list(_ENGINES):
        engine.shutdown()


class Engine:
    """`stop` is the flag that interrupts `step`. With `overlap`, a helper thread does the host's work during a step.

    That is the text and delivery of the previous step's tokens, and what can be done of the next step's scheduling.
    """

    def __init__(
        self, step: Step, stop: StopFlag, scheduler: Scheduler, drafting: Coordinator | None, *, overlap: bool
    ) -> None:
        self.step, self.scheduler = step, scheduler  # The scheduler is the helper's during a step, else the loop's.
        self._stop, self.drafting, self._overlap = stop, drafting, overlap
        self._lock = threading.RLock()  # Guards the flag and the next six.
        self._arrivals: list[Request] = []
        self._aborted: set[Request] = set()
        self._batch: list[Work] = []
        self._thread: threading.Thread | None = None
        self._looping = self._closed = False
        self._threads = 1
        self.on_shutdown: Callable[[], object] = lambda: None
        self.check_ranks: Callable[[], object] = lambda: None
        self._fault: BaseException | None = None
        _ENGINES.add(self)

    @property
    def failure(self) -> BaseException | None:
        """Why it cannot serve: a shutdown, a lost rank, or a fault that no step has since got past."""
        try:
            self.check_ranks()
        except RankError as error:
            return error
        return RuntimeError("this LLM has been shut down") if self._closed else self._fault

    def census(self) -> Census:
        scheduler = self.scheduler
        with self._lock:
            waiting, pool = len(scheduler.waiting) + len(self._arrivals), scheduler.pool
            return Census(len(scheduler.running), waiting, 1 - pool.free / pool.count)

    def submit(self, requests: Iterable[Request]) -> None:
        with self._lock:
            if self._closed:
                raise RuntimeError("this LLM has been shut down")
            self._arrivals += requests
            self._threads = torch.get_num_threads()  # Read here, since torch keeps the setting per thread.
            if not self._looping:
                self._thread = threading.Thread(target=self._loop, name="autodeploy-engine", daemon=True)
                self._thread.start()
                self._looping = True

    def abort(self, requests: Iterable[Request]) -> None:
        """Ends them before the next step. The running step is interrupted if it is now of use to nobody."""
        with self._lock:
            self._aborted.update(request for request in requests if not request.finished)
            if self._batch and all(work.request in self._aborted for work in self._batch):
                self._stop.value = 1

    def wait_until_idle(self) -> None:
        if (thread := self._thread) is not None:
            thread.join()

    def shutdown(self) -> None:
        """Aborts every request, and returns once the running kernel has ended."""
        with self._lock:
            self._closed, self._stop.value = True, 1
        self.wait_until_idle()
        vars(self).pop("step", None)  # Streams outlive the engine, and must not keep the weights.
        self.drafting = None
        self.on_shutdown()

    def _loop(self) -> None:
        helper = None
        try:
            helper = Helper() if self._overlap else None
            while batch := self._next_batch():
                self._run(batch, helper)
        except BaseException as error:  # Nobody may be left waiting, and the next request must start a new loop.
            with self._lock:
                self._fault = error
                self._take_arrivals()
                for request in (*self.scheduler.running, *self.scheduler.waiting):
                    request.end(error=error)
                self._batch, self._looping = [], False
        finally:
            if helper:
                helper.close()

    def _run(self, batch: list[Work], helper: Helper | None) -> None:
        try:
            if drafting := self.drafting:
                batch = drafting.plan(batch)
            inputs = build_inputs(batch)
            if helper:
                helper.start(functools.partial(self._beside, batch))
            try:
                outputs = self.step(inputs, self._threads)
            finally:
                if helper:
                    helper.wait()
            self._fault = None
            are_finite = apply_outputs(batch, outputs, drafting.propose if drafting else None)
            if drafting:
                drafting.finish(batch)
                drafting.watch.after_step(finite=are_finite)
        except BaseException as error:  # It reaches the callers whose requests were in the step; the rest go on.
            if not isinstance(error, InterruptedError | MemoryError | Warning):
                self._fault = error
            for work in batch:
                work.request.end(error=None if isinstance(error, InterruptedError) else error)
        for work in batch:
            if work.request.finished or not helper:
                work.request.publish()

    def _beside(self, batch: list[Work]) -> None:
        for request in self.scheduler.running:
            request.publish()
        self._take_arrivals()
        self.scheduler.prepare(batch)

    def _take_arrivals(self) -> None:
        with self._lock:
            self.scheduler.waiting += self._arrivals
            self._arrivals = []

    def _next_batch(self) -> list[Work]:
        with self._lock:
            self._take_arrivals()
            for request in (*self.scheduler.running, *self.scheduler.waiting) if self._closed else list(self._aborted):
                request.end()
            if self._aborted:
                self.scheduler.waiting = deque(request for request in self.scheduler.waiting if not request.finished)
            self._aborted, self._stop.value = {request for request in self._aborted if not request.finished}, 0
            previous, self._batch = self._batch, self.scheduler.schedule()
            for work in previous:
                if not work.request.pages:  # It has been preempted.
                    work.request.publish()
            self._looping = bool(self._batch)
            return self._batch
