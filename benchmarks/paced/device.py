"""A stand-in for `CudaDevice` whose work takes a given time, and none of the host's.

It does its work at once, on the thread that queues it, and only books the time: as on a stream, work starts when it
has been queued and all earlier work has ended. The CPU time that this takes is removed from the clock by which the host
and the device are both timed. So the host is not charged for it, and gains no slack from it: what other threads do
meanwhile stays on the clock. Only other processes, such as a server's front, get that time for free.

It leaves out CUDA's own microseconds for each call. In their place the host pays for its uploads, which are plain
copies here, and for waking from a sleep where CUDA would spin.
"""

import contextlib
import functools
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from benchmarks.lib import tape

_FREE_BYTES = 2**30


class Stream:
    """A timeline, in the seconds of a clock that stands still while the stand-in works."""

    def __init__(self) -> None:
        self.stopped_seconds = 0.0
        self.ends_at = 0.0  # When all that has been queued will have ended.

    def now(self) -> float:
        return time.perf_counter() - self.stopped_seconds

    def launch(self, work: tape.Action) -> None:
        """`work` may call `occupy`. Within a capture, it is only recorded."""
        if tape.is_capturing():
            tape.queue(work)
            return
        self.ends_at = max(self.ends_at, self.now())
        started_at = time.thread_time()
        work()
        self.stopped_seconds += time.thread_time() - started_at

    def occupy(self, seconds: float) -> None:
        self.ends_at += seconds

    def wait_until(self, moment: float) -> None:
        if (seconds := moment - self.now()) > 0:
            time.sleep(seconds)


class PacedDevice:
    device = torch.device("cpu")
    active = contextlib.nullcontext

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def identity(self) -> list[str]:
        return ["a paced stand-in"]

    def free_bytes(self) -> int:
        return _FREE_BYTES

    def peak_bytes(self, work: tape.Action) -> int:
        return 0

    def capture(self, work: tape.Action) -> Callable[[], None]:
        return functools.partial(self._stream.launch, tape.capture(work))

    def staging(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def download(self, source: Tensor) -> Callable[[], np.ndarray]:
        copy = source.numpy().copy()
        done_at = self._stream.ends_at

        def wait() -> np.ndarray:
            self._stream.wait_until(done_at)
            return copy

        return wait

    def stamp(self, cells: Tensor) -> None:
        first = cells.numpy()[:1]
        self._stream.launch(lambda: first.fill(round(self._stream.ends_at * 1e9)))
