import itertools
import time
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from autodeploy import LLM, SamplingParams
from autodeploy.runtime import statistics, step_results
from autodeploy.serve.metrics import Metrics
from autodeploy.v1.metrics.reader import Counter, Histogram, Vector
from tests.models import engine_of

# What vLLM's Grafana dashboards query.
DASHBOARD_HISTOGRAMS = (
    *("e2e_request_latency_seconds", "time_to_first_token_seconds", "inter_token_latency_seconds"),
    *("request_time_per_output_token_seconds", "request_queue_time_seconds", "request_prefill_time_seconds"),
    *("request_decode_time_seconds", "request_prompt_tokens", "request_generation_tokens"),
    *("request_max_num_generation_tokens", "iteration_tokens_total"),
)
DASHBOARD_VALUES = (
    *("prompt_tokens_total", "generation_tokens_total", "request_success_total"),
    *("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"),
)


def by_name(llm):
    return {
        metric.labels.get("finished_reason", metric.name.removeprefix("vllm:")): metric for metric in llm.get_metrics()
    }


def test_the_counts_are_those_of_the_results_offline_and_served(tiny, tiny_draft):
    with LLM(tiny, speculative_config={"model": tiny_draft, "max_draft_len": 2}) as llm:
        results = [llm.generate(range(40), SamplingParams(max_tokens=20, n=n))[0].metrics for n in (1, 2)]
    found = by_name(llm)
    accepted = [sum(result.accepted_per_position[depth] for result in results) for depth in range(2)]
    labels = {"model_name": str(tiny)}
    assert found["spec_decode_num_accepted_tokens_per_pos"] == Vector(
        "vllm:spec_decode_num_accepted_tokens_per_pos", labels, accepted
    )
    assert {name: metric.value for name, metric in found.items() if isinstance(metric, Counter) and metric.value} == {
        "spec_decode_num_drafts": sum(result.drafted_per_position[0] for result in results),
        "spec_decode_num_draft_tokens": sum(result.drafted for result in results),
        "spec_decode_num_accepted_tokens": sum(accepted),
        "prompt_tokens": 80,
        "generation_tokens": 60,
        "prefix_cache_queries": 80,
        "prefix_cache_hits": 32,
        "length": 3,
    }
    sizes = {name: (metric.count, metric.sum) for name, metric in found.items() if isinstance(metric, Histogram)}
    assert (sizes["request_generation_tokens"], sizes["request_max_num_generation_tokens"]) == ((3, 60), (2, 40))
    assert sizes["iteration_tokens_total"][1] == 39 + 7 + 7 + 60
    assert sizes["inter_token_latency_seconds"][0] == sum(result.steps for result in results) - 3
    assert [found["request_prompt_tokens"].buckets[bound] for bound in ("20.0", "50.0", "+Inf")] == [0, 2, 2]

    text = Metrics("served", llm.engine_client.metrics).text().decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    served = {sample.name.removeprefix("vllm:"): sample for sample in samples}
    wanted = [*DASHBOARD_VALUES, *map("".join, itertools.product(DASHBOARD_HISTOGRAMS, ("_bucket", "_sum", "_count")))]
    assert {served[name].labels["model_name"] for name in wanted} == {"served"}
    assert all((served[f"{name}_count"].value, served[f"{name}_sum"].value) == sizes[name] for name in sizes)


def test_each_gap_between_tokens_is_timed(plain, monkeypatch):
    """The steps take 2, 0.03, 4 and 0.03 s, by a clock that only they move."""
    now, seconds = [time.perf_counter()], iter([2, 0.03, 4, 0.03])
    for module in (statistics, step_results):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: now[-1]))
    execute = engine_of(plain).runner.execute
    monkeypatch.setattr(
        engine_of(plain).runner, "execute", lambda inputs: now.append(now[-1] + next(seconds)) or execute(inputs)
    )
    client, before = plain.engine_client, by_name(plain)
    request = client.prepare(client.encoder.encode([1]), SamplingParams(max_tokens=4), streaming=False)
    client.submit(request.sequences, arrived_at=now[0] - 1)
    request.stream.result()
    after = by_name(plain)
    gaps = [metrics["inter_token_latency_seconds"].buckets for metrics in (before, after)]
    assert [gaps[1][bound] - gaps[0][bound] for bound in ("0.025", "0.035", "3.5", "5.0")] == [0, 2, 2, 3]
    names = "time_to_first_token_seconds", "request_decode_time_seconds", "e2e_request_latency_seconds"
    assert [after[name].sum - before[name].sum for name in names] == pytest.approx([3, 4.06, 7.06])


def test_a_request_that_fails_is_counted_and_forgotten(plain):
    before = by_name(plain)
    with pytest.raises(FloatingPointError):
        plain.generate([1], SamplingParams(logit_bias=dict.fromkeys(range(256), -float("inf"))))
    after = by_name(plain)
    assert after["error"].value == before["error"].value + 1
    assert after["e2e_request_latency_seconds"] == before["e2e_request_latency_seconds"]
    assert engine_of(plain).statistics._requests == {}
