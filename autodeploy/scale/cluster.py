"""Starts or joins a Ray cluster, and divides its cores and GPUs among replicas."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock
from urllib.parse import urlsplit

import ray
import torch

from autodeploy.base.errors import summary
from autodeploy.base.log import logger
from autodeploy.base.validation import check_integer
from autodeploy.compat.options import engine_config
from autodeploy.core.config import KvCacheConfig
from autodeploy.llm import LLM
from autodeploy.scale import private_ray

_LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # The last keeps it on loopback.
_OBJECT_STORE_BYTES = 2**29
_SECONDS_TO_ANSWER = 10


def _start_locally(replicas: int) -> None:
    """Starts a local Ray, with one core more than the machine has for the tasks that read and write a dataset."""
    cores = max(torch.get_num_threads(), replicas) + 1
    options: Any = {"num_cpus": cores, "object_store_memory": _OBJECT_STORE_BYTES, "logging_level": logging.WARNING}
    with private_ray.on_loopback():
        ray.init("local", include_dashboard=False, log_to_driver=False, **options)


def _check_reachable(address: str) -> None:
    """Fails fast on a wrong address, which Ray would retry for many minutes."""
    if (place := urlsplit(address if "://" in address else f"//{address}")).port:
        socket.create_connection((place.hostname, place.port), _SECONDS_TO_ANSWER).close()


@contextlib.contextmanager
def connect(address: str | None = None, *, replicas: int = 1) -> Iterator[None]:
    """Joins the cluster at `address`, or starts a Ray of its own with room for that many replicas."""
    if ray.is_initialized():
        raise ValueError("this process is already connected to Ray, so it needs no connect()")
    # Ray Data would ask a Prometheus on this machine for figures to report.
    with mock.patch.dict(os.environ, {"RAY_DATA_USAGE_DISABLED": "1", **(_LOCAL if address is None else {})}):
        try:
            if address is None:
                _start_locally(replicas)
            else:
                _check_reachable(address)
                ray.init(address, log_to_driver=False, logging_level=logging.WARNING)
        except (OSError, RuntimeError, ValueError) as error:
            raise ConnectionError(f"Ray at {address or 'this machine'} cannot be reached: {summary(error)}") from error
        try:
            yield
        finally:
            ray.shutdown()


class Replica(NamedTuple):
    """The model, options and resources with which each replica builds its engine."""

    model: str
    options: dict[str, Any]
    threads: int
    gpus: int

    @property
    def resources(self) -> dict[str, Any]:
        return {"num_cpus": self.threads, "num_gpus": self.gpus}

    def open(self) -> LLM:
        torch.set_num_threads(self.threads)
        return LLM(self.model, **self.options)


def plan_replicas(model: Any, options: Mapping[str, Any], replicas: int, threads: int | None) -> Replica:
    """Chooses each replica's cores and GPUs. Raises if the cluster is too small, where Ray would wait forever."""
    check_integer("replicas", replicas, 1)
    check_integer("threads", threads, 1)
    config = engine_config(model, {**options, "device": "cpu"})  # This machine need not have what the cluster has.
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cores = [int(node.get("CPU", 0)) for node in nodes]
    device = str(options.get("device") or "auto")
    if device not in ("auto", "cpu", "cuda"):
        raise ValueError(f"Ray gives each replica its GPUs, so device must be 'cpu' or 'cuda'; got {device!r}")
    uses_gpus = device == "cuda" or (device == "auto" and any(node.get("GPU") for node in nodes))
    gpus = config.world_size if uses_gpus else 0

    def room(each: int) -> list[int]:
        """How many replicas fit on each node, with `each` cores per replica."""
        return [
            min(node_cores // each, int(node.get("GPU", 0)) // gpus if gpus else node_cores)
            for node_cores, node in zip(cores, nodes, strict=True)
        ]

    fitting = (
        each for each in range(max(cores), 0, -1) if sum(room(each)) >= replicas and each * replicas < sum(cores)
    )
    threads = threads or next(fitting, 1)
    if sum(room(threads)) < replicas:
        raise ValueError(
            f"replicas is {replicas}, each with {threads} cores and {gpus} GPUs, but Ray has room for "
            f"{sum(room(threads))}: lower replicas or threads"
        )
    free = ray.available_resources()
    if free.get("CPU", 0) < replicas * threads or free.get("GPU", 0) < replicas * gpus:
        logger.warning("The replicas will wait for cores or GPUs that other work on this Ray holds.")
    settled = {**options, "device": "cuda" if gpus else "cpu"}
    if not gpus and config.kv_cache_config.free_gpu_memory_fraction == KvCacheConfig.free_gpu_memory_fraction:
        settled["gpu_memory_utilization"] = KvCacheConfig.free_gpu_memory_fraction / min(max(room(threads)), replicas)
    return Replica(str(Path(model).resolve()) if Path(model).exists() else str(model), settled, threads, gpus)
