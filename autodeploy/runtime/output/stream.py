"""The caller's end of a request: it waits for the engine's updates, in a thread or under asyncio."""

import asyncio
import functools
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from typing import Any

from autodeploy.core.outputs import CompletionOutput, RequestOutput
from autodeploy.runtime.output.builder import OutputBuilder
from autodeploy.runtime.output.queue import OutputQueue


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():  # Its wait may have ended in another way.
        future.set_result(None)


def _resolve_from_any_thread(future: asyncio.Future[None]) -> None:
    loop = future.get_loop()
    try:
        loop.call_soon_threadsafe(_resolve, future)
    except RuntimeError:
        if not loop.is_closed():  # A loop may be closed with a wait still pending.
            raise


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
        return self._read()

    def __iter__(self) -> Iterator[RequestOutput]:
        while not self._latest.finished:
            self._wait(self._has_output, None)
            yield self._read(1 if self._queue.streaming else None)

    async def __aiter__(self) -> AsyncIterator[RequestOutput]:
        while not self._latest.finished:
            await self._wait_async(self._has_output)
            yield self._read(1 if self._queue.streaming else None)

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        yield from self.until_finished().__await__()
        return self._read()

    async def until_finished(self, most_seconds: float | None = None) -> None:
        """Waits as `await` does, but leaves the making of the output to `result()`, on any thread."""
        await self._wait_async(lambda: self.finished, most_seconds)

    def until_output(self) -> Awaitable[None]:
        """Waits until there is something new for `merged`, or for the next turn of a `for` over it."""
        return self._wait_async(self._has_output)

    def merged(self, most_updates: int) -> RequestOutput:
        """One output for the updates that have come, without waiting. Its lists grow with the next, to save copies."""
        return self._read(most_updates, shares_lists=True)

    @property
    def has_backlog(self) -> bool:
        return bool(self._queue.updates)

    @property
    def num_unread_tokens(self) -> int:
        return sum(len(update.token_ids) for update in tuple(self._queue.updates))

    @property
    def finished_at(self) -> float:
        """When the last update came, by `time.perf_counter`."""
        return self._queue.last_update_at

    def _has_output(self) -> bool:
        return self.finished or (self._queue.streaming and bool(self._queue.updates))

    def _wait(self, is_ready: Callable[[], bool], timeout: float | None) -> None:
        event = threading.Event()
        try:
            if self._queue.add_waiter(event.set, is_ready) and not event.wait(timeout):
                raise TimeoutError(f"request {self.request_id} has not finished after {timeout} s")
        finally:
            self._queue.remove_waiter(event.set)

    async def _wait_async(self, is_ready: Callable[[], bool], most_seconds: float | None = None) -> None:
        loop = asyncio.get_running_loop()
        woken: asyncio.Future[None] = loop.create_future()
        wake = functools.partial(_resolve_from_any_thread, woken)
        if not self._queue.add_waiter(wake, is_ready):
            return
        if most_seconds is not None:
            loop.call_later(most_seconds, _resolve, woken)
        try:
            await woken
        except asyncio.CancelledError:
            self.abort()
            raise
        finally:
            self._queue.remove_waiter(wake)

    def _read(self, most_updates: int | None = None, *, shares_lists: bool = False) -> RequestOutput:
        with self._reading:
            updates = self._queue.updates
            count = len(updates) if most_updates is None else min(len(updates), most_updates)
            for _ in range(count):
                update = updates.popleft()
                self._builder.add(update)
                self._error = update.error
            if self._error is not None:
                raise self._error
            if count:
                self._latest = self._builder.snapshot(shares_lists=shares_lists)
            return self._latest
