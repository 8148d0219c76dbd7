"""The loop that schedules, runs and commits steps, on a thread that lives while there are requests."""

import atexit
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable

import torch

from autodeploy.core.errors import AutodeployWarning
from autodeploy.core.interfaces import Drafter
from autodeploy.core.step import StepInputs, StepOutputs
from autodeploy.runtime.batch import apply_outputs, build_inputs
from autodeploy.runtime.request import Request
from autodeploy.runtime.scheduler import Scheduler, Work

Step = Callable[[StepInputs, int], StepOutputs]
"""Runs one step on a number of threads."""

_LOOPS: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()
_EXITING = threading.Event()


@atexit.register
def _stop_all() -> None:
    """A thread that is still inside torch when the interpreter ends would abort the process."""
    _EXITING.set()
    for thread in list(_LOOPS):
        thread.join()


class Engine:
    def __init__(self, step: Step, scheduler: Scheduler, drafter: Drafter | None) -> None:
        self.step, self.scheduler, self._drafter = step, scheduler, drafter
        self._lock = threading.Lock()  # Guards the next four. The scheduler belongs to the loop's thread.
        self._arrivals: list[Request] = []
        self._thread: threading.Thread | None = None
        self._looping = self._closed = False
        self._threads = 1
        self._warned_of_drafter = False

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
                _LOOPS.add(self._thread)

    def wait_until_idle(self) -> None:
        if (thread := self._thread) is not None:
            thread.join()

    def shutdown(self) -> None:
        """Aborts every request, and returns once the running step has ended."""
        with self._lock:
            self._closed = True
        self.wait_until_idle()

    def _loop(self) -> None:
        while batch := self._next_batch():
            try:
                outputs = self.step(build_inputs(batch, self._drafter), self._threads)
                if not apply_outputs(batch, outputs) and not self._warned_of_drafter:
                    self._warned_of_drafter = True
                    message = "The drafter's logits are not finite, so its drafts are dropped. Output is unaffected."
                    warnings.warn(message, AutodeployWarning, stacklevel=1)
            except Exception as error:  # It reaches the callers whose requests were in the step; the rest go on.
                for work in batch:
                    work.request.end(error=error)

    def _next_batch(self) -> list[Work]:
        with self._lock:
            self.scheduler.waiting += self._arrivals
            self._arrivals = []
            for request in (*self.scheduler.running, *self.scheduler.waiting):
                if request.aborted or self._closed or _EXITING.is_set():
                    request.end()
            batch = self.scheduler.schedule()
            self._looping = bool(batch)
            return batch
