import asyncio
import gc
import random
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from autodeploy import LLM, KvCacheConfig, SamplingParams
from autodeploy.runtime.output.detokenizer import Detokenizer
from tests.models import assert_all_pages_free, engine_of, outcome, random_prompts, save_edited, solo, speculative

PROMPTS = random_prompts(6)
PARAMS = SamplingParams(max_tokens=40, logprobs=1)


@pytest.fixture
def llm(tiny, tiny_draft):
    cache = KvCacheConfig(max_tokens=256, tokens_per_block=4)
    with speculative(tiny, tiny_draft, max_num_tokens=16, kv_cache_config=cache) as engine:
        yield engine


def gate_steps(llm):
    """Each step then waits for one release of the returned semaphore."""
    engine, gate = engine_of(llm), threading.Semaphore(0)
    real = engine.runner.execute
    engine.runner.execute = lambda *args: gate.acquire(timeout=20) and real(*args)
    return gate


def test_one_cumulative_yield_per_pass(llm, plain):
    stream = llm.generate_async(PROMPTS[0], PARAMS, streaming=True)
    results = list(stream)
    final = results[-1].outputs[0]
    assert [result.metrics.steps for result in results] == list(range(1, len(results) + 1))
    assert [result.finished for result in results] == [False] * (len(results) - 1) + [True]
    assert len(results) < 40
    ids, text = [], ""
    for result in results:
        ids, text = ids + result.outputs[0].token_ids_diff, text + result.outputs[0].text_diff
        assert (result.outputs[0].token_ids, result.outputs[0].text) == (ids, text)
    assert [outcome(results[-1])] == [outcome(stream.result())] == solo(plain, PROMPTS[:1], PARAMS)
    assert final.text == llm.tokenizer.decode(final.token_ids) == stream.outputs[0].text


def test_without_streaming_only_the_end_is_yielded(llm):
    assert [result.finished for result in llm.generate_async(PROMPTS[0], PARAMS)] == [True]


def test_async_for_and_await(llm, plain):
    async def streamed(prompt):
        return [result async for result in llm.generate_async(prompt, PARAMS, streaming=True)][-1]

    async def main():
        return await asyncio.gather(*map(streamed, PROMPTS[:3]), *(llm.generate_async(p, PARAMS) for p in PROMPTS[3:]))

    assert list(map(outcome, asyncio.run(main()))) == solo(plain, PROMPTS, PARAMS)


def test_callers_on_several_threads(llm, plain):
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda prompt: outcome(llm.generate(prompt, PARAMS)[0]), PROMPTS * 3))
    assert results == solo(plain, PROMPTS, PARAMS) * 3


def test_a_timeout_leaves_the_request_running(llm):
    gate = gate_steps(llm)
    stream = llm.generate_async([1], SamplingParams(max_tokens=1))
    with pytest.raises(TimeoutError):
        stream.result(timeout=0.01)
    assert not stream.finished
    gate.release()
    assert stream.result().outputs[0].finish_reason == "length"


def test_aborts_at_any_stage_leak_nothing(llm, plain):
    prompts, rng, engine = random_prompts(200, seed=1), random.Random(0), engine_of(llm)
    real, stages = engine.runner.execute, set()

    def step(*args):
        for sequence in (*engine.scheduler.running, *list(engine.scheduler.waiting)[:1]):
            if rng.random() < 0.03:
                llm.engine_client.abort([sequence])
                stages.add((sequence in engine.scheduler.running, sequence.metrics.steps > 0))
        return real(*args)

    engine.runner.execute = step
    for result, expected in zip(llm.generate(prompts, PARAMS), plain.generate(prompts, PARAMS), strict=True):
        ids = result.outputs[0].token_ids
        assert ids == expected.outputs[0].token_ids[: len(ids)]
        assert result.outputs[0].finish_reason == ("length" if len(ids) == 40 else "abort")
    assert stages >= {(False, False), (True, False), (True, True)}
    assert_all_pages_free(llm)


def test_abort_through_the_stream(llm):
    gate = gate_steps(llm)
    stream = llm.generate_async([1], PARAMS, streaming=True)
    gate.release()
    next(iter(stream))
    stream.abort()
    gate.release()
    assert stream.result().outputs[0].finish_reason == "abort"


def test_a_failed_step_reaches_its_caller_and_the_engine_goes_on(llm, plain):
    engine = engine_of(llm)
    real, engine.runner.execute = engine.runner.execute, lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        llm.generate(PROMPTS[0], PARAMS)
    engine.runner.execute = real
    assert solo(llm, PROMPTS, PARAMS) == solo(plain, PROMPTS, PARAMS)
    assert_all_pages_free(llm)


def test_a_failure_in_scheduling_or_in_a_tokenizer_leaves_nobody_waiting(llm, plain, monkeypatch):
    class Panic(BaseException):
        pass

    def panic(*_):
        raise Panic

    for owner, name in [
        (engine_of(llm).scheduler, "_pick_prefills"),
        (engine_of(llm).kv_cache, "note_progress"),
        (Detokenizer, "add"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, panic)
            with pytest.raises(Panic):
                llm.generate(PROMPTS, PARAMS)
            llm.engine_client.wait_until_idle()
        assert solo(llm, PROMPTS[:1], PARAMS) == solo(plain, PROMPTS[:1], PARAMS)
    assert_all_pages_free(llm)


def test_a_batch_outlives_one_of_its_requests(llm, plain):
    impossible = SamplingParams(regex="ab", logit_bias={65: -torch.inf})
    with pytest.raises(FloatingPointError, match="prompt 1; 1 of 3 failed") as caught:
        llm.generate(PROMPTS[:3], [PARAMS, impossible, PARAMS])
    first, failed, last = caught.value.results
    assert (failed, [outcome(first), outcome(last)]) == (None, solo(plain, PROMPTS[:3:2], PARAMS))


def test_logits_that_are_not_finite_fail_only_their_request(tiny, tmp_path):
    folder = save_edited(tiny, tmp_path, lambda tensors: tensors["model.embed_tokens.weight"][7].fill_(torch.nan))
    llm, params = LLM(folder), SamplingParams(max_tokens=3)
    bad, good = llm.generate_async([1, 7, 2], params), llm.generate_async([1, 2], params)
    with pytest.raises(FloatingPointError, match="not finite"):
        bad.result()
    assert [outcome(good.result())] == solo(LLM(tiny), [[1, 2]], params)


def test_shutdown_aborts_requests_and_frees_the_weights(llm):
    weights = weakref.ref(llm.graphs["step"])
    streams = [llm.generate_async(prompt, PARAMS) for prompt in PROMPTS * 50]
    llm.shutdown()
    assert all(stream.finished for stream in streams)
    assert streams[-1].result().outputs[0].finish_reason == "abort"
    with pytest.raises(RuntimeError, match="shut down"):
        llm.generate([1])
    gc.collect()
    assert weights() is None


@pytest.mark.parametrize("ending", ["for _ in range(999): llm.generate_async([1])", "llm.generate([1]); del llm"])
def test_a_program_may_end_at_any_time(tiny, ending):
    script = f"import autodeploy\nllm = autodeploy.LLM({str(tiny)!r})\n{ending}"
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (finished.returncode, "Traceback" in finished.stderr) == (0, False)


def test_a_split_character_is_held_back_until_it_is_whole(plain):
    detokenizer = Detokenizer(plain.engine_client.token_text, plain.tokenizer.encode("é"), skip_special_tokens=True)
    assert [detokenizer.add(token) for token in plain.tokenizer.encode("a€b")] == ["a", "", "", "€", "b"]


def test_an_aborted_request_leaves_the_queue_from_any_place(tiny):
    with LLM(tiny, max_batch_size=1) as llm:
        engine, lengths = engine_of(llm), []
        step, engine.runner.execute = (
            engine.runner.execute,
            lambda *args: lengths.append(num_waiting(llm)) or step(*args),
        )
        with llm.engine_client._lock:
            streams = [llm.generate_async([1], SamplingParams(max_tokens=3)) for _ in range(5)]
            for stream in streams[2:]:
                stream.abort()
        streams[1].result()
    assert max(lengths) == 1


def num_waiting(llm):
    return next(metric.value for metric in llm.get_metrics() if metric.name == "vllm:num_requests_waiting")
