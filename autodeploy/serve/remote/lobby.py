"""Answers on the server's port while the model loads."""

import asyncio

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from autodeploy.serve import gate
from autodeploy.serve.config import ServerConfig
from autodeploy.serve.errors import ApiError, json_response
from autodeploy.serve.exchange import until_disconnected
from autodeploy.serve.request_log import POLLED, RequestLog


class Loading:
    """How the load has ended, for use from the event loop."""

    def __init__(self) -> None:
        self.is_over = asyncio.Event()
        self.failure: str | None = None

    def end(self, failure: str | None = None) -> None:
        if not self.is_over.is_set():
            self.failure = failure
            self.is_over.set()


class Lobby:
    """The middleware in which requests wait for the model, within the limits of the queue."""

    def __init__(self, app: ASGIApp, config: ServerConfig, loading: Loading) -> None:
        self._app = app
        self._config = config
        self._loading = loading
        self._num_waiting = 0
        self._bodies = gate.HeldBodies(config.max_body_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_ready = self._loading.is_over.is_set() and self._loading.failure is None
        if is_ready or gate.route_of(scope) == "/version":
            return await self._app(scope, receive, send)
        if gate.route_of(scope) in POLLED:
            RequestLog.of(scope).is_routine = True
            error = ApiError(503, self._loading.failure or "The model is loading", code="model_loading")
            return await json_response({"status": "loading"} | error.body(), 503)(scope, receive, send)
        try:
            body = await self._wait(Request(scope, receive))
        except ApiError as error:
            RequestLog.of(scope).fail(error)
            return await error.response(scope["path"])(scope, receive, send)
        if body is None:
            return None
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send)

    async def _wait(self, request: Request) -> bytes | None:
        """Returns the body, or `None` if the client has left. That shows only once the body has been read."""
        gate.check_caller(request, self._config)
        if self._num_waiting >= max(self._config.max_queue, 1):
            message = f"The model is loading, and {self._num_waiting} requests wait for it. Try again later"
            raise ApiError(429, message, code="queue_full")
        self._num_waiting += 1
        try:
            with self._bodies.holding() as on_growth:
                body = await gate.read_body(request, self._config.max_body_bytes, on_growth)
                await until_disconnected(request.receive, self._loading.is_over.wait())
        finally:
            self._num_waiting -= 1
        if self._loading.failure is not None:
            raise ApiError(503, self._loading.failure, code="engine_failed")
        return body if self._loading.is_over.is_set() else None
