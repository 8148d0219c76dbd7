"""Reads a batch's requests. Each line stands alone, so whatever is wrong with one is only its own fault."""

import codecs
import hashlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from autodeploy.base.json_structures import RepeatedKeyError, whole_object
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Json, RequestFields

_CHARACTERS_AROUND_A_BODY = 2**16
# Joining two files leaves a byte order mark at the start of a line, and some Windows tools append an end-of-file mark.
_PADDING = " \t\n\ufeff\x1a"
_UNDECODED = "\udcff"  # No valid text holds it.
_MARK_UNDECODED = "autodeploy.mark_undecoded"
codecs.register_error(_MARK_UNDECODED, lambda error: (_UNDECODED, error.end))


class Request(NamedTuple):
    line: int
    custom_id: str
    url: str
    body: bytes
    model: str | None = None  # The body's.

    def digest(self) -> str:
        """It does not depend on the line's place or spacing."""
        return hashlib.sha256(json.dumps([self.custom_id, self.url]).encode() + self.body).hexdigest()


class BadLine(NamedTuple):
    line: int
    custom_id: str | None
    code: str
    reason: str


class _Envelope(RequestFields):
    HARMLESS: ClassVar = ("metadata",)

    custom_id: str
    method: Literal["POST"] = "POST"
    url: str
    body: Json


def _texts(path: Path, longest: int) -> Iterator[str | None]:
    """The file's lines, with `None` for one that is too long to be held."""
    with path.open("rb") as binary:
        file = io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)[:4]), _MARK_UNDECODED)
        while text := file.readline(longest):
            is_whole = True
            while len(text) == longest and not text.endswith("\n"):
                text, is_whole = file.readline(longest), False
            yield text.strip(_PADDING) if is_whole else None


def _parsed(text: str) -> Json:
    if _UNDECODED in text:
        raise ValueError("Not valid UTF-8. Save the file as UTF-8")
    try:
        fields = json.loads(text, object_pairs_hook=whole_object)
    except json.JSONDecodeError as error:
        raise ValueError(f"Not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}") from None
    except RepeatedKeyError:
        raise
    except (ValueError, RecursionError):
        raise ValueError("The JSON is nested too deeply, or a number is too long") from None
    if not isinstance(fields, dict):
        raise ValueError("Not a JSON object")
    return fields


def _request_in(line: int, text: str) -> Request | BadLine:
    try:
        fields = _parsed(text)
    except ValueError as error:
        return BadLine(line, None, "invalid_json_line", str(error))
    given_id: Any = fields.get("custom_id")
    custom_id = given_id if isinstance(given_id, str) else None
    try:
        envelope = _Envelope.checked(fields)
    except ApiError as error:
        return BadLine(line, custom_id, "invalid_request", str(error))
    if envelope.body.get("stream") is True:
        return BadLine(line, custom_id, "invalid_request", "body.stream: A batch's answers cannot be streamed")
    body = json.dumps(envelope.body, ensure_ascii=False, separators=(",", ":"))
    model = named if isinstance(named := envelope.body.get("model"), str) else None
    return Request(line, envelope.custom_id, envelope.url, body.encode(errors="backslashreplace"), model)


def _entries(path: Path, max_body_bytes: int) -> Iterator[Request | BadLine]:
    line_of: dict[str, int] = {}
    for line, text in enumerate(_texts(path, max_body_bytes + _CHARACTERS_AROUND_A_BODY), 1):
        if text is None:
            reason = f"The line is over the limit of {max_body_bytes:,} bytes, which --max-body-bytes sets"
            yield BadLine(line, None, "request_too_large", reason)
        elif text:
            entry = _request_in(line, text)
            if entry.custom_id is not None and (first := line_of.setdefault(entry.custom_id, line)) != line:
                # Under that id, this error would hide the first line's answer from a reader that keeps a dict.
                entry = BadLine(line, None, "duplicate_custom_id", f"Line {first} has {entry.custom_id!r:.80} too")
            yield entry


def read_batch(path: Path, max_body_bytes: int) -> tuple[list[Request], list[BadLine]]:
    """It is read once, so it may be a pipe. A file without one good line is taken for a mistake."""
    entries = list(_entries(path, max_body_bytes))
    requests = [entry for entry in entries if isinstance(entry, Request)]
    bad_lines = [entry for entry in entries if isinstance(entry, BadLine)]
    if not requests:
        example = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'
        fault = f" Line {bad_lines[0].line}: {bad_lines[0].reason}." if bad_lines else ""
        raise ValueError(f"{path} holds no request.{fault} A batch file has one on each line, as in {example}")
    return requests, bad_lines
