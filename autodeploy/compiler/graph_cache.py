"""Keeps graphs, before their weights are loaded, in the compile cache."""

import json
from typing import Any

import safetensors.torch
from torch.fx import GraphModule

from autodeploy.base import disk_cache
from autodeploy.base.log import logger
from autodeploy.transforms import serialise
from autodeploy.transforms.pipeline import PassReport


def store_graph(key: Any, module: GraphModule, reports: list[PassReport]) -> None:
    try:
        description, constants = serialise.dump(module)
    except ValueError as error:
        logger.warning("This graph cannot be cached, so the next start will compile again: %s", error)
        return
    header = json.dumps([description, [(report.name, report.matches, report.seconds) for report in reports]]).encode()
    disk_cache.write(["graph", key], header + b"\n" + safetensors.torch.save(constants))


def load_graph(key: Any, role: str) -> tuple[GraphModule, list[PassReport]] | None:
    if (payload := disk_cache.read(["graph", key])) is None:
        return None
    header, _, constants = payload.partition(b"\n")
    description, reports = json.loads(header)
    module = serialise.load(description, safetensors.torch.load(constants))
    return module, [PassReport(role, name, matches, seconds, cached=True) for name, matches, seconds in reports]
