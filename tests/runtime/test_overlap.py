"""Which steps start before the last has been read, and what a steady step costs in Python."""

import sys

import pytest

from autodeploy import LLM, KvCacheConfig, SamplingParams
from tests.models import assert_all_pages_free, engine_of, outcome, random_prompts, solo, speculative
from tests.runtime.ahead import run_ahead

PROMPTS = random_prompts(8, 5, 30)
PARAMS = SamplingParams(max_tokens=60, logprobs=1)
UNREPEATED = SamplingParams(max_tokens=60, frequency_penalty=2, presence_penalty=2, logit_bias={1: -100})


def num_waits(runner):
    return runner.num_steps - runner.num_overlapped - 1


def test_no_step_waits_while_requests_join_in_chunks_and_stop(tiny, tiny_draft, plain, monkeypatch):
    llm = speculative(tiny, tiny_draft, 3, max_batch_size=3, max_num_tokens=20)
    runner = run_ahead(llm, monkeypatch)
    kinds = [{}, {"regex": "[a-z]{9,40}"}, {"repetition_penalty": 1.2}, {"stop_token_ids": list(range(20))}]
    params = [SamplingParams(max_tokens=20 + 7 * at, logprobs=1, **kinds[at % 4]) for at in range(8)]
    results = llm.generate(PROMPTS, params)
    assert list(map(outcome, results)) == solo(plain, PROMPTS, params)
    assert sum(result.metrics.accepted for result in results) > 50
    assert num_waits(runner) == 0


def test_the_device_gives_a_fixed_tree_the_drafts_that_the_host_would(tiny, tiny_draft, monkeypatch):
    ahead, waiting = (speculative(tiny, tiny_draft, 3) for _ in range(2))
    run_ahead(ahead, monkeypatch)
    params = SamplingParams(max_tokens=40, trace=True)
    traces = [[entry for result in llm.generate(PROMPTS, params) for entry in result.trace] for llm in (ahead, waiting)]
    assert traces[0] == traces[1] != []
    assert [entry.sources for entry in traces[0]] == [entry.sources for entry in traces[1]]


def test_planned_steps_overlap_and_verify_trees(tiny, tiny_draft, plain, monkeypatch):
    llm = speculative(tiny, tiny_draft, None, {"suffix_drafts": False})
    runner = run_ahead(llm, monkeypatch)
    [result] = llm.generate(PROMPTS[0], SamplingParams(max_tokens=60, logprobs=1, trace=True))
    assert [outcome(result)] == solo(plain, PROMPTS[:1], PARAMS)
    assert result.metrics.accepted > 20
    assert max(len(entry.tokens) for entry in result.trace) > 2
    assert num_waits(runner) <= 2


@pytest.mark.parametrize("drafting", ["auto", {"method": "suffix", "max_draft_len": 4}])
def test_suffix_drafts_are_waited_for_only_where_they_pay(tiny, monkeypatch, drafting):
    llm = LLM(tiny, speculative_config=drafting)
    runner = run_ahead(llm, monkeypatch)
    [first] = llm.generate([1], UNREPEATED)
    assert num_waits(runner) == 0
    [second] = llm.generate([1], UNREPEATED)
    assert outcome(second) == outcome(first)
    assert second.metrics.accepted > 30


def test_a_named_rule_gets_the_drafts_of_an_engine_that_never_runs_ahead(tiny, tiny_draft, monkeypatch):
    ahead, waiting = (speculative(tiny, tiny_draft, 3) for _ in range(2))
    runner = run_ahead(ahead, monkeypatch)
    params = [
        SamplingParams(max_tokens=20, asd_budget=9.0, asd_local_ratio=1.0, regex="[ -~]*", ignore_eos=True),
        PARAMS,
    ]
    results = [llm.generate(PROMPTS[:2], params) for llm in (ahead, waiting)]
    assert list(map(outcome, results[0])) == list(map(outcome, results[1]))
    assert results[0][0].metrics.asd_regret == results[1][0].metrics.asd_regret > 0
    assert 0 < runner.num_overlapped < runner.num_steps - 5


def test_a_step_that_fails_to_start_spares_a_request_that_the_last_one_ended(tiny, plain, monkeypatch):
    llm = LLM(tiny)
    runner = run_ahead(llm, monkeypatch)
    start = runner.start
    monkeypatch.setattr(runner, "start", lambda inputs: start(inputs) if runner.num_steps < 2 else 1 / 0)
    with pytest.raises(ZeroDivisionError) as failure:
        llm.generate(PROMPTS[:2], [SamplingParams(max_tokens=2), PARAMS])
    assert [result and len(result.outputs[0].token_ids) for result in failure.value.results] == [2, None]
    assert isinstance(llm.engine_client.failure, ZeroDivisionError)
    monkeypatch.setattr(runner, "start", start)
    assert solo(llm, PROMPTS[:2], PARAMS) == solo(plain, PROMPTS[:2], PARAMS)
    assert_all_pages_free(llm)


def test_results_that_are_lost_take_the_next_step_with_them(tiny, plain, monkeypatch):
    llm = LLM(tiny)
    runner = run_ahead(llm, monkeypatch)
    start = runner.start

    def failing(inputs):
        started = start(inputs)
        return started._replace(wait=lambda: 1 / 0) if runner.num_steps == 3 else started

    monkeypatch.setattr(runner, "start", failing)
    with pytest.raises(ZeroDivisionError):
        llm.generate(PROMPTS[:2], PARAMS)
    assert solo(llm, PROMPTS[:2], PARAMS) == solo(plain, PROMPTS[:2], PARAMS)
    assert_all_pages_free(llm)


@pytest.mark.parametrize("drafting", [None, {"method": "suffix", "max_draft_len": 2}, "chain"])
def test_a_steady_step_makes_as_many_python_calls_for_any_number_of_sequences(tiny, tiny_draft, drafting):
    drafting = {"model": tiny_draft, "max_draft_len": 2} if drafting == "chain" else drafting
    llm = LLM(tiny, speculative_config=drafting, max_batch_size=32, kv_cache_config=KvCacheConfig(tokens_per_block=64))
    client, engine = llm.engine_client, engine_of(llm)
    params = SamplingParams(max_tokens=60, repetition_penalty=1.1, ignore_eos=True)

    def calls_in_a_step(num_sequences):
        for token in range(num_sequences):
            engine.add(client.prepare(client.encoder.encode([token]), params, streaming=False).sequences)
        for _ in range(3):
            engine.step()
        for builder in engine._builders:  # Or the count would depend on whether a step of this size came before.
            builder._buffers.cache_clear()
        calls = []
        sys.setprofile(lambda frame, event, _: calls.append(event))
        try:
            engine.step()
        finally:
            sys.setprofile(None)
        engine.abort_all()
        return len(calls)

    assert calls_in_a_step(32) == calls_in_a_step(2)
