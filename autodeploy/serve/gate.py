"""The checks that a request must pass before it is parsed: its API key, its origin and its size."""

import asyncio
import hmac
import ipaddress
import re
from collections.abc import Callable

from starlette.requests import ClientDisconnect, Request

from autodeploy.serve.errors import ApiError

_SECONDS_FOR_A_BODY = 60


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def check_caller(request: Request, api_key: str | None) -> None:
    """Checks the API key, or the `Origin` header if the server has no key.

    Without that, any web page that the user has open could reach a server on loopback.
    """
    if api_key is None:
        origin = request.headers.get("origin")
        if origin is not None and not is_loopback(re.sub(r"^https?://|:\d+$", "", origin)):
            raise ApiError(403, "Requests from other sites' pages are refused, unless the server has an API key")
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if not (hmac.compare_digest(given.strip().encode(), api_key.encode()) and scheme.lower() == "bearer"):
        raise ApiError(401, "The API key is missing or wrong: send 'Authorization: Bearer KEY'", code="invalid_api_key")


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
