"""One request with a body, from its admission to its last byte or its client's leaving."""

import asyncio
import functools
import time
from collections.abc import Coroutine
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from autodeploy.base.errors import NotReadyError, frames_of, summary
from autodeploy.base.log import logger
from autodeploy.core.outputs import RequestOutput
from autodeploy.runtime.output.stream import RequestStream
from autodeploy.serve import gate
from autodeploy.serve.answer import Answer
from autodeploy.serve.errors import ApiError, ContextOverflowError
from autodeploy.serve.protocol import Body
from autodeploy.serve.request_log import RequestLog
from autodeploy.serve.service import Parse, ParseQuestion, Service, final
from autodeploy.serve.translate import with_defaults

DEFAULT_SEED = "autodeploy.default_seed"  # A key of the scope, for a caller in this process.

_SECONDS_OF_SILENCE = 10  # Agents give up on a stream without events, and a long prefill has none of its own.
_SECONDS_FOR_A_WRITE = 60
# The updates that one chunk may hold. Making it must not hold the event loop for long.
_MOST_MERGED = 256
_MOST_MERGED_WITH_LOGPROBS = 8
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class _StalledError(Exception):
    """A client has stopped reading, and must not keep its place."""


class _EventStream:
    def __init__(self, send: Send, answer: Answer) -> None:
        self._send = send
        self._answer = answer
        self._written_at = time.monotonic()  # When the latest write began.
        self._num_writing = 0

    async def start(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    async def write_watched(self, text: str, *, is_last: bool = False) -> None:
        """For use while `watch` runs, which costs less than a time limit for each chunk."""
        if not (text or is_last):
            return
        self._written_at = time.monotonic()
        self._num_writing += 1
        try:
            await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
        finally:
            self._num_writing -= 1

    async def write(self, text: str, *, is_last: bool = False) -> None:
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_WRITE):
                await self.write_watched(text, is_last=is_last)
        except TimeoutError:
            raise _StalledError from None

    async def write_events(self, events: list[dict[str, Any]], *, is_last: bool = False) -> None:
        if events or is_last:
            await self.write(self._answer.framed(events, is_last=is_last), is_last=is_last)

    async def watch(self) -> None:
        """Keeps a silent stream alive, and ends a stalled one. Runs until it is cancelled."""
        while True:
            limit = _SECONDS_FOR_A_WRITE if self._num_writing else _SECONDS_OF_SILENCE
            if (seconds := self._written_at + limit - time.monotonic()) > 0:
                await asyncio.sleep(min(seconds, _SECONDS_OF_SILENCE, _SECONDS_FOR_A_WRITE))
            elif self._num_writing:
                raise _StalledError
            else:
                await self.write(self._answer.keep_alive())


def _unaborted(result: RequestOutput) -> RequestOutput:
    """Only a shutdown or a trainer aborts a request that somebody is still reading."""
    for output in result.outputs:
        if output.finish_reason == "abort":
            raise ApiError(
                503, "The engine was shut down or paused before this request had finished", code="engine_failed"
            )
    return result


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def until_disconnected(receive: Receive, work: Coroutine[Any, Any, object]) -> None:
    """Runs `work` for as long as the client stays, whose body must have been read."""
    tasks = asyncio.create_task(work), asyncio.create_task(_disconnect(receive))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Exchange(Response):
    """Reads a body within the limits, and responds to it for as long as the client stays.

    Starlette's own responses notice that a client has left only at a write, of which a queued one has none.
    """

    def __init__(self, service: Service) -> None:
        super().__init__()
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        with service.bodies.holding() as on_growth:
            # Nothing has been sent yet, so the app's handler answers a refusal.
            service.check_room()
            data = await gate.read_body(Request(scope, receive), service.config.max_body_bytes, on_growth)
            await until_disconnected(receive, self._respond(data, scope, receive, send))

    async def _respond(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError

    def _explained(self, error: Exception, body: Body | None = None) -> ApiError:
        """A grammar or a bias can fail a request while it runs, which is then its own fault."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, NotReadyError):  # That began after the request had been let in.
            return ApiError(503, f"The engine takes no requests now: {summary(error)}", code="engine_not_ready")
        try:
            self._service.check_health()
        except ApiError as failure:
            logger.error("A request failed. %s", failure)
            return failure
        is_restricted = body and (body.has_grammar or body.logit_bias or body.min_tokens)
        if is_restricted and isinstance(error, ValueError | FloatingPointError) and not isinstance(error, MemoryError):
            return ApiError(400, str(error))
        logger.error("A request failed:\n%s", frames_of(error))
        return ApiError(500, f"The request failed: {summary(error)}")


class Query(Exchange):
    """A request that needs the tokenizer and not the engine."""

    def __init__(self, service: Service, parse: ParseQuestion) -> None:
        super().__init__(service)
        self._parse = parse

    async def _respond(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        client = self._service.clients.of(Request(scope))
        try:
            response = await self._service.computed(self._parse, data, client)
        except Exception as error:
            failure = self._explained(error)
            self._service.note_failure(failure, RequestLog.of(scope))
            response = failure.response(scope["path"])
        await response(scope, receive, send)


class Generation(Exchange):
    def __init__(self, service: Service, parse: Parse, kind: type[Answer]) -> None:
        super().__init__(service)
        self._parse = parse
        self._kind = kind
        self._body: Body | None = None
        self._answer: Answer | None = None
        self._events: _EventStream | None = None

    def _parsed(self, default_seed: int | None, data: bytes) -> Body:
        body = self._body = with_defaults(self._parse(data), self._service.generation)
        if body.seed is None:
            body.seed = default_seed
        self._answer = self._kind(body, body.model or self._service.models.base_names[0], self._service.token_text)
        return body

    async def _respond(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        log = RequestLog.of(scope)
        client = self._service.clients.of(Request(scope))
        parse = functools.partial(self._parsed, scope.get(DEFAULT_SEED))
        try:
            async with self._service.started(parse, data, client, log) as (body, streams, num_prompt_tokens):
                assert self._answer
                if body.stream:
                    return await self._stream(body, self._answer, streams, num_prompt_tokens, send)
                results = [_unaborted(await final(stream, body)) for stream in streams]
            whole = functools.partial(self._answer.whole, results)
            is_slow = body.has_logprobs or getattr(body, "echo", False)
            response = Response(await asyncio.to_thread(whole) if is_slow else whole(), media_type="application/json")
        except _StalledError:
            return None
        except Exception as error:
            failure = self._explained(error, self._body)
            self._service.note_failure(failure, log)
            if await self._fail_in_stream(failure, send):
                return None
            response = failure.response(scope["path"])
        return await response(scope, receive, send)

    async def _fail_in_stream(self, failure: ApiError, send: Send) -> bool:
        """Returns whether the error has been sent as an event."""
        answer = self._answer
        if not (answer and self._body and self._body.stream):
            return False
        if self._events is None and answer.STREAMS_OVERFLOW and isinstance(failure, ContextOverflowError):
            await self._open(answer, 0, send)
        if self._events:
            await self._events.write_events(answer.failing(failure), is_last=True)
        return self._events is not None

    async def _open(self, answer: Answer, num_prompt_tokens: int, send: Send) -> _EventStream:
        events = self._events = _EventStream(send, answer)
        await events.start()
        await events.write_events(answer.opening(num_prompt_tokens))
        return events

    async def _stream(
        self, body: Body, answer: Answer, streams: list[RequestStream], num_prompt_tokens: int, send: Send
    ) -> None:
        events = await self._open(answer, num_prompt_tokens, send)
        most_merged = _MOST_MERGED_WITH_LOGPROBS if body.has_logprobs else _MOST_MERGED
        scores_prompt = body.scores_prompt

        async def relay(number: int, stream: RequestStream) -> RequestOutput:
            """What comes while it waits goes into one chunk. The first and the last do not wait for their turns."""

            def take() -> tuple[RequestOutput, str]:
                result = _unaborted(stream.merged(most_merged))
                return result, answer.framed(answer.chunks(number, result))

            await stream.until_output()
            while True:
                result, text = await asyncio.to_thread(take) if scores_prompt else take()
                await events.write_watched(text)
                if result.finished:
                    return result
                if stream.has_backlog:
                    await asyncio.sleep(0)  # It must not hold the loop.
                await stream.until_output()
                if not stream.finished and (seconds := self._service.pace.seconds_to_wait()) > 0:
                    await stream.until_finished(seconds)

        try:
            async with asyncio.TaskGroup() as group:
                watching = group.create_task(events.watch())
                relays = [group.create_task(relay(*numbered)) for numbered in enumerate(streams)]
                await asyncio.wait(relays)
                watching.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        await events.write_events(answer.closing([relay.result() for relay in relays]), is_last=True)
