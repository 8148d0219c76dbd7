"""The compile cache on disk. It is disposable: an entry that is stale or damaged reads as absent."""

import contextlib
import contextvars
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from autodeploy.base.log import logger
from autodeploy.base.opened_files import Stamp, whole_load
from autodeploy.base.scoped import holding
from autodeploy.base.staging import staging_folder
from autodeploy.kernels.cache_folder import cache_folder
from autodeploy.kernels.native import library_folder

_DIGEST_BYTES = 32
_PACKAGE = Path(__file__).parent.parent
_SOURCE_FOLDERS = ("base", "chat", "compiler", "core", "factories", "kernels", "runtime", "text", "transforms")
_deferred: contextvars.ContextVar[dict[Path, bytes] | None] = contextvars.ContextVar("deferred", default=None)


def _files(folder: Path, pattern: str) -> list[Path]:
    files = sorted(folder.rglob(pattern))
    if not files:
        raise FileNotFoundError(f"{folder} is missing, or holds no {pattern} files: install autodeploy again")
    return files


@functools.cache
def _code_version() -> list[str]:
    """Identifies all the code that shapes a graph, and the native libraries that the compile check runs it on."""
    sources = [file for folder in _SOURCE_FOLDERS for file in _files(_PACKAGE / folder, "*.py")]
    checksum = hashlib.sha256()
    for file in sources + _files(library_folder(), "*.so"):
        checksum.update(file.read_bytes())
    return [checksum.hexdigest(), version("torch"), version("transformers")]


def digest(key: Any) -> str:
    """Names an entry. It changes with the code too."""
    return hashlib.sha256(json.dumps([_code_version(), key], sort_keys=True).encode()).hexdigest()


def _path(key: Any) -> Path:
    return cache_folder() / digest(key)


@functools.cache
def _warn_unwritable(folder: Path, reason: str) -> None:
    logger.warning("The compile cache %s cannot be written (%s), so the next start will compile again.", folder, reason)


def file_identities(files: Iterable[Path]) -> list[Any]:
    """The part of a key that changes when these files do."""
    return list(map(Stamp.of, files))


def _store(path: Path, payload: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with staging_folder(path.parent) as staging:
            staged = staging / path.name
            staged.write_bytes(hashlib.sha256(payload).digest() + payload)
            staged.replace(path)
    except OSError as error:
        _warn_unwritable(path.parent, error.strerror)


@contextlib.contextmanager
def deferred_writes() -> Iterator[None]:
    """What this thread writes meanwhile is stored at the end, and only if nothing was raised.

    That is a `whole_load`, so no entry is stored whose key describes other files than those that were read.
    """
    if _deferred.get() is not None:  # The outermost decides.
        yield
        return
    entries: dict[Path, bytes] = {}
    with holding(_deferred, entries), whole_load():
        yield
    for path, payload in entries.items():
        _store(path, payload)


def write(key: Any, payload: bytes) -> None:
    """Stores an entry atomically. `key` is anything that JSON can hold."""
    if (entries := _deferred.get()) is None:
        _store(_path(key), payload)
    else:
        entries[_path(key)] = payload


def read(key: Any) -> bytes | None:
    path = _path(key)
    if path in (entries := _deferred.get() or {}):
        return entries[path]
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    payload = stored[_DIGEST_BYTES:]
    return payload if hashlib.sha256(payload).digest() == stored[:_DIGEST_BYTES] else None


def remembered(key: Any, compute: Callable[[], Any]) -> Any:
    """The JSON value stored under `key`, computed and stored first if there is none."""
    payload = read(key)
    if payload is None:
        payload = json.dumps(compute()).encode()
        write(key, payload)
    return json.loads(payload)
