"""Several replicas of an engine on Ray; see docs/guide/scaling.md. It needs `autodeploy[ray]`."""

import importlib.util

if importlib.util.find_spec("ray") is None:
    raise ModuleNotFoundError("Replicas need Ray, which is an extra: pip install '.[ray]' in a clone", name="ray")

from autodeploy.scale.batches import generate_dataset
from autodeploy.scale.cluster import connect

__all__ = ["connect", "generate_dataset"]
