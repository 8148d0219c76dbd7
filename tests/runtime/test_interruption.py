"""Ending a step early, and what runs beside one. Events order these tests, not the clock."""

import asyncio
import os
import signal
import threading

import pytest

from autodeploy import LLM, SamplingParams
from autodeploy.runtime.output.detokenizer import Detokenizer
from tests.models import assert_all_pages_free, engine_of, outcome, solo
from tests.oracle import record_steps

PARAMS = SamplingParams(max_tokens=8, logprobs=1)


def hold_the_first_step(llm, until, entered=None):
    """Returns a list that receives how that step ended."""
    engine, endings = engine_of(llm), []
    real = engine.runner.execute

    def step(*args):
        engine.runner.execute = real
        if entered:
            entered()
        for _ in range(20_000):
            if until(llm.engine_client):
                break
            threading.Event().wait(0.001)
        try:
            outputs = real(*args)
        except InterruptedError:
            endings.append("interrupted")
            raise
        endings.append("ran")
        return outputs

    engine.runner.execute = step
    return endings


def test_ctrl_c_interrupts_the_step_and_the_engine_goes_on(tiny, plain, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    llm = LLM(tiny)
    endings = hold_the_first_step(llm, lambda client: client._aborted, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        llm.generate([[1] * 50, [2]], PARAMS)
    assert_all_pages_free(llm)
    assert (endings, solo(llm, [[1] * 50], PARAMS)) == (["interrupted"], solo(plain, [[1] * 50], PARAMS))


def test_shutdown_interrupts_the_step(tiny):
    llm, entered = LLM(tiny), threading.Event()
    endings = hold_the_first_step(llm, lambda client: client._closed_as, entered.set)
    stream = llm.generate_async([1], PARAMS)
    entered.wait()
    llm.shutdown()
    assert (endings, stream.result().outputs[0].finish_reason) == (["interrupted"], "abort")


def test_a_step_that_another_request_needs_runs_on(tiny, plain):
    llm, entered = LLM(tiny), threading.Event()
    endings = hold_the_first_step(llm, lambda client: client._aborted, entered.set)
    with llm.engine_client._lock:  # So that both join the first step.
        dropped, kept = llm.generate_async([1], PARAMS), llm.generate_async([2], PARAMS)
    entered.wait()
    dropped.abort()
    assert ([outcome(kept.result())], endings) == (solo(plain, [[2]], PARAMS), ["ran"])
    assert dropped.result().outputs[0].finish_reason == "abort"


def test_cancelling_a_task_aborts_its_request(tiny):
    llm = LLM(tiny)
    hold_the_first_step(llm, lambda client: client._aborted)
    stream = llm.generate_async([1], PARAMS)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(stream, 0.01)

    asyncio.run(main())
    assert stream.result().outputs[0].finish_reason == "abort"


@pytest.mark.parametrize("overlap", [True, False])
def test_detokenising_overlaps_the_next_step_unless_disabled(tiny, monkeypatch, overlap):
    llm = LLM(tiny, **({} if overlap else {"disable_overlap_scheduler": True}))
    steps, real_add, seen = record_steps(llm), Detokenizer.add, []

    def add(self, token):
        for _ in range(20_000 if overlap and not seen else 0):  # The engine must get on without this text.
            if len(steps) > 1:
                break
            threading.Event().wait(0.001)
        seen.append((threading.current_thread().name, len(steps)))
        return real_add(self, token)

    monkeypatch.setattr(Detokenizer, "add", add)
    llm.generate([1], PARAMS)
    assert llm.config.async_scheduling == overlap
    assert [name for name, _ in seen] == ["autodeploy-output" if overlap else "autodeploy-engine"] * 8
    assert (seen[0][1] > 1) == overlap


def test_an_engine_can_be_stepped_without_any_thread(tiny, plain):
    llm, threads = LLM(tiny), threading.active_count()
    client = llm.engine_client
    request = client.prepare(client.encoder.encode([1, 2]), PARAMS, streaming=False)
    client.engine.add(request.sequences)
    tokens = []
    while client.engine.has_unfinished:
        tokens += [token for update in client.engine.step() for token in update.token_ids]
    assert threading.active_count() <= threads
    assert tokens == plain.generate([1, 2], PARAMS)[0].outputs[0].token_ids
