"""Bounds the work that a server does for one request, and ends it once nobody waits for it.

Between prompts, the work looks at its allowance itself. A chat template cannot, so a watcher interrupts it as Ctrl-C
would. A trace function could do that too, but makes rendering four times as slow. Work without an allowance is free.
"""

import ctypes
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from queue import SimpleQueue
from typing import TypeVar

from autodeploy.base.scoped import holding

T = TypeVar("T")

_SECONDS_BETWEEN_LOOKS = 0.05


class OverAllowance(BaseException):
    """No `Exception`, since the code that tries a template takes each of those for the template's refusal."""


class Allowance:
    """`seconds` is the CPU time that a `metered` call may take. Any thread may revoke it."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.is_revoked = False

    def run(self, work: Callable[[], T]) -> T:
        with holding(_current, self):
            return work()


_current: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


def until_revoked(items: Iterable[T]) -> Iterator[T]:
    """Raises `OverAllowance` in place of the next item, once the allowance is revoked."""
    allowance = _current.get()
    for item in items:
        if allowance and allowance.is_revoked:
            raise OverAllowance
        yield item


class _Watch:
    """Raises `OverAllowance` in the thread that made it, until `has_ended`: a finaliser would swallow the first."""

    def __init__(self, allowance: Allowance) -> None:
        self.has_ended = False
        self._allowance = allowance
        self._watched = ctypes.c_ulong(threading.get_ident())
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._deadline = time.clock_gettime(self._clock) + allowance.seconds

    def keep(self) -> None:
        raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc
        error = ctypes.py_object(OverAllowance)
        while not self.has_ended:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            is_over = not self.has_ended and (self._allowance.is_revoked or self._is_late())
            if is_over and not self.has_ended:  # No other thread can run between this test and the call.
                raise_in_thread(self._watched, error)

    def _is_late(self) -> bool:
        return time.clock_gettime(self._clock) > self._deadline


def _keep_all(watches: SimpleQueue[_Watch | None]) -> None:
    while watch := watches.get():
        watch.keep()


class _Watcher:
    """A thread that keeps another's watches, and ends with it. Starting one costs more than most of the work does."""

    def __init__(self) -> None:
        self.watches: SimpleQueue[_Watch | None] = SimpleQueue()
        threading.Thread(target=_keep_all, args=(self.watches,), name="autodeploy-watcher", daemon=True).start()
        weakref.finalize(self, self.watches.put, None)


_of_thread = threading.local()


def metered(work: Callable[[], T]) -> T:
    """Runs Python code that may be stopped anywhere, and stops it when the allowance is used up or revoked."""
    if (allowance := _current.get()) is None:
        return work()
    if not hasattr(_of_thread, "watcher"):
        _of_thread.watcher = _Watcher()
    watch = _Watch(allowance)
    try:
        _of_thread.watcher.watches.put(watch)
        return work()
    finally:
        watch.has_ended = True
