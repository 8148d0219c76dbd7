"""Ending a step early, and what runs beside one. Events order these tests, not the clock."""

import asyncio
import os
import signal
import threading

import pytest

from autodeploy import LLM, SamplingParams
from autodeploy.runtime.detokenizer import Detokenizer
from autodeploy.runtime.scheduler import Scheduler
from tests.models import assert_all_pages_free, engine_of, outcome, solo

PARAMS = SamplingParams(max_tokens=8, logprobs=1)


def hold_the_first_step(llm, until, entered=None):
    """Returns a list that receives how that step ended."""
    engine, endings = engine_of(llm), []
    real = engine.step

    def step(*args):
        engine.step = real
        if entered:
            entered()
        for _ in range(20_000):
            if until(engine):
                break
            threading.Event().wait(0.001)
        try:
            outputs = real(*args)
        except InterruptedError:
            endings.append("interrupted")
            raise
        endings.append("ran")
        return outputs

    engine.step = step
    return endings


def test_ctrl_c_interrupts_the_step_and_the_engine_goes_on(tiny, plain, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    llm = LLM(tiny)
    endings = hold_the_first_step(llm, lambda engine: engine._aborted, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        llm.generate([[1] * 50, [2]], PARAMS)
    assert_all_pages_free(llm)
    assert (endings, solo(llm, [[1] * 50], PARAMS)) == (["interrupted"], solo(plain, [[1] * 50], PARAMS))


def test_shutdown_interrupts_the_step(tiny):
    llm, entered = LLM(tiny), threading.Event()
    endings = hold_the_first_step(llm, lambda engine: engine._closed, entered.set)
    stream = llm.generate_async([1], PARAMS)
    entered.wait()
    llm.shutdown()
    assert (endings, stream.result().outputs[0].finish_reason) == (["interrupted"], "abort")


def test_a_step_that_another_request_needs_runs_on(tiny, plain):
    llm, entered = LLM(tiny), threading.Event()
    endings = hold_the_first_step(llm, lambda engine: engine._aborted, entered.set)
    with engine_of(llm)._lock:  # So that both join the first step.
        dropped, kept = llm.generate_async([1], PARAMS), llm.generate_async([2], PARAMS)
    entered.wait()
    dropped.abort()
    assert ([outcome(kept.result())], endings) == (solo(plain, [[2]], PARAMS), ["ran"])
    assert dropped.result().outputs[0].finish_reason == "abort"


def test_cancelling_a_task_aborts_its_request(tiny):
    llm = LLM(tiny)
    hold_the_first_step(llm, lambda engine: engine._aborted)
    stream = llm.generate_async([1], PARAMS)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(stream, 0.01)

    asyncio.run(main())
    assert stream.result().outputs[0].finish_reason == "abort"


@pytest.mark.parametrize("overlap", [True, False])
def test_detokenising_and_admission_overlap_the_step_unless_disabled(tiny, monkeypatch, overlap):
    llm = LLM(tiny, **({} if overlap else {"disable_overlap_scheduler": True}))
    engine, beside, read = engine_of(llm), [], threading.Semaphore(0)
    real_step, real_add, real_prepare = engine.step, Detokenizer.add, Scheduler.prepare

    def step(*args):  # It lasts until the helper has done its work.
        assert not overlap or read.acquire(timeout=20)
        return real_step(*args)

    def add(self, token):
        beside.append(threading.current_thread().name == "autodeploy-helper")
        return real_add(self, token)

    monkeypatch.setattr(Detokenizer, "add", add)
    monkeypatch.setattr(Scheduler, "prepare", lambda *args: (real_prepare(*args), read.release()))
    engine.step = step
    llm.generate([1], PARAMS)
    assert (llm.config.async_scheduling, beside) == (overlap, [overlap] * 7 + [False])
