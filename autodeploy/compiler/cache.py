"""The compile cache on disk. It is disposable: an entry that is stale or damaged is rebuilt."""

import functools
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch.fx import GraphModule

from autodeploy import factories, transforms
from autodeploy.core.progress import logger
from autodeploy.kernels import ops
from autodeploy.transforms import serialise
from autodeploy.transforms.pipeline import PassReport

_DIGEST_BYTES = 32


def _folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autodeploy"
    return Path(os.environ.get("AUTODEPLOY_CACHE") or default)


@functools.cache
def _code_version() -> list[str]:
    """Identifies all the code that shapes a graph."""
    digest = hashlib.sha256()
    for package in (factories, transforms, ops):
        for file in sorted(Path(str(package.__file__)).parent.rglob("*.py")):
            digest.update(file.read_bytes())
    return [digest.hexdigest(), torch.__version__, transformers.__version__]


def _path(key: Any, suffix: str) -> Path:
    return _folder() / (
        hashlib.sha256(json.dumps([_code_version(), key], sort_keys=True).encode()).hexdigest() + suffix
    )


def _write(path: Path, payload: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            (staged := Path(staging) / path.name).write_bytes(hashlib.sha256(payload).digest() + payload)
            staged.replace(path)
    except OSError as error:
        logger.warning("The compile cache cannot be written, so the next start will compile again: %s", error)


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    payload = stored[_DIGEST_BYTES:]
    return payload if hashlib.sha256(payload).digest() == stored[:_DIGEST_BYTES] else None


def store_graph(key: Any, module: GraphModule, reports: list[PassReport]) -> None:
    try:
        description, constants = serialise.dump(module)
    except ValueError as error:
        logger.warning("This graph cannot be cached, so the next start will compile again: %s", error)
        return
    header = json.dumps([description, [report[1:4] for report in reports]]).encode()
    _write(_path(key, ".graph"), header + b"\n" + safetensors.torch.save(constants))


def load_graph(key: Any, role: str) -> tuple[GraphModule, list[PassReport]] | None:
    if (payload := _read(_path(key, ".graph"))) is None:
        return None
    header, _, constants = payload.partition(b"\n")
    description, reports = json.loads(header)
    module = serialise.load(description, safetensors.torch.load(constants))
    return module, [PassReport(role, name, matches, seconds, cached=True) for name, matches, seconds in reports]


def mark_checked(key: Any) -> None:
    _write(_path(key, ".checked"), b"")


def is_checked(key: Any) -> bool:
    return _read(_path(key, ".checked")) is not None
