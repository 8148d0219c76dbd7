"""The queue that carries one request's updates from the engine to its caller."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from autodeploy.runtime.request import SequenceUpdate


class OutputQueue:
    """Without `streaming`, readers wake only for the last update. `abort` ends all of the request's sequences."""

    def __init__(self, num_sequences: int, abort: Callable[[], None], *, streaming: bool) -> None:
        self.streaming = streaming
        self.abort = abort
        self.updates: deque[SequenceUpdate] = deque()
        self.closed = False
        self.last_update_at = 0.0
        self._num_unfinished = num_sequences
        self._process_id = os.getpid()
        self._lock = threading.RLock()
        self._wakers: list[Callable[[], None]] = []

    def put(self, update: SequenceUpdate) -> None:
        with self._lock:
            if self.closed:  # Another sequence has failed.
                return
            self.updates.append(update)
            self.last_update_at = time.perf_counter()
            if update.finish:
                self._num_unfinished -= 1
            self.closed = not self._num_unfinished or update.error is not None
            if self.streaming or self.closed:
                for wake in self._wakers:
                    wake()
        if update.error is not None:
            self.abort()

    @contextlib.contextmanager
    def waking(self, wake: Callable[[], None]) -> Iterator[None]:
        if os.getpid() != self._process_id and not self.closed:
            raise RuntimeError("this request runs in the process that started it, and a forked one cannot wait for it")
        with self._lock:
            self._wakers.append(wake)
        try:
            yield
        finally:
            with self._lock:
                self._wakers.remove(wake)
