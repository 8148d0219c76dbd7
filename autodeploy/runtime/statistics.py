"""Counts and times all that an engine has done, under the names of vLLM's metrics."""

import bisect
import itertools
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from autodeploy.core.metrics import Counter, Gauge, Histogram, Metric, Vector
from autodeploy.core.outputs import RequestMetrics, add_counts
from autodeploy.runtime.request import Sequence, SequenceUpdate
from autodeploy.runtime.scheduler import SchedulerStats
from autodeploy.runtime.step_results import Progress

_SECONDS = [float(f"{base}e{power}") for power in range(-3, 3) for base in (1, 2.5, 5)]
_GAP_SECONDS = [float(f"{base}e{power}") for power in range(-4, 2) for base in (1, 1.5, 2.5, 3.5, 5, 7.5)]
_TOKENS = [float(base * 10**power) for power in range(7) for base in (1, 2, 5)]
_STEPS_PER_TALLY = 64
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

    def add_all(self, values: np.ndarray) -> None:
        counts = np.bincount(np.searchsorted(self._bounds, values), minlength=len(self._counts))
        self._counts = (counts + self._counts).tolist()
        self._sum += float(values.sum(dtype=np.float64))

    def histogram(self, name: str) -> Histogram:
        buckets = dict(zip([*map(str, self._bounds), "+Inf"], itertools.accumulate(self._counts), strict=True))
        return Histogram(name, {}, buckets["+Inf"], self._sum, buckets)


@dataclass(slots=True)
class _RequestProgress:
    arrived_at: float
    num_unfinished: int = 0
    first_token_at: float | None = None
    longest: int = 0
    is_cut_short: bool = False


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
        self._requests: dict[int, _RequestProgress] = {}  # By the id of each request that has not ended.
        self._steps: list[Progress] = []  # Those that have yet to be tallied.

    def count_arrivals(self, sequences: Iterable[Sequence]) -> None:
        with self.lock:
            for sequence in sequences:
                progress = self._requests.setdefault(id(sequence.request), _RequestProgress(sequence.arrived_at))
                progress.num_unfinished += 1

    def count_step(self, step: Progress) -> None:
        with self.lock:
            self._steps.append(step)
            if len(self._steps) == _STEPS_PER_TALLY:
                self._tally_steps()

    def count_first_token(self, sequence: Sequence) -> None:
        with self.lock:
            progress = self._requests[id(sequence.request)]
            if progress.first_token_at is None:
                progress.first_token_at = sequence.row.first_token_at
                seconds = sequence.row.first_token_at - progress.arrived_at
                self._count_prompt(len(sequence.request.prompt), sequence.metrics, seconds)

    def count_end(self, sequence: Sequence, update: SequenceUpdate) -> None:
        assert update.finish and update.metrics
        reason = "error" if update.error else update.finish.finish_reason
        length = sequence.row.length - sequence.row.prompt_length
        with self.lock:
            if (progress := self._requests.get(id(sequence.request))) is None:
                return
            self._endings[reason] += 1
            self._count_drafts(update.metrics)
            progress.longest = max(progress.longest, length)
            if reason in ("abort", "error"):
                progress.is_cut_short = True
            else:
                self._observe("request_generation_tokens", length)
            progress.num_unfinished -= 1
            if not progress.num_unfinished:
                del self._requests[id(sequence.request)]
                self._count_request(progress, time.perf_counter())

    def metrics(self, model: str, load: SchedulerStats) -> list[Metric]:
        """The scheduler's load now, and the engine's totals so far."""
        gauges = [Gauge(f"vllm:{name}", {}, value) for name, value in zip(_GAUGES, load, strict=True)]
        with self.lock:
            self._tally_steps()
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

    def _tally_steps(self) -> None:
        if not self._steps:
            return
        num_prefilled, num_generated, gaps = zip(*self._steps, strict=True)
        self._steps = []
        self._counts["generation_tokens"] += sum(num_generated)
        num_tokens = np.add(num_prefilled, num_generated)
        self._distributions["iteration_tokens_total"].add_all(num_tokens[num_tokens > 0])
        self._distributions["inter_token_latency_seconds"].add_all(np.concatenate(gaps))

    def _count_prompt(self, length: int, metrics: RequestMetrics, seconds: float) -> None:
        self._counts["prompt_tokens"] += length
        self._counts["prefix_cache_queries"] += length
        self._counts["prefix_cache_hits"] += metrics.cached_tokens
        self._observe("request_prompt_tokens", length)
        self._observe("time_to_first_token_seconds", seconds)
        self._observe("request_queue_time_seconds", seconds - metrics.prefill_seconds)
        self._observe("request_prefill_time_seconds", metrics.prefill_seconds)

    def _count_drafts(self, metrics: RequestMetrics) -> None:
        self._counts["spec_decode_num_drafts"] += sum(metrics.drafted_per_position[:1])
        self._counts["spec_decode_num_draft_tokens"] += metrics.drafted
        self._counts["spec_decode_num_accepted_tokens"] += metrics.accepted
        self._counts["num_preemptions"] += metrics.preemptions
        self._accepted_per_position = add_counts(self._accepted_per_position, metrics.accepted_per_position)

    def _count_request(self, progress: _RequestProgress, now: float) -> None:
        if progress.is_cut_short or progress.first_token_at is None:
            return
        decode_seconds = now - progress.first_token_at
        self._observe("e2e_request_latency_seconds", now - progress.arrived_at)
        self._observe("request_decode_time_seconds", decode_seconds)
        self._observe("request_max_num_generation_tokens", progress.longest)
        if progress.longest > 1:
            self._observe("request_time_per_output_token_seconds", decode_seconds / (progress.longest - 1))
