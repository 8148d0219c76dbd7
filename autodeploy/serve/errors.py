"""Errors in OpenAI's format, or in Anthropic's."""

import json
import re
from typing import Any

from starlette.responses import Response

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 1000
# A message holds a request's text only in quotes, after "; got", or where a colon leads to another library's words.
_QUOTED_WORD = re.compile(r"(?<!\w)'([\w./:@-]*)'(?!\w)")
_FIELD_PATH = re.compile(r"[\w.\[\]-]+: ")
_FOREIGN = re.compile(r"""; got |: |\n|"|`|(?<!\w)'|(?<=\bb)'|$""")
_OWN_WORDS = "role", "content", "tool_calls", "function", "arguments"


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """A JSON response in ASCII, so that no text that a message quotes can fail to be encoded."""
    return Response(json.dumps(body, separators=(",", ":")), status, headers, "application/json")


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.status = status
        self.param = param and param[:_LONGEST_MESSAGE]
        self.code = code
        self._anthropic_message = str(self)

    @property
    def reason(self) -> str:
        """For the log: the message, without anything that it may quote of the request."""
        own_words = *_OWN_WORDS, self.param
        message = _QUOTED_WORD.sub(lambda quoted: quoted[1] if quoted[1] in own_words else "...", str(self))
        path = _FIELD_PATH.match(message)
        foreign = _FOREIGN.search(message, path.end() if path else 0)
        assert foreign
        return message[: foreign.start()].rstrip()

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self._anthropic_message}}

    def response(self, path: str) -> Response:
        """In the format of the API that the path belongs to."""
        body = self.anthropic_body() if "/v1/messages" in path else self.body()
        return json_response(body, self.status, _HEADERS.get(self.status))


class ContextOverflowError(ApiError):
    """Agents know this error by its code or its wording, and then shorten their history."""

    def __init__(self, message: str, param: str, num_tokens: int, most_tokens: int) -> None:
        super().__init__(400, message, param=param, code="context_length_exceeded")
        sizes = f"{max(num_tokens, most_tokens + 1)} tokens > {most_tokens} maximum"
        self._anthropic_message = f"prompt is too long: {sizes}"

    @property
    def reason(self) -> str:
        return self._anthropic_message


def check_limit(name: str, size: int | None, limit: int, unit: str = "") -> None:
    if size is not None and size > limit:
        raise ApiError(400, f"{name} is over this server's limit of {limit:,}{unit}", param=name)
