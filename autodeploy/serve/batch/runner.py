"""Keeps an app's engine full of a batch's requests."""

import asyncio
import json
from collections.abc import Callable, Iterable, Iterator

from starlette.types import ASGIApp

from autodeploy.serve.batch.input_file import Request
from autodeploy.serve.local import Reply, post

_NO_ROOM = 429
_SERVERS_FAULT = 500
_ENGINE_FAILED = 503
_SECONDS_BETWEEN_RETRIES = 0.01
_LEAST_REQUEST = b'{"prompt": [0], "max_tokens": 1}'


class Runner:
    """Has up to `width` requests open, and gives each one's reply to `on_reply`."""

    def __init__(self, app: ASGIApp, width: int, seed: int | None, on_reply: Callable[[Request, Reply], None]) -> None:
        self._app = app
        self._width = width
        self._seed = seed
        self._on_reply = on_reply
        self._retrying = asyncio.Lock()

    async def run(self, requests: Iterable[Request]) -> None:
        """A step that fails takes all its requests with it. They then run one by one, so only the culprit fails."""
        waiting = iter(requests)
        while True:
            suspects: list[Request] = []
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(self._width):
                        workers.create_task(self._work(waiting, suspects))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            if not suspects:
                return
            for request in suspects:
                reply = await self._reply_to(request)
                if reply.status == _ENGINE_FAILED:
                    await self._check_engine()
                self._on_reply(request, reply)

    async def _work(self, waiting: Iterator[Request], suspects: list[Request]) -> None:
        while not suspects and (request := next(waiting, None)):
            reply = await self._reply_to(request)
            if reply.status >= _SERVERS_FAULT:
                suspects.append(request)
            else:
                self._on_reply(request, reply)

    async def _reply_to(self, request: Request) -> Reply:
        return await self._post(request.url, request.body, self._seed_of(request))

    def _seed_of(self, request: Request) -> int | None:
        """It ignores the order of the requests, which threads and interruptions change."""
        return None if self._seed is None else (self._seed + int(request.digest()[:16], 16)) % 2**64

    async def _post(self, url: str, body: bytes, seed: int | None = None) -> Reply:
        """Requests with many samples or large bodies can fill the queue. They then take turns to try again."""
        while (reply := await post(self._app, url, body, seed=seed, is_logged=False)).status == _NO_ROOM:
            async with self._retrying:
                await asyncio.sleep(_SECONDS_BETWEEN_RETRIES)
        return reply

    async def _check_engine(self) -> None:
        reply = await self._post("/v1/completions", _LEAST_REQUEST)
        if reply.status == _ENGINE_FAILED:
            raise ConnectionAbortedError(json.loads(reply.body)["error"]["message"])
