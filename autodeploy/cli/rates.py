"""Throughput and acceptance rates over a set of requests."""

from collections.abc import Sequence
from typing import NamedTuple

from autodeploy import RequestOutput
from autodeploy.core.outputs import rates_per_position


class Rates(NamedTuple):
    """Aggregate rates: totals divided by totals, or `None` where there is nothing to divide by.

    Prefill gives a request's first token, so that token counts in neither the decode rate nor tokens per step.
    """

    decode_tokens_per_second: float | None
    prefill_tokens_per_second: float | None
    tokens_per_step: float | None
    acceptance_rate: float | None
    acceptance_per_position: list[float]


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def rates_of(results: Sequence[RequestOutput]) -> Rates:
    decoded = sum(len(result.outputs[0].token_ids) - 1 for result in results)
    prefilled = sum(len(result.prompt_token_ids) for result in results)
    metrics = [result.metrics for result in results]
    return Rates(
        ratio(decoded, sum(m.decode_seconds for m in metrics)),
        ratio(prefilled, sum(m.prefill_seconds for m in metrics)),
        ratio(decoded, sum(m.steps - 1 for m in metrics)),
        ratio(sum(m.accepted for m in metrics), sum(m.drafted for m in metrics)),
        rates_per_position(metrics),
    )


def shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
