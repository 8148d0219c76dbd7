"""What `/metrics` shows, under vLLM's names so that its dashboards work."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from autodeploy.core.outputs import RequestOutput
from autodeploy.runtime.scheduler import SchedulerStats

_SECONDS = [base * 10.0**power for power in range(-3, 3) for base in (1, 2.5, 5)]
_COUNTERS = {
    "spec_decode_num_drafts": "Trees that were verified",
    "spec_decode_num_draft_tokens": "Drafts that were verified",
    "spec_decode_num_accepted_tokens": "Drafts that were returned",
    "prompt_tokens": "Tokens of prompts",
    "generation_tokens": "Tokens of answers",
    "prefix_cache_queries": "Tokens of prompts that were looked up in the prefix cache",
    "prefix_cache_hits": "Those that were found",
    "num_preemptions": "Times that a sequence was preempted",
}
_GAUGES = {
    "num_requests_running": "Sequences that are in the batch",
    "num_requests_waiting": "Sequences that wait for a place in it",
    "kv_cache_usage_perc": "The share of the KV cache's fullest pool that sequences hold, from 0 to 1",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "TTFT: from a request's arrival to its first token",
    "request_time_per_output_token_seconds": "A request's mean time for each later token",
    "request_queue_time_seconds": "From a request's arrival to its first step",
    "e2e_request_latency_seconds": "From a request's arrival to its last token",
}


class Metrics:
    """The Prometheus registry of one engine. A request is counted when it ends."""

    def __init__(self, model: str, stats: Callable[[], SchedulerStats]) -> None:
        self._model = model
        self._stats = stats
        ProcessCollector(registry=(registry := CollectorRegistry()))
        self._registry, named = registry, ["model_name"]
        self._counters = {
            k: Counter(f"vllm:{k}", v, named, registry=registry).labels(model) for k, v in _COUNTERS.items()
        }
        self._gauges = [Gauge(f"vllm:{k}", v, named, registry=registry).labels(model) for k, v in _GAUGES.items()]
        self._histograms = [
            Histogram(f"vllm:{name}", text, named, registry=registry, buckets=_SECONDS).labels(model)
            for name, text in _HISTOGRAMS.items()
        ]

        def counter(name: str, text: str, label: str) -> Counter:
            return Counter(name, text, [*named, label], registry=registry)

        self._by_position = counter("vllm:spec_decode_num_accepted_tokens_per_pos", "Those at each depth", "position")
        self._endings = counter("vllm:request_success", "Sequences that ended, by their reason", "finished_reason")
        self._errors = counter("autodeploy:errors", "Requests that were refused or failed", "status")

    def count_error(self, status: int) -> None:
        self._errors.labels(self._model, status).inc()

    def count(self, result: RequestOutput, seconds: float) -> None:
        metrics = result.metrics
        lengths = [len(output.token_ids) for output in result.outputs]
        prompt_tokens = len(result.prompt_token_ids) if metrics.steps else 0
        counts = {
            "spec_decode_num_drafts": sum(metrics.drafted_per_position[:1]),
            "spec_decode_num_draft_tokens": metrics.drafted,
            "spec_decode_num_accepted_tokens": metrics.accepted,
            "prompt_tokens": prompt_tokens,
            "generation_tokens": sum(lengths),
            "prefix_cache_queries": prompt_tokens,
            "prefix_cache_hits": metrics.cached_tokens if metrics.steps else 0,
            "num_preemptions": metrics.preemptions,
        }
        for name, count in counts.items():
            self._counters[name].inc(count)
        for position, count in enumerate(metrics.accepted_per_position):
            self._by_position.labels(self._model, position).inc(count)
        for output in result.outputs:
            self._endings.labels(self._model, output.finish_reason).inc()
        if any(output.finish_reason == "abort" for output in result.outputs):
            return
        ttft = seconds - metrics.decode_seconds
        per_token = metrics.decode_seconds / (max(lengths) - 1) if max(lengths) > 1 else None
        times = ttft, per_token, ttft - metrics.prefill_seconds, seconds
        for histogram, value in zip(self._histograms, times, strict=True):
            if value is not None:
                histogram.observe(max(value, 0))

    def text(self) -> bytes:
        for gauge, value in zip(self._gauges, self._stats(), strict=True):
            gauge.set(value)
        return generate_latest(self._registry)
