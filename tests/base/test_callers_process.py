"""Nothing that the caller's process does changes a compile, or hangs an engine."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.overrides import TorchFunctionMode

from autodeploy import LLM, SamplingParams
from autodeploy.base.staging import staging_folder
from autodeploy.factories.target import tracing
from tests.models import edit_config, save_tiny, solo, tiny_model
from tests.serve.hosting import held

PARAMS = SamplingParams(max_tokens=6, logprobs=1)


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Compiles into an empty cache, and returns the engine."""
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path / "cache"))
    return LLM


def answers(llm):
    return solo(llm, ["hello"], PARAMS)


class Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 2 * result if func is torch.rsqrt else result


@contextlib.contextmanager
def unusual_torch():
    with contextlib.ExitStack() as stack:
        for manager in (torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"), Doubling()):
            stack.enter_context(manager)
        for change, value, usual in (
            (torch.set_default_dtype, torch.bfloat16, torch.float32),
            (torch.set_float32_matmul_precision, "medium", "highest"),
            (torch.set_flush_denormal, True, False),
        ):
            change(value)
            stack.callback(change, usual)
        stack.enter_context(
            torch.nn.modules.module.register_module_forward_hook(
                lambda module, _, output: output + 1 if isinstance(module, torch.nn.Linear) else None
            )
        )
        yield


def test_the_callers_settings_neither_change_a_compile_nor_are_changed(tiny, plain, compiled):
    expected = answers(plain)
    random_state = torch.get_rng_state()
    with unusual_torch():
        llm = compiled(tiny)
        assert answers(llm) == expected
        assert (torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled()) == (True, True)
        assert (torch.empty(1).dtype, torch.empty(1).is_meta) == (torch.bfloat16, True)
        assert torch.get_float32_matmul_precision() == "medium"
    assert torch.equal(torch.get_rng_state(), random_state)
    assert answers(compiled(tiny)) == expected


def test_other_threads_run_models_and_compile_meanwhile(tiny, plain, compiled):
    model, ids, done = tiny_model(), torch.tensor([[1, 2, 3]]), threading.Event()
    expected = model(ids).logits

    def keep_running():
        results = []
        while not done.wait(0.02):
            results.append(torch.equal(model(ids).logits, expected))
        return results

    with ThreadPoolExecutor(3) as threads:
        running = threads.submit(keep_running)
        try:
            engines = list(threads.map(compiled, [tiny, tiny]))
        finally:
            done.set()
    assert set(running.result()) == {True}
    assert list(map(answers, engines)) == [answers(plain)] * 2


def test_another_threads_pass_may_end_in_the_middle_of_an_export():
    running, exported, ids = tiny_model(), tiny_model(), torch.tensor([[1, 2, 3]])
    expected = running(ids, output_hidden_states=True).hidden_states

    def pause_in_attention(model):
        paused, resume = threading.Event(), threading.Event()

        def pause(*_):
            paused.set()
            assert resume.wait(60)

        model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(pause)
        return paused, resume

    pass_paused, resume_pass = pause_in_attention(running)
    export_paused, resume_export = pause_in_attention(exported)
    with ThreadPoolExecutor(2) as threads:
        try:
            forward_pass = threads.submit(running, ids, output_hidden_states=True)
            assert pass_paused.wait(60)
            export = threads.submit(tracing.export, exported, {})
            assert export_paused.wait(60)
            resume_pass.set()
            hidden_states = forward_pass.result().hidden_states
        finally:
            resume_pass.set()
            resume_export.set()
    assert torch.equal(torch.stack(hidden_states), torch.stack(expected))
    assert export.result().code == tracing.export(exported, {}).code


def in_a_fork(work):
    """What the work returns or raises there."""
    context = multiprocessing.get_context("fork")
    results = context.Queue()

    def report():
        try:
            results.put(work())
        except RuntimeError as error:
            results.put(str(error))

    child = context.Process(target=report, daemon=True)
    child.start()
    try:
        return results.get(timeout=60)
    finally:
        child.kill()


def test_an_idle_engine_works_after_a_fork(plain):
    def with_a_grammar():
        return plain.generate("a", SamplingParams(regex=f"x{os.getpid()}"))[0].outputs[0].text[0]

    with_a_grammar()
    for _ in range(5):
        expected = answers(plain)
        assert in_a_fork(lambda: (answers(plain), with_a_grammar())) == (expected, "x")


def test_a_busy_engine_raises_after_a_fork_and_goes_on_in_its_own_process(tiny):
    with LLM(tiny) as llm:
        with held(llm):
            running = llm.generate_async("hello", PARAMS)
            assert "busy at the fork" in in_a_fork(lambda: answers(llm))
            assert "forked one cannot wait" in in_a_fork(running.result)
        assert running.result().outputs[0].token_ids == answers(llm)[0][0]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")
def test_the_kv_cache_fits_the_address_space(tmp_path):
    edit_config(save_tiny(tmp_path), max_position_embeddings=2**22)
    script = f"""
import resource, psutil, autodeploy
limit = psutil.Process().memory_info().vms + 2**31
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
llm = autodeploy.LLM({str(tmp_path)!r})
print(len(llm.generate([1], autodeploy.SamplingParams(max_tokens=3))[0].outputs[0].token_ids))
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"3\n"


def test_staging_removes_what_dead_processes_left_and_nothing_else(tmp_path):
    def killed():
        with staging_folder(tmp_path) as folder:
            (folder / "half").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    (tmp_path / ".out.mine").mkdir()
    child = multiprocessing.get_context("fork").Process(target=killed)
    child.start()
    child.join()
    assert len(list(tmp_path.glob("*/half"))) == 1
    with staging_folder(tmp_path) as first, staging_folder(tmp_path) as second:
        assert set(tmp_path.iterdir()) == {first, second, tmp_path / ".out.mine"}
    assert list(tmp_path.iterdir()) == [tmp_path / ".out.mine"]


def test_a_terminated_export_leaves_nothing(tiny, tmp_path, monkeypatch):
    from autodeploy.cli.main import main
    from autodeploy.export import folder

    monkeypatch.setattr(folder, "_check", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        main(["export", str(tiny), "--output", str(tmp_path / "out")])
    assert not list(tmp_path.iterdir())
