"""A head's files, and atomic writes."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

PARTIAL = ".partial"


def head_files(tensors: dict[str, Tensor], config: dict[str, Any]) -> dict[str, bytes]:
    text = json.dumps(config, indent=2) + "\n"
    return {"model.safetensors": safetensors.torch.save(tensors, {"format": "pt"}), "config.json": text.encode()}


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def move(source: Path, destination: Path) -> None:
    source.replace(destination)
    _sync(destination.parent)


def write_atomic(path: Path, payload: bytes) -> None:
    """Writes a file atomically: a kill, a power cut or a full disk leaves what was at `path` before."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(payload)
            file.flush()
            os.fsync(file.fileno())
        move(partial, path)
    except OSError as error:
        problem = f"{path} cannot be written: {error.strerror}. What was saved before is whole, and the run can resume"
        raise OSError(error.errno, problem) from error
    finally:
        partial.unlink(missing_ok=True)
