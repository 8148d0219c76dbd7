"""An engine's metrics as plain values, in the classes that vLLM's `get_metrics` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    name: str
    labels: dict[str, str]


@dataclass(frozen=True)
class Counter(Metric):
    value: int


@dataclass(frozen=True)
class Gauge(Metric):
    value: float


@dataclass(frozen=True)
class Vector(Metric):
    """A counter for each draft position."""

    values: list[int]


@dataclass(frozen=True)
class Histogram(Metric):
    """`buckets` maps each bound, the last of which is "+Inf", to the number of observations up to it."""

    count: int
    sum: float
    buckets: dict[str, int]
