"""Runs a request through an app's routes without HTTP."""

import asyncio
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message

from autodeploy.serve.exchange import DEFAULT_SEED
from autodeploy.serve.request_log import IS_LOGGED


class Reply(NamedTuple):
    status: int
    body: bytes
    request_id: str


async def post(app: ASGIApp, path: str, body: bytes, *, seed: int | None = None, is_logged: bool = True) -> Reply:
    """`seed` is for a body that has none. Cancelling this aborts the request.

    All such requests are one client's, so they share the prefix cache.
    """
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    outgoing: list[Message] = []

    async def send(message: Message) -> None:
        outgoing.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
    await app(scope | {IS_LOGGED: is_logged, DEFAULT_SEED: seed}, incoming.get, send)
    start, *chunks = outgoing
    request_id = Headers(raw=start["headers"])["x-request-id"]
    return Reply(start["status"], b"".join(chunk["body"] for chunk in chunks), request_id)
