"""The caller's end of a request: it waits for the engine's updates, in a thread or under asyncio."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any

from autodeploy.core.outputs import CompletionOutput, RequestOutput
from autodeploy.runtime.output.builder import OutputBuilder
from autodeploy.runtime.output.queue import OutputQueue


class RequestStream:
    """A running request. Iterate it with `for` or `async for`, or wait for its end with `await` or `result()`.

    A streaming request yields once per target pass and sample that gave tokens; any other yields only its final
    output. Cancelling a task while it waits for the request aborts that; leaving a loop over it does not.
    """

    def __init__(self, builder: OutputBuilder, queue: OutputQueue) -> None:
        self._builder = builder
        self._queue = queue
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
        return self._queue.closed

    def abort(self) -> None:
        """Ends the request, with the `finish_reason` "abort"."""
        self._queue.abort()

    def result(self, timeout: float | None = None) -> RequestOutput:
        """The final output. After a `TimeoutError` the request goes on."""
        self._wait(lambda: self.finished, timeout)
        return self._read(everything=True)

    def __iter__(self) -> Iterator[RequestOutput]:
        while not self._latest.finished:
            self._wait(self._has_output, None)
            yield self._read(everything=not self._queue.streaming)

    async def __aiter__(self) -> AsyncIterator[RequestOutput]:
        while not self._latest.finished:
            await self._wait_async(self._has_output)
            yield self._read(everything=not self._queue.streaming)

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        yield from self.until_finished().__await__()
        return self._read(everything=True)

    async def until_finished(self) -> None:
        """Waits as `await` does, but leaves the making of the output to `result()`, on any thread."""
        await self._wait_async(lambda: self.finished)

    async def until_output(self) -> None:
        """Waits until the next turn of a `for` over it, on any thread, will not block."""
        await self._wait_async(self._has_output)

    @property
    def finished_at(self) -> float:
        """When the last update came, by `time.perf_counter`."""
        return self._queue.last_update_at

    def _has_output(self) -> bool:
        return self.finished or (self._queue.streaming and bool(self._queue.updates))

    def _wait(self, ready: Callable[[], bool], timeout: float | None) -> None:
        event = threading.Event()
        with self._queue.waking(lambda: event.set() if ready() else None):
            if not ready() and not event.wait(timeout):
                raise TimeoutError(f"request {self.request_id} has not finished after {timeout} s")

    async def _wait_async(self, ready: Callable[[], bool]) -> None:
        loop = asyncio.get_running_loop()
        event = asyncio.Event()

        def wake() -> None:
            if ready():
                with contextlib.suppress(RuntimeError):  # The loop was closed with this wait still pending.
                    loop.call_soon_threadsafe(event.set)

        with self._queue.waking(wake):
            try:
                if not ready():
                    await event.wait()
            except asyncio.CancelledError:
                self.abort()
                raise

    def _read(self, *, everything: bool) -> RequestOutput:
        with self._reading:
            updates = self._queue.updates
            count = len(updates) if everything else min(len(updates), 1)
            for update in [updates.popleft() for _ in range(count)]:
                self._builder.add(update)
                self._error = update.error
            if self._error is not None:
                raise self._error
            if count:
                self._latest = self._builder.snapshot()
            return self._latest
