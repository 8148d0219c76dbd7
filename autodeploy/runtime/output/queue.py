"""The queue that carries one request's updates from the engine to its caller."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable

from autodeploy.runtime.request import SequenceUpdate


class OutputQueue:
    """Without `streaming`, only the last update makes an output. `abort` ends all of the request's sequences."""

    def __init__(self, num_sequences: int, abort: Callable[[], None], *, streaming: bool) -> None:
        self.streaming = streaming
        self.abort = abort
        self.updates: deque[SequenceUpdate] = deque()
        self.closed = False
        self.last_update_at = 0.0
        self._num_unfinished = num_sequences
        self._process_id = os.getpid()
        self._lock = threading.RLock()
        self._waiters: dict[Callable[[], None], Callable[[], bool]] = {}  # How to wake each, and what it waits for.

    def put(self, update: SequenceUpdate) -> None:
        with self._lock:
            if self.closed:  # Another sequence has failed.
                return
            self.updates.append(update)
            self.last_update_at = time.perf_counter()
            if update.finish:
                self._num_unfinished -= 1
            self.closed = not self._num_unfinished or update.error is not None
            if self._waiters:
                for wake, is_ready in list(self._waiters.items()):
                    if is_ready():
                        del self._waiters[wake]
                        wake()
        if update.error is not None:
            self.abort()

    def add_waiter(self, wake: Callable[[], None], is_ready: Callable[[], bool]) -> bool:
        """Has `wake` called once, after the update that makes it ready. Returns false if it is ready already."""
        if os.getpid() != self._process_id and not self.closed:
            raise RuntimeError("this request runs in the process that started it, and a forked one cannot wait for it")
        with self._lock:
            if is_ready():
                return False
            self._waiters[wake] = is_ready
            return True

    def remove_waiter(self, wake: Callable[[], None]) -> None:
        with self._lock:
            self._waiters.pop(wake, None)
