"""Lets any replica answer `/metrics` for all of them, through Ray's key-value store."""

import dataclasses
import time
from collections.abc import Callable, Iterable
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from autodeploy.scale import private_ray

_SECONDS_UNTIL_STALE = 30


@dataclasses.dataclass
class _Families:
    collect: Callable[[], Iterable[Any]]


class MetricsBoard:
    """Publishes one replica's Prometheus metrics, and merges those of all replicas."""

    def __init__(self, name: str, replica: str, local_text: Callable[[], bytes]) -> None:
        self._prefix = f"autodeploy/{name}/".encode()
        self._replica = replica
        self._local_text = local_text

    def post(self) -> None:
        private_ray.put_value(self._prefix + self._replica.encode(), b"%f\n%b" % (time.time(), self._local_text()))

    def merged(self) -> bytes:
        """All replicas' metrics, each sample with the label `replica`. The others' are as they last posted them."""
        self.post()
        families: dict[str, Any] = {}
        for key in private_ray.list_keys(self._prefix):
            posted, _, text = (private_ray.get_value(key) or b"0\n").decode().partition("\n")
            if time.time() - float(posted) > _SECONDS_UNTIL_STALE:
                private_ray.delete_value(key)
                continue
            label = {"replica": key.removeprefix(self._prefix).decode()}
            for family in text_string_to_metric_families(text):
                samples = family.samples
                family.samples = []
                families.setdefault(family.name, family).samples += [
                    sample._replace(labels=sample.labels | label) for sample in samples
                ]
        return generate_latest(_Families(families.values))
