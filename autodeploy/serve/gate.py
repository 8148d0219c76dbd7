"""The checks that a request must pass before it is parsed: its prefix, API key, origin and size."""

import asyncio
import base64
import contextlib
import hmac
import ipaddress
import re
from collections.abc import Callable, Iterator

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from autodeploy.serve.config import ServerConfig
from autodeploy.serve.errors import ApiError
from autodeploy.serve.preparers import LARGE_BODY_BYTES

_SECONDS_FOR_A_BODY = 60
_LARGEST_BODIES_HELD = 32
_OUTER_ROOT = "autodeploy.outer_root"  # A key of the scope: where the app itself is mounted.


def route_of(scope: Scope) -> str:
    """The path without the prefix under which the app stands."""
    return scope["path"].removeprefix(scope.get("root_path", ""))


def _is_a_route(scope: Scope) -> bool:
    """A prefix such as `/v1` is also the start of routes that come without it."""
    return any(route.matches(scope)[0] is not Match.NONE for route in scope["app"].routes)


class RootPath:
    """The middleware for the prefix under which a proxy shows the server. The proxy may remove it, or pass it on.

    It goes by the routes that the app has now, so a request that has waited for further routes must pass it again.
    """

    def __init__(self, app: ASGIApp, root: str) -> None:
        self._app = app
        self._root = root

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope["root_path"] = scope.setdefault(_OUTER_ROOT, scope.get("root_path", ""))
            if route_of(scope).startswith(f"{self._root}/") and not _is_a_route(scope):
                scope["root_path"] += self._root
        await self._app(scope, receive, send)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def is_allowed_origin(origin: str, config: ServerConfig) -> bool:
    """Whether a web page may call. Otherwise any page that the user has open could reach a server on loopback."""
    if is_loopback(re.sub(r"^https?://|:\d+$", "", origin)):
        return True
    if config.allowed_origins is None:
        return config.api_key is not None
    return "*" in config.allowed_origins or origin in config.allowed_origins


def _key_in(authorization: str) -> str:
    """A bearer token, or a password. Clients that have no option for a key, as TRL's, send the one in their URL."""
    scheme, _, credential = authorization.partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(credential).decode().partition(":")[2]
    return credential if scheme.lower() == "bearer" else ""


def check_caller(request: Request, config: ServerConfig) -> None:
    origin = request.headers.get("origin")
    if origin is not None and not is_allowed_origin(origin, config):
        raise ApiError(403, "Requests from other sites' pages need an API key on the server, or --allowed-origins")
    if config.api_key is None:
        return
    offered = _key_in(request.headers.get("authorization", "")), request.headers.get("x-api-key", "")
    if not any(hmac.compare_digest(key.strip().encode(), config.api_key.encode()) for key in offered):
        advice = "send 'Authorization: Bearer KEY', or put it in the URL, as in http://user:KEY@host"
        raise ApiError(401, f"The API key is missing or wrong: {advice}", code="invalid_api_key")


class CrossOrigin(CORSMiddleware):
    """Answers a browser's preflight, and lets the pages that may call read the responses."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        super().__init__(app, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=["X-Request-Id"])
        self._config = config

    def is_allowed_origin(self, origin: str) -> bool:
        return is_allowed_origin(origin, self._config)


class HeldBodies:
    """The memory that all large bodies share."""

    def __init__(self, max_body_bytes: int) -> None:
        self._free = _LARGEST_BODIES_HELD * max_body_bytes

    @contextlib.contextmanager
    def holding(self) -> Iterator[Callable[[int], None]]:
        """Counts one body against it. Yields what to tell its size as it grows."""
        held = 0

        def grow(size: int) -> None:
            nonlocal held
            if size <= LARGE_BODY_BYTES:
                return
            if size - held > self._free:
                raise ApiError(429, "The server holds too many large requests. Try again later", code="queue_full")
            self._free -= size - held
            held = size

        try:
            yield grow
        finally:
            self._free += held


async def read_body(request: Request, limit: int, on_growth: Callable[[int], None]) -> bytes:
    """Reads the body, and stops at `limit` bytes whatever length was declared. `on_growth` is told its size."""
    too_large = ApiError(413, f"The request's body is over the limit of {limit:,} bytes", code="request_too_large")
    declared = request.headers.get("content-length", "").lstrip("0")
    if declared.isdecimal() and (len(declared) > 18 or int(declared) > limit):
        raise too_large
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "Content-Encoding is not supported: send plain JSON")
    body = bytearray()
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            async for chunk in request.stream():
                if len(body) + len(chunk) > limit:
                    raise too_large
                on_growth(len(body) + len(chunk))
                body += chunk
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"The request's body did not arrive whole within {_SECONDS_FOR_A_BODY} seconds") from None
    return bytes(body)
