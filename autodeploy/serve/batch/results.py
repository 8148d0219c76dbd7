"""The lines of a batch's output. A line's id says which request it answers and under which settings.

So the output is all that a run needs to resume, and it can be moved or filtered like any file.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from autodeploy.factories.checkpoint import hub
from autodeploy.factories.checkpoint.model_files import describing_files
from autodeploy.factories.checkpoint.weight_files import ADAPTER_NAMES
from autodeploy.serve.batch.input_file import BadLine, Request
from autodeploy.serve.config import LoraModule
from autodeploy.serve.fields import Json
from autodeploy.serve.local import Reply

_PREFIX = "batch_req_ad_"  # No id of OpenAI's or vLLM's starts so.
_ID = re.compile(_PREFIX + r"([0-9a-f]{12})_([0-9a-f]{24})")
LINE_START = f'{{"id": "{_PREFIX}'.encode()


class ResultId(NamedTuple):
    settings: str
    request: str

    def __str__(self) -> str:
        return f"{_PREFIX}{self.settings}_{self.request}"


class Stored(NamedTuple):
    """What a run must know of a line that an earlier one wrote."""

    id: ResultId
    custom_id: str | None
    has_failed: bool


def _hashed(settings: object) -> str:
    return hashlib.sha256(json.dumps(settings, default=str).encode()).hexdigest()[:12]


def content_of(adapter: str | os.PathLike[str]) -> list[str]:
    """The hashes of its weights, config and any tokenizer. One that cannot be read gives no answers anyway."""
    hashes = []
    with contextlib.suppress(ValueError, OSError):
        folder = hub.resolve(adapter, revision=None, weights=False, code=False)
        files = *describing_files(folder, code=False), *(folder / name for name in ADAPTER_NAMES)
        for path in filter(Path.is_file, files):
            with path.open("rb") as file:
                hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashes


class Results:
    """Makes the lines for one choice of `settings`: those that decide the answers. A request's adapter is one more."""

    def __init__(self, settings: Json, adapters: Sequence[LoraModule] = ()) -> None:
        self._settings = _hashed(settings)
        self._with_adapter = {each.name: _hashed([settings, content_of(each.path)]) for each in adapters}

    def id_of(self, request: Request) -> ResultId:
        return ResultId(self._with_adapter.get(request.model or "", self._settings), request.digest()[:24])

    def has_settings_of(self, result_id: ResultId) -> bool:
        return result_id.settings == self._settings or result_id.settings in self._with_adapter.values()

    def answered(self, request: Request, reply: Reply) -> Json:
        """A refusal has an `error` too, so that one field tells every failure."""
        body = json.loads(reply.body)
        response = {"status_code": reply.status, "request_id": reply.request_id, "body": body}
        error = None
        if reply.status != 200:
            refusal = body["error"]
            error = _error(request.line, refusal.get("code") or refusal["type"], refusal["message"])
        return {"id": str(self.id_of(request)), "custom_id": request.custom_id, "response": response, "error": error}

    def unread(self, bad: BadLine) -> Json:
        result_id = ResultId(self._settings, f"{bad.line:024x}")
        error = _error(bad.line, bad.code, bad.reason)
        return {"id": str(result_id), "custom_id": bad.custom_id, "response": None, "error": error}


def _error(line: int, code: str, message: str) -> Json:
    return {"code": code, "message": message, "line": line}


def stored_in(data: bytes) -> Stored | None:
    """`None` unless `Results` made this line."""
    try:
        fields = json.loads(data)
        parts = _ID.fullmatch(fields["id"])
        return parts and Stored(ResultId(*parts.groups()), fields["custom_id"], fields["error"] is not None)
    except (ValueError, RecursionError, LookupError, TypeError):
        return None


def output_tokens(result: Json) -> int:
    usage = (result["response"]["body"].get("usage") if result["response"] else None) or {}
    return usage.get("completion_tokens", usage.get("output_tokens", 0))
