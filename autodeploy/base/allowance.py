"""Bounds the work that a server does for one request, and ends it once nobody waits for it.

Between prompts, the work looks at its allowance itself. A chat template cannot, so a watcher interrupts it as Ctrl-C
would. A trace function could do that too, but makes rendering four times as slow. Work without an allowance is free.
"""

import ctypes
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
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


class _Watcher(threading.Thread):
    """Raises `OverAllowance` in the thread that made it, until `has_ended`: a finaliser would swallow the first."""

    def __init__(self, allowance: Allowance) -> None:
        super().__init__(name="autodeploy-watcher", daemon=True)
        self.has_ended = False
        self._allowance = allowance
        self._watched = ctypes.c_ulong(threading.get_ident())
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._deadline = time.clock_gettime(self._clock) + allowance.seconds

    def run(self) -> None:
        raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc
        error = ctypes.py_object(OverAllowance)
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        while not self.has_ended:
            is_over = self._allowance.is_revoked or time.clock_gettime(self._clock) > self._deadline
            if is_over and not self.has_ended:  # No other thread can run between this test and the call.
                raise_in_thread(self._watched, error)
            time.sleep(_SECONDS_BETWEEN_LOOKS)


def metered(work: Callable[[], T]) -> T:
    """Runs Python code that may be stopped anywhere, and stops it when the allowance is used up or revoked."""
    if (allowance := _current.get()) is None:
        return work()
    watcher = _Watcher(allowance)
    try:
        watcher.start()
        return work()
    finally:
        watcher.has_ended = True
