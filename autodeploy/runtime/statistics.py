"""Counts and times all that an engine has done, under the names of vLLM's metrics."""

import bisect
import itertools
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from autodeploy.core.metrics import Counter, Gauge, Histogram, Metric, Vector
from autodeploy.core.outputs import RequestMetrics, add_counts
from autodeploy.runtime.request import Sequence, SequenceUpdate
from autodeploy.runtime.scheduler import SchedulerStats

_SECONDS = [float(f"{base}e{power}") for power in range(-3, 3) for base in (1, 2.5, 5)]
_GAP_SECONDS = [float(f"{base}e{power}") for power in range(-4, 2) for base in (1, 1.5, 2.5, 3.5, 5, 7.5)]
_TOKENS = [float(base * 10**power) for power in range(7) for base in (1, 2, 5)]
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
_HISTOGRAMS = {
    "request_queue_time_seconds": ("From a request's arrival to its first step", _SECONDS),
    "request_prefill_time_seconds": ("From a request's first step to its first token", _SECONDS),
    "request_decode_time_seconds": ("From a request's first token to its last", _SECONDS),
    "time_to_first_token_seconds": ("TTFT: from a request's arrival to its first token", _SECONDS),
    "e2e_request_latency_seconds": ("From a request's arrival to its last token", _SECONDS),
    "request_time_per_output_token_seconds": ("A request's mean time for each later token", _SECONDS),
    "inter_token_latency_seconds": ("Between two steps that gave a sequence tokens", _GAP_SECONDS),
    "request_prompt_tokens": ("Tokens of a request's prompt", _TOKENS),
    "request_generation_tokens": ("Tokens of a sample", _TOKENS),
    "request_max_num_generation_tokens": ("Tokens of a request's longest sample", _TOKENS),
    "iteration_tokens_total": ("Tokens that a step prefilled or gave", _TOKENS),
}
_GAUGES = {  # In the order of `SchedulerStats`.
    "num_requests_running": "Sequences that are in the batch",
    "num_requests_waiting": "Sequences that wait for a place in it",
    "kv_cache_usage_perc": "The share of the KV cache's fullest pool that sequences hold, from 0 to 1",
}
_MEANINGS = {
    **_COUNTERS,
    **_GAUGES,
    **{name: meaning for name, (meaning, _) in _HISTOGRAMS.items()},
    "spec_decode_num_accepted_tokens_per_pos": "Drafts that were returned, at each depth",
    "request_success": "Sequences that ended, by their reason",
}
MEANINGS = {f"vllm:{name}": meaning for name, meaning in _MEANINGS.items()}


class _Distribution:
    def __init__(self, bounds: list[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def add(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def histogram(self, name: str) -> Histogram:
        buckets = dict(zip([*map(str, self._bounds), "+Inf"], itertools.accumulate(self._counts), strict=True))
        return Histogram(name, {}, buckets["+Inf"], self._sum, buckets)


@dataclass(slots=True)
class _Progress:
    """A request's. The two dicts have an entry for each running sample that has a token."""

    arrived_at: float
    num_unfinished: int = 0
    first_token_at: float | None = None
    longest: int = 0
    is_cut_short: bool = False
    lengths: dict[int, int] = field(default_factory=dict)
    last_token_at: dict[int, float] = field(default_factory=dict)


class Statistics:
    """Tokens and the times up to them are counted as they come, and the rest when a sample or its request ends.

    Any thread may call it. Its owner replaces `lock` after a fork.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._counts = dict.fromkeys(_COUNTERS, 0)
        self._distributions = {name: _Distribution(bounds) for name, (_, bounds) in _HISTOGRAMS.items()}
        self._accepted_per_position: tuple[int, ...] = ()
        self._endings = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self._requests: dict[int, _Progress] = {}  # By the id of each request that has not ended.

    def count_arrivals(self, sequences: Iterable[Sequence]) -> None:
        with self.lock:
            for sequence in sequences:
                self._requests.setdefault(id(sequence.request), _Progress(sequence.arrived_at)).num_unfinished += 1

    def count_updates(self, updates: list[SequenceUpdate], num_prefilled: int = 0) -> None:
        now = time.perf_counter()
        with self.lock:
            if num_tokens := num_prefilled + sum(len(update.token_ids) for update in updates):
                self._observe("iteration_tokens_total", num_tokens)
            for update in updates:
                if (progress := self._requests.get(id(update.request))) is None:
                    continue
                if update.token_ids:
                    self._count_tokens(progress, update, now)
                if update.finish:
                    self._count_end(progress, update, "error" if update.error else update.finish.finish_reason, now)

    def metrics(self, model: str, load: SchedulerStats) -> list[Metric]:
        """The scheduler's load now, and the engine's totals so far."""
        gauges = [Gauge(f"vllm:{name}", {}, value) for name, value in zip(_GAUGES, load, strict=True)]
        with self.lock:
            totals = list(self._totals())
        return [replace(metric, labels={"model_name": model} | metric.labels) for metric in (*gauges, *totals)]

    def _totals(self) -> Iterator[Metric]:
        for name, count in self._counts.items():
            yield Counter(f"vllm:{name}", {}, count)
        yield Vector("vllm:spec_decode_num_accepted_tokens_per_pos", {}, list(self._accepted_per_position))
        for reason, count in self._endings.items():
            yield Counter("vllm:request_success", {"finished_reason": reason}, count)
        for name, distribution in self._distributions.items():
            yield distribution.histogram(f"vllm:{name}")

    def _observe(self, name: str, value: float) -> None:
        self._distributions[name].add(max(value, 0))

    def _count_tokens(self, progress: _Progress, update: SequenceUpdate, now: float) -> None:
        if progress.first_token_at is None:
            progress.first_token_at = now
            self._count_prompt(len(update.request.prompt), update.metrics, now - progress.arrived_at)
        if (before := progress.last_token_at.get(update.index)) is not None:
            self._observe("inter_token_latency_seconds", now - before)
        progress.last_token_at[update.index] = now
        progress.lengths[update.index] = progress.lengths.get(update.index, 0) + len(update.token_ids)
        self._counts["generation_tokens"] += len(update.token_ids)

    def _count_prompt(self, length: int, metrics: RequestMetrics, seconds: float) -> None:
        self._counts["prompt_tokens"] += length
        self._counts["prefix_cache_queries"] += length
        self._counts["prefix_cache_hits"] += metrics.cached_tokens
        self._observe("request_prompt_tokens", length)
        self._observe("time_to_first_token_seconds", seconds)
        self._observe("request_queue_time_seconds", seconds - metrics.prefill_seconds)
        self._observe("request_prefill_time_seconds", metrics.prefill_seconds)

    def _count_end(self, progress: _Progress, update: SequenceUpdate, reason: str, now: float) -> None:
        self._endings[reason] += 1
        self._count_drafts(update.metrics)
        progress.last_token_at.pop(update.index, None)
        length = progress.lengths.pop(update.index, 0)
        progress.longest = max(progress.longest, length)
        if reason in ("abort", "error"):
            progress.is_cut_short = True
        else:
            self._observe("request_generation_tokens", length)
        progress.num_unfinished -= 1
        if not progress.num_unfinished:
            del self._requests[id(update.request)]
            self._count_request(progress, now)

    def _count_drafts(self, metrics: RequestMetrics) -> None:
        self._counts["spec_decode_num_drafts"] += sum(metrics.drafted_per_position[:1])
        self._counts["spec_decode_num_draft_tokens"] += metrics.drafted
        self._counts["spec_decode_num_accepted_tokens"] += metrics.accepted
        self._counts["num_preemptions"] += metrics.preemptions
        self._accepted_per_position = add_counts(self._accepted_per_position, metrics.accepted_per_position)

    def _count_request(self, progress: _Progress, now: float) -> None:
        if progress.is_cut_short or progress.first_token_at is None:
            return
        decode_seconds = now - progress.first_token_at
        self._observe("e2e_request_latency_seconds", now - progress.arrived_at)
        self._observe("request_decode_time_seconds", decode_seconds)
        self._observe("request_max_num_generation_tokens", progress.longest)
        if progress.longest > 1:
            self._observe("request_time_per_output_token_seconds", decode_seconds / (progress.longest - 1))
