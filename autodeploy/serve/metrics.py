"""What `/metrics` shows: the engine's metrics in Prometheus' form, and the server's own."""

import time
from collections.abc import Callable, Iterator

import prometheus_client
from prometheus_client.core import Metric as Family

from autodeploy.core.metrics import Counter, Gauge, Histogram, Metric, Vector
from autodeploy.runtime.statistics import MEANINGS

_TYPES = {Counter: "counter", Vector: "counter", Gauge: "gauge", Histogram: "histogram"}


def _samples(metric: Metric) -> Iterator[tuple[str, dict[str, str], float]]:
    """The suffix, the further labels and the value of each."""
    match metric:
        case Gauge():
            yield "", {}, metric.value
        case Counter():
            yield "_total", {}, metric.value
        case Vector():
            yield from (("_total", {"position": str(at)}, count) for at, count in enumerate(metric.values))
        case Histogram():
            yield from (("_bucket", {"le": bound}, count) for bound, count in metric.buckets.items())
            yield "_count", {}, metric.count
            yield "_sum", {}, metric.sum


class Metrics:
    """The Prometheus registry of one server."""

    def __init__(self, model: str, engine_metrics: Callable[[str], list[Metric]]) -> None:
        self._model = model
        self._engine_metrics = engine_metrics
        self._created_at = time.time()
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(self)
        prometheus_client.ProcessCollector(registry=self._registry)
        self._errors = prometheus_client.Counter(
            "autodeploy:errors",
            "Requests that were refused or failed",
            ["model_name", "status"],
            registry=self._registry,
        )

    def add_engine_process(self, process_id: int) -> None:
        prometheus_client.ProcessCollector("autodeploy:engine", lambda: process_id, registry=self._registry)

    def count_error(self, status: int) -> None:
        self._errors.labels(self._model, status).inc()

    def collect(self) -> list[Family]:
        families: dict[str, Family] = {}
        for metric in self._engine_metrics(self._model):
            family = families.setdefault(metric.name, Family(metric.name, MEANINGS[metric.name], _TYPES[type(metric)]))
            for suffix, labels, value in _samples(metric):
                family.add_sample(metric.name + suffix, metric.labels | labels, value)
            if isinstance(metric, Counter | Histogram):
                family.add_sample(f"{metric.name}_created", metric.labels, self._created_at)
        return list(families.values())

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)
