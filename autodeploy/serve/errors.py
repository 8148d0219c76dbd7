"""Errors in OpenAI's format."""

import json
from typing import Any

from starlette.responses import Response

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 1000


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """A JSON response in ASCII, so that no text that a message quotes can fail to be encoded."""
    return Response(json.dumps(body, separators=(",", ":")), status, headers, "application/json")


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.status = status
        self.param = param and param[:_LONGEST_MESSAGE]
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, _HEADERS.get(self.status))
