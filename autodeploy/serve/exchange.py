"""One generating request, from its admission to its last byte or its client's leaving."""

import asyncio
import functools
import json
from collections.abc import Iterable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from autodeploy.core.errors import summary
from autodeploy.core.outputs import RequestOutput
from autodeploy.core.progress import logger
from autodeploy.runtime.output.stream import RequestStream
from autodeploy.serve import gate
from autodeploy.serve.answers import Answer, ChatAnswer
from autodeploy.serve.errors import ApiError
from autodeploy.serve.protocol import Body, ChatBody
from autodeploy.serve.service import Service, final

_SECONDS_FOR_A_WRITE = 60
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class _StalledError(Exception):
    """A client has stopped reading, and must not keep its place."""


def _events(chunks: Iterable[Any], *, is_last: bool = False) -> dict[str, Any]:
    text = "".join(f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" for chunk in chunks)
    return {
        "type": "http.response.body",
        "body": (text + "data: [DONE]\n\n" * is_last).encode(),
        "more_body": not is_last,
    }


def _unaborted(result: RequestOutput) -> RequestOutput:
    """Only a shutdown aborts a request that somebody is still reading."""
    if any(output.finish_reason == "abort" for output in result.outputs):
        raise ApiError(503, "The engine was shut down before this request had finished", code="engine_failed")
    return result


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Exchange(Response):
    """Starlette's own responses notice that a client has left only at a write, of which a queued one has none."""

    def __init__(self, service: Service, kind: type[Body]) -> None:
        super().__init__()
        self._service = service
        self._kind = kind
        self._request: Body | None = None
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        with service.holding_body() as on_growth:
            try:
                service.check_room()
                data = await gate.read_body(Request(scope, receive), service.config.max_body_bytes, on_growth)
            except ApiError as error:
                service.metrics.count_error(error.status)
                return await error.response()(scope, receive, send)
            responding = asyncio.create_task(self._respond(data, scope, receive, send))
            tasks = responding, asyncio.create_task(_disconnect(receive))
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _respond(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        try:
            async with service.started(self._kind, data) as (body, streams):
                self._request = body
                answer = (ChatAnswer if isinstance(body, ChatBody) else Answer)(body, service.model, service.token_text)
                if body.stream:
                    return await self._stream(body, answer, streams, send)
                results = [_unaborted(await final(stream, body)) for stream in streams]
            whole = functools.partial(answer.whole, results)
            is_slow = body.has_logprobs or getattr(body, "echo", False)
            response = Response(await asyncio.to_thread(whole) if is_slow else whole(), media_type="application/json")
        except _StalledError:
            return None
        except Exception as error:
            failure = self._explained(error)
            self._service.metrics.count_error(failure.status)
            if self._is_streaming:
                return await send(_events([failure.body()], is_last=True))
            response = failure.response()
        return await response(scope, receive, send)

    async def _stream(self, body: Body, answer: Answer, streams: list[RequestStream], send: Send) -> None:
        async def relay(number: int, stream: RequestStream) -> RequestOutput:
            outputs = iter(stream)

            def take() -> tuple[RequestOutput, dict[str, Any]]:
                result = _unaborted(next(outputs))
                return result, _events(answer.chunks(number, result))

            while True:
                await stream.until_output()
                result, events = await asyncio.to_thread(take) if body.scores_prompt else take()
                try:
                    async with asyncio.timeout(_SECONDS_FOR_A_WRITE):
                        await send(events)
                except TimeoutError:
                    raise _StalledError from None
                if result.finished:
                    return result
                await asyncio.sleep(0)  # A backlog must not hold the loop.

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._is_streaming = True
        await send(_events(answer.opening()))
        try:
            async with asyncio.TaskGroup() as group:
                relays = [group.create_task(relay(*numbered)) for numbered in enumerate(streams)]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        await send(_events(answer.closing([relay.result() for relay in relays]), is_last=True))

    def _explained(self, error: Exception) -> ApiError:
        """A grammar or a bias can fail a request while it runs, which is then its own fault."""
        if isinstance(error, ApiError):
            return error
        try:
            self._service.check_health()
        except ApiError as failure:
            logger.error("A request failed with the engine: %s", summary(error))
            return failure
        body = self._request
        is_restricted = body and (body.has_grammar or body.logit_bias or body.min_tokens)
        if is_restricted and isinstance(error, ValueError | FloatingPointError) and not isinstance(error, MemoryError):
            return ApiError(400, str(error))
        logger.error("A request failed", exc_info=error)
        return ApiError(500, f"The request failed: {summary(error)}")
