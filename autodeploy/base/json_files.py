"""Reads a file of settings that a user names."""

import json
from pathlib import Path
from typing import Any

from autodeploy.base.errors import summary


def read_json_object(file: Path) -> dict[str, Any]:
    try:
        parsed = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {summary(error)}") from error
    if isinstance(parsed, dict):
        return parsed
    raise ValueError(f"{file} must hold a JSON object")
