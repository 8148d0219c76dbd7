"""Holds new requests back while a trainer changes the weights."""

import asyncio
from collections.abc import Iterable
from weakref import WeakSet

from autodeploy.runtime.output.stream import RequestStream


class Pause:
    """For use from one event loop. It also knows the requests that have gone past it."""

    def __init__(self) -> None:
        self._resumed = asyncio.Event()
        self._resumed.set()
        self._streams: WeakSet[RequestStream] = WeakSet()

    @property
    def is_on(self) -> bool:
        return not self._resumed.is_set()

    def begin(self) -> None:
        self._resumed.clear()

    def end(self) -> None:
        self._resumed.set()

    async def until_over(self) -> None:
        while self.is_on:  # Another pause may have begun since the event was set.
            await self._resumed.wait()

    def note(self, streams: Iterable[RequestStream]) -> None:
        self._streams.update(streams)

    def abort_running(self) -> None:
        for stream in list(self._streams):
            if not stream.finished:
                stream.abort()

    async def until_none_runs(self) -> None:
        for stream in list(self._streams):
            await asyncio.shield(stream.until_finished())  # Cancelling that would abort another client's request.
