"""Remembers what was measured on a kind of GPU, in the compile cache."""

import contextvars
import json
from typing import Any

from autodeploy.base import disk_cache
from autodeploy.runtime.gpu.device import CudaDevice


def recall(device: CudaDevice, key: Any) -> Any:
    """The JSON value under `key`, or `None`."""
    payload = disk_cache.read([device.identity(), key])
    return None if payload is None else json.loads(payload)


def remember(device: CudaDevice, key: Any, value: Any) -> None:
    """It is written outside the compile's context, since it holds whether or not that compile succeeds."""
    contextvars.Context().run(disk_cache.write, [device.identity(), key], json.dumps(value).encode())
