"""Turns the records of tools that ran elsewhere, such as a provider's web search, into text that a model can read."""

import json
from typing import Any

from autodeploy.serve.fields import Json

_BOOKKEEPING = frozenset(("type", "id", "call_id", "tool_use_id", "cache_control", "caller", "created_by"))
_OPAQUE = "encrypted_", "signature", "fingerprint"
_BINARY = "[binary data]"


def _readable(value: Any) -> Any:
    """Without ciphertext and base64, which would fill the context and say nothing."""
    if isinstance(value, list):
        return list(map(_readable, value))
    if isinstance(value, str):
        return _BINARY if value.startswith("data:") and ";base64," in value[:100] else value
    if not isinstance(value, dict):
        return value
    kept = {name: _readable(item) for name, item in value.items() if item is not None and not name.startswith(_OPAQUE)}
    binary = {"base64": "data", "image_generation_call": "result"}.get(str(value.get("type")))
    return kept | {binary: _BINARY} if binary in kept else kept


def readable_fields(record: Json) -> Json:
    return {name: value for name, value in _readable(record).items() if name not in _BOOKKEEPING}


def as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def note(record: Json) -> str:
    """One line, with the record's type and what it says."""
    return f"[{record['type']}: {as_text(readable_fields(record))}]"
