"""The caller's end of a request: it waits for the engine's updates, in a thread or under asyncio."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any

from autodeploy.core.outputs import CompletionOutput, RequestOutput
from autodeploy.runtime.outputs import OutputBuilder
from autodeploy.runtime.request import Update


class Mailbox:
    """Carries updates from the engine's thread. Without `streaming`, readers wake only for the last one."""

    def __init__(self, samples: int, *, streaming: bool) -> None:
        self.streaming, self._unfinished = streaming, samples
        self.updates: deque[Update] = deque()
        self.closed, self.delivered_at = False, 0.0
        self.abort: Callable[[], None] = lambda: None  # Ends all of the request's samples.
        self.lock = threading.RLock()
        self._wakers: list[Callable[[], None]] = []

    def deliver(self, update: Update) -> None:
        with self.lock:
            if self.closed:  # Another sample has failed.
                return
            self.updates.append(update)
            self.delivered_at = time.perf_counter()
            self._unfinished -= update.finish_reason is not None
            self.closed = not self._unfinished or update.error is not None
            if self.streaming or self.closed:
                for wake in self._wakers:
                    wake()
        if update.error is not None:
            self.abort()

    @contextlib.contextmanager
    def waking(self, wake: Callable[[], None]) -> Iterator[None]:
        with self.lock:
            self._wakers.append(wake)
        try:
            yield
        finally:
            with self.lock:
                self._wakers.remove(wake)


class RequestStream:
    """A running request. Iterate it with `for` or `async for`, or wait for its end with `await` or `result()`.

    A streaming request yields once per target pass and sample that gave tokens; any other yields only its final
    output. Cancelling a task while it waits for the request aborts that; leaving a loop over it does not.
    """

    def __init__(self, builder: OutputBuilder, mailbox: Mailbox) -> None:
        self._builder, self._mailbox = builder, mailbox
        self._latest = builder.snapshot()
        self._error: BaseException | None = None
        self._reading = threading.Lock()

    @property
    def request_id(self) -> str:
        return self._builder.request_id

    @property
    def outputs(self) -> list[CompletionOutput]:
        """Those of the output that was last yielded or returned."""
        return self._latest.outputs

    @property
    def finished(self) -> bool:
        """Whether the request has ended, so that `result()` will not block."""
        return self._mailbox.closed

    def abort(self) -> None:
        """Ends the request, with the `finish_reason` "abort"."""
        self._mailbox.abort()

    def result(self, timeout: float | None = None) -> RequestOutput:
        """The final output. After a `TimeoutError` the request goes on."""
        self._wait(lambda: self.finished, timeout)
        return self._read(everything=True)

    def __iter__(self) -> Iterator[RequestOutput]:
        while not self._latest.finished:
            self._wait(self._has_output, None)
            yield self._read(everything=not self._mailbox.streaming)

    async def __aiter__(self) -> AsyncIterator[RequestOutput]:
        while not self._latest.finished:
            await self._wait_async(self._has_output)
            yield self._read(everything=not self._mailbox.streaming)

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        yield from self._wait_async(lambda: self.finished).__await__()
        return self._read(everything=True)

    @property
    def _ended_at(self) -> float:
        return self._mailbox.delivered_at

    def _has_output(self) -> bool:
        return self.finished or (self._mailbox.streaming and bool(self._mailbox.updates))

    def _wait(self, ready: Callable[[], bool], timeout: float | None) -> None:
        event = threading.Event()
        with self._mailbox.waking(lambda: event.set() if ready() else None):
            if not ready() and not event.wait(timeout):
                raise TimeoutError(f"request {self.request_id} has not finished after {timeout} s")

    async def _wait_async(self, ready: Callable[[], bool]) -> None:
        loop, event = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            if ready():
                with contextlib.suppress(RuntimeError):  # The loop was closed with this wait still pending.
                    loop.call_soon_threadsafe(event.set)

        with self._mailbox.waking(wake):
            try:
                if not ready():
                    await event.wait()
            except asyncio.CancelledError:
                self.abort()
                raise

    def _read(self, *, everything: bool) -> RequestOutput:
        with self._reading:
            updates = self._mailbox.updates
            count = len(updates) if everything else min(len(updates), 1)
            for update in [updates.popleft() for _ in range(count)]:
                self._builder.add(update)
                self._error = update.error
            if self._error is not None:
                raise self._error
            if count:
                self._latest = self._builder.snapshot()
            return self._latest
