"""The compile cache on disk. It is disposable: an entry that is stale or damaged reads as absent."""

import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from autodeploy.core.progress import logger

_DIGEST_BYTES = 32


@functools.cache
def _code_version() -> list[str]:
    """Identifies all the code that shapes a graph."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for folder in ("compiler", "core", "factories", "kernels", "transforms"):
        for file in sorted((package / folder).rglob("*.py")):
            digest.update(file.read_bytes())
    return [digest.hexdigest(), version("torch"), version("transformers")]


def _path(key: Any) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autodeploy"
    name = hashlib.sha256(json.dumps([_code_version(), key], sort_keys=True).encode()).hexdigest()
    return Path(os.environ.get("AUTODEPLOY_CACHE") or default) / name


@functools.cache
def _warn_unwritable(folder: Path, reason: str) -> None:
    logger.warning("The compile cache %s cannot be written (%s), so the next start will compile again.", folder, reason)


def write(key: Any, payload: bytes) -> None:
    """`key` is anything that JSON can hold."""
    path = _path(key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            (staged := Path(staging) / path.name).write_bytes(hashlib.sha256(payload).digest() + payload)
            staged.replace(path)
    except OSError as error:
        _warn_unwritable(path.parent, error.strerror)


def read(key: Any) -> bytes | None:
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    payload = stored[_DIGEST_BYTES:]
    return payload if hashlib.sha256(payload).digest() == stored[:_DIGEST_BYTES] else None


def remembered(key: Any, compute: Callable[[], Any]) -> Any:
    """The JSON value stored under `key`, computed and stored first if there is none."""
    if (payload := read(key)) is None:
        write(key, payload := json.dumps(compute()).encode())
    return json.loads(payload)
