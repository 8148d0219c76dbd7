"""Gives each request an id, and logs one line when it is over. No text of a prompt or an answer is logged."""

import asyncio
import json
import logging
import re
import time
import uuid
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from autodeploy.base.log import logger
from autodeploy.core.outputs import RequestOutput
from autodeploy.serve.errors import ApiError
from autodeploy.serve.gate import route_of

IS_LOGGED = "autodeploy.is_logged"  # A key of the scope, for a caller in this process.
POLLED = "/health", "/metrics"

_GIVEN_ID = re.compile(r"[A-Za-z0-9_.:/=+-]{1,128}")
_LONGEST_REASON = 300
_CLIENT_LEFT = 499  # As nginx logs it.


class RequestLog:
    """`settling` ends when the engine has let go of the request, which may be after its client has."""

    def __init__(self, scope: Scope) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        self.id = given if _GIVEN_ID.fullmatch(given) else f"req_{uuid.uuid4().hex}"
        self.status: int | None = None
        self.settling: asyncio.Task[None] | None = None
        self._method, self._path = scope["method"], scope["path"]
        self.is_routine = not scope.get(IS_LOGGED, True)  # It is then logged only at DEBUG.
        self._is_polled = route_of(scope) in POLLED
        self._error: ApiError | None = None
        self.arrived_at = time.perf_counter()
        self._results: list[RequestOutput] = []
        self._first_tokens_at: list[float] = []

    @staticmethod
    def of(scope: Scope) -> "RequestLog":
        return scope["autodeploy.log"]

    def fail(self, error: ApiError) -> None:
        """Its status is logged although a stream has begun with 200."""
        self.status = error.status
        self._error = error

    def add(self, result: RequestOutput, finished_at: float) -> None:
        self._results.append(result)
        if result.metrics.steps:
            self._first_tokens_at.append(finished_at - result.metrics.decode_seconds)

    def write(self, *_: object) -> None:
        fields = [f"{self.id} {quote(self._method)} {quote(self._path):.100} {self.status or _CLIENT_LEFT}"]
        if self._results:
            fields += [f"{name}={value}" for name, value in self._generation().items()]
        fields.append(f"total={time.perf_counter() - self.arrived_at:.3f}s")
        if self._error:
            fields += [f"code={self._error.code}"] if self._error.code else []
            fields.append(f"reason={json.dumps(self._error.reason[:_LONGEST_REASON])}")
        is_routine = self.is_routine or (self._is_polled and self.status == 200)
        logger.log(logging.DEBUG if is_routine else logging.INFO, "%s", " ".join(fields))

    def _generation(self) -> dict[str, object]:
        metrics = [result.metrics for result in self._results]
        outputs = [output for result in self._results for output in result.outputs]
        fields: dict[str, object] = {
            "finish": ",".join(sorted({str(output.finish_reason) for output in outputs})),
            "prompt": sum(len(result.prompt_token_ids) for result in self._results),
            "cached": sum(sample.cached_tokens for sample in metrics),
            "output": sum(len(output.token_ids) for output in outputs),
            "accepted": f"{sum(sample.accepted for sample in metrics)}/{sum(sample.drafted for sample in metrics)}",
        }
        if self._first_tokens_at:
            fields["ttft"] = f"{min(self._first_tokens_at) - self.arrived_at:.3f}s"
            fields["decode"] = f"{max(sample.decode_seconds for sample in metrics):.3f}s"
        return fields


class Logging:
    """The middleware. A client's own `X-Request-Id` is kept if it is safe in a header and in a log."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        log = scope["autodeploy.log"] = RequestLog(scope)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                log.status = log.status or message["status"]
                message["headers"] = list(message.get("headers", ()))
                MutableHeaders(scope=message).update({"x-request-id": log.id, "request-id": log.id})
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            log.status = 500
            raise
        finally:
            if log.settling:
                log.settling.add_done_callback(log.write)
            else:
                log.write()
