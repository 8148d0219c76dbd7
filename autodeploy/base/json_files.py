"""Reads a file of settings."""

import json
from pathlib import Path
from typing import Any

from autodeploy.base.errors import summary


def read_json_object(
    file: Path, error_type: type[ValueError] = ValueError, *, only_utf8: bool = False, object_hook: Any = None
) -> dict[str, Any]:
    """Unless `only_utf8`, the file may be in UTF-16 or UTF-32, or start with a byte order mark."""
    try:
        parsed = json.loads(file.read_text("utf-8") if only_utf8 else file.read_bytes(), object_hook=object_hook)
    except (ValueError, RecursionError) as error:
        raise error_type(f"{file} is not valid JSON in UTF-8: {summary(error)}") from error
    if not isinstance(parsed, dict):
        raise error_type(f"{file} must hold a JSON object")
    return parsed
