"""Says on stderr what a long stage of start-up is doing: in a bar on a terminal, and elsewhere in occasional lines.

It needs no logging set up. A level above INFO on the "autodeploy" logger itself silences it.
"""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TextIO, TypeVar

from tqdm import tqdm

from autodeploy.base.log import logger
from autodeploy.base.scoped import holding

T = TypeVar("T")

_QUIET_SECONDS = 3.0
_BAR_SECONDS = 0.25
_LINE_SECONDS = 10.0
_display: ContextVar["_Display | None"] = ContextVar("display", default=None)
_is_silenced: ContextVar[bool] = ContextVar("is_silenced", default=False)


class Stage:
    """`done` counts up to `total`, in any unit. Without a total, only the time is shown."""

    def __init__(self, description: str, total: float) -> None:
        self.description = description
        self.total = total
        self.done = 0.0
        self._start = time.monotonic()

    def advance(self, amount: float = 1) -> None:
        self.done += amount

    def each(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            yield item
            self.advance()

    @property
    def share(self) -> float:
        return min(self.done / self.total, 1) if self.total else 0

    @property
    def elapsed(self) -> str:
        return f"{time.monotonic() - self._start:.0f} s"


def _write_lines(shown: Stage, stream: TextIO, has_ended: threading.Event) -> None:
    while True:
        share = f"{shown.share:.0%} after " if shown.total else ""
        stream.write(f"{shown.description}: {share}{shown.elapsed}\n")
        stream.flush()
        if has_ended.wait(_LINE_SECONDS):
            return


def _draw_bar(shown: Stage, stream: TextIO, has_ended: threading.Event) -> None:
    """tqdm's own clock would miss the quiet seconds, so the time takes the place of its unit."""
    layout = "{desc}: {percentage:3.0f}%|{bar}| {unit}" if shown.total else "{desc}: {unit}"
    options: Any = {"file": stream, "bar_format": layout, "leave": False, "dynamic_ncols": True}
    with tqdm(desc=shown.description, total=1, initial=shown.share, unit=shown.elapsed, **options) as bar:
        while not has_ended.wait(_BAR_SECONDS):
            bar.n, bar.unit = shown.share, shown.elapsed
            bar.refresh()


def _show(shown: Stage, stream: TextIO, has_ended: threading.Event) -> None:
    if not has_ended.wait(_QUIET_SECONDS):
        with contextlib.suppress(OSError, ValueError):  # The stream is closed, so there is nobody to tell.
            (_draw_bar if stream.isatty() else _write_lines)(shown, stream, has_ended)


def _is_wanted() -> bool:
    is_logger_off = logger.level > logging.INFO or logger.disabled or logger.manager.disable >= logging.INFO
    return not (is_logger_off or _is_silenced.get() or sys.stderr is None)


class _Display:
    """A thread that shows a stage once it has lasted a few seconds, so that even one long call is not silent."""

    def __init__(self, shown: Stage) -> None:
        self._shown = shown

    def start(self) -> None:
        self._has_ended = threading.Event()
        arguments = self._shown, sys.stderr, self._has_ended
        self._thread = threading.Thread(target=_show, args=arguments, name="autodeploy-progress", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._has_ended.set()
        self._thread.join()


@contextlib.contextmanager
def stage(description: str, total: float = 0) -> Iterator[Stage]:
    """A stage within another takes its place meanwhile."""
    current = Stage(description, total)
    with contextlib.ExitStack() as stack:
        if _is_wanted():
            if outer := _display.get():
                outer.stop()
                stack.callback(outer.start)
            (display := _Display(current)).start()
            stack.callback(display.stop)
            stack.enter_context(holding(_display, display))
        yield current


def only_if(is_shown: bool) -> contextlib.AbstractContextManager[None]:
    """For this thread's stages."""
    return holding(_is_silenced, _is_silenced.get() or not is_shown)
