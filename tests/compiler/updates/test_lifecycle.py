"""What requests see of updates, of failures and of sleep."""

import os
import shutil
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from autodeploy import LoRARequest, SamplingParams
from autodeploy.kernels import memory
from autodeploy.kernels.ops import packing
from autodeploy.runtime.weight_changes import WeightChanges
from benchmarks.lib.random_adapter import save_random_adapter
from tests.adapters import save_adapter
from tests.compiler.updates.engines import (
    PARAMS,
    PROMPTS,
    answers,
    answers_and_drafts,
    engine,
    save_trained,
    tensors_of,
)
from tests.models import assert_all_pages_free, engine_of, outcome, save_tiny
from tests.paths import TEST_DATA
from tests.train.runs import torchrun

_WAIT = 60


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    return save_trained(tiny, tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="module")
def old_and_new(tiny, trained):
    return answers(engine(tiny)), answers(engine(trained))


class Gate:
    """Holds the engine before each step, until it is opened or a step is let through."""

    def __init__(self, llm):
        self._client, real = llm.engine_client, engine_of(llm).step
        self._passes = threading.Semaphore(0)

        def step():
            assert self._passes.acquire(timeout=_WAIT)
            return real()

        engine_of(llm).step = step

    def let_through(self, steps=10**4):
        self._passes.release(steps)

    def wait_for_a_pause(self):
        for _ in range(100 * _WAIT):
            if self._client._pause:
                return
            threading.Event().wait(0.01)
        pytest.fail("nothing has asked for a pause")


def start_all(llm):
    return [llm.generate_async(prompt, params) for prompt, params in zip(PROMPTS, PARAMS, strict=True)]


def test_earlier_requests_finish_on_the_old_weights_and_later_ones_wait(tiny, trained, old_and_new):
    llm = engine(tiny, max_batch_size=2)
    gate, earlier = Gate(llm), start_all(llm)
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(llm.update_weights, trained)
        gate.wait_for_a_pause()
        later, dropped = start_all(llm), llm.generate_async(PROMPTS[0], PARAMS[0])
        dropped.abort()
        gate.let_through(1)
        assert dropped.result().outputs[0].finish_reason == "abort" and not update.done()
        gate.let_through()
        assert update.result(_WAIT) == 1
    for version, streams in enumerate((earlier, later)):
        results = [stream.result() for stream in streams]
        assert list(map(outcome, results)) == old_and_new[version]
        assert {result.weights_version for result in results} == {version}
    assert_all_pages_free(llm)


def test_requests_run_across_an_update_of_the_drafter(tiny, trained, old_and_new):
    llm = engine(tiny, trained)
    gate, running = Gate(llm), start_all(llm)
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(llm.update_weights, tiny, drafter=True)
        gate.wait_for_a_pause()
        gate.let_through(1)
        assert update.result(_WAIT) == 0 and engine_of(llm).has_unfinished
    gate.let_through()
    assert [outcome(stream.result()) for stream in running] == old_and_new[0]
    assert_all_pages_free(llm)


def test_texts_of_the_old_weights_give_no_drafts(tiny):
    llm = engine(tiny, speculative_config={"method": "suffix", "max_draft_len": 4})

    def accepted():
        return llm.generate(PROMPTS[0], PARAMS[0])[0].metrics.accepted

    first = accepted()
    assert accepted() > first
    llm.update_weights(tiny)
    assert accepted() == first


@pytest.mark.parametrize("error", [KeyboardInterrupt(), MemoryError("no room")])
def test_after_a_failure_midway_requests_are_refused_until_it_is_mended(tiny, trained, old_and_new, monkeypatch, error):
    llm, real, held = engine(tiny), packing.fill, []

    def fail_at_the_third(*args):
        held.append(llm.generate_async(PROMPTS[0], PARAMS[0]))
        if len(held) == 3:
            raise error
        real(*args)

    with monkeypatch.context() as patch, pytest.raises(type(error)) as raised:
        patch.setattr(packing, "fill", fail_at_the_third)
        llm.update_weights(trained)
    assert "no request runs until update_weights gives" in raised.value.__notes__[0]
    for stream in held:
        with pytest.raises(RuntimeError, match="failed midway"):
            stream.result()
    assert llm.weights_version == 0
    llm.update_weights({"model.layers.3.mlp.up_proj.weight": tensors_of(trained)["model.layers.3.mlp.up_proj.weight"]})
    with pytest.raises(RuntimeError, match=f"failed midway .{str(error) or 'KeyboardInterrupt'}"):
        answers(llm)
    assert "failed midway" in str(llm.engine_client.failure)
    llm.update_weights(trained)
    assert answers(llm) == old_and_new[1] and llm.engine_client.failure is None


@pytest.mark.parametrize(("cut_short", "version"), [("_forget_old_weights", 0), ("_count_update", 1)])
def test_an_interrupted_update_counts_once_if_it_was_written(
    tiny, trained, old_and_new, monkeypatch, cut_short, version
):
    llm, real = engine(tiny), getattr(WeightChanges, cut_short)

    def interrupted(*args, **options):
        monkeypatch.setattr(WeightChanges, cut_short, real)
        real(*args, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(WeightChanges, cut_short, interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.update_weights(trained)
    assert (llm.weights_version, answers(llm)) == (version, old_and_new[version])


def test_files_that_change_during_an_update_fail_it(tiny, trained, tmp_path, monkeypatch):
    llm, real, source = engine(tiny), packing.fill, shutil.copytree(trained, tmp_path / "source")
    monkeypatch.setattr(packing, "fill", lambda *args: (real(*args), os.utime(source / "config.json", (1, 1))))
    with pytest.raises(ValueError, match=r"config\.json was changed"):
        llm.update_weights(source)
    assert llm.engine_client.failure


def test_sleep_keeps_the_drafter_and_the_adapters(tiny, tiny_draft, tmp_path):
    save_adapter(tiny, tmp_path, use_dora=True)
    llm, adapter = engine(tiny, tiny_draft, enable_lora=True), LoRARequest("a", 1, tmp_path)

    def everything():
        return answers_and_drafts(llm), list(map(outcome, llm.generate(PROMPTS, PARAMS, lora_request=adapter)))

    before = everything()
    llm.sleep()
    llm.wake_up(["weights"])
    assert llm.is_sleeping() and llm.engine_client.failure is None
    with pytest.raises(RuntimeError, match=r"asleep \(kv_cache\)"):
        answers(llm)
    llm.sleep()
    llm.wake_up()
    assert not llm.is_sleeping() and everything() == before

    llm.sleep(1)
    llm.sleep(2)
    llm.wake_up()
    *most, last = sorted(tensors_of(tiny).items(), key=lambda pair: "layers.2.self_attn.k_proj" in pair[0])
    for some in (most[::2], most[1::2]):
        llm.update_weights(some)
    with pytest.raises(RuntimeError, match=rf"discarded the weights, .* gives {last[0]}$"):
        answers(llm)
    assert llm.engine_client.failure is None
    llm.update_weights([last])
    assert everything() == before


def test_deep_sleep_keeps_a_matrix_that_the_adapter_replaces(tiny, tmp_path):
    save_adapter(tiny, tmp_path, modules_to_save=["lm_head"])
    llm = engine(tiny, adapter=tmp_path)
    before = answers(llm)
    llm.sleep(2)
    llm.update_weights(tiny)
    llm.wake_up()
    assert answers(llm) == before


def test_waking_does_not_use_the_position_that_forked_processes_share(tiny, old_and_new, monkeypatch):
    llm, real, files = engine(tiny), memory.bytes_of, []
    with monkeypatch.context() as patch:
        make = tempfile.TemporaryFile
        patch.setattr(tempfile, "TemporaryFile", lambda: files.append(make()) or files[-1])
        llm.sleep()
    monkeypatch.setattr(memory, "bytes_of", lambda tensor: os.lseek(files[0].fileno(), 4, os.SEEK_SET) and real(tensor))
    llm.wake_up()
    assert answers(llm) == old_and_new[0]


def test_sleep_waits_for_earlier_requests_and_refuses_later_ones(tiny, trained, old_and_new):
    llm = engine(tiny)
    gate, earlier = Gate(llm), start_all(llm)
    with ThreadPoolExecutor(1) as pool:
        sleeping = pool.submit(llm.sleep, 2)
        gate.wait_for_a_pause()
        later = llm.generate_async(PROMPTS[0], PARAMS[0])
        gate.let_through()
        sleeping.result(_WAIT)
    assert [outcome(stream.result()) for stream in earlier] == old_and_new[0]
    with pytest.raises(RuntimeError, match="asleep"):
        later.result()
    llm.update_weights(trained)  # It wakes the weights.
    llm.wake_up(["kv_cache"])
    assert answers(llm) == old_and_new[1]


def test_a_shutdown_ends_an_update_that_is_waiting(tiny, trained):
    llm = engine(tiny)
    gate, running = Gate(llm), start_all(llm)
    with ThreadPoolExecutor(2) as pool:
        update = pool.submit(llm.update_weights, trained)
        gate.wait_for_a_pause()
        held, shutdown = start_all(llm), pool.submit(llm.shutdown)
        assert "shut down" in str(update.exception(_WAIT))
        gate.let_through()
        shutdown.result(_WAIT)
    assert {stream.result().outputs[0].finish_reason for stream in running + held} == {"abort"}


def test_wrong_levels_and_tags(plain):
    for call, message in [(lambda: plain.sleep(3), "level must be"), (lambda: plain.wake_up(["cache"]), "kv_cache")]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(ValueError, match="must be a list"):
        plain.wake_up("weights")
    assert not plain.is_sleeping()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take pages back only when they are short")
def test_sleep_gives_the_memory_back(tmp_path, monkeypatch):
    """The weights take 34 MB, and the prompt's keys and values 16 MB."""
    sizes = {"head_dim": 4096, "num_attention_heads": 8, "num_key_value_heads": 8, "num_hidden_layers": 1}
    llm = engine(save_tiny(tmp_path, **sizes), kv_cache_dtype="float32", max_batch_size=1)

    def answer():
        return outcome(llm.generate(list(range(64)), SamplingParams(max_tokens=2, logprobs=1, detokenize=False))[0])

    def freed_by_sleep(level):
        llm.engine_client.wait_until_idle()
        awake = psutil.Process().memory_info().rss
        llm.sleep(level)
        freed = (awake - psutil.Process().memory_info().rss) / 1e6
        llm.wake_up()
        return freed

    before = answer()
    assert freed_by_sleep(1) > 45 and answer() == before
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert 12 < freed_by_sleep(1) < 30 and answer() == before
    assert freed_by_sleep(2) > 45
    llm.update_weights(tmp_path)
    llm.sleep(1)
    assert freed_by_sleep(2) > 30  # What level 1 had no room for.


def _update_with_ranks(llm, first, second, expected):
    """Each rank holds only some rows of each matrix, and the head has its own copy of those that it borrows."""
    before = answers_and_drafts(llm)
    with pytest.raises(ValueError, match="unexpected tensors"):
        llm.update_weights({"nothing": torch.zeros(1)})
    assert llm.update_weights(second) == llm.weights_version == 1
    assert answers_and_drafts(llm) == expected != before
    llm.sleep(2)
    assert llm.is_sleeping()
    llm.wake_up()
    tensors = list(tensors_of(first).items())
    llm.update_weights(iter(tensors[::2]))
    with pytest.raises(RuntimeError, match="discarded"):
        answers(llm)
    llm.update_weights(tensors[1::2])
    assert answers_and_drafts(llm) == before


@pytest.mark.distributed
@pytest.mark.thorough
def test_spawned_ranks(narrow, heads, tmp_path, monkeypatch):
    second = save_trained(narrow, tmp_path)
    expected = answers_and_drafts(engine(second, heads["eagle"]))
    with engine(narrow, heads["eagle"], world_size=2) as llm:
        _update_with_ranks(llm, narrow, second, expected)
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # The other rank writes everything.
            patch.setattr(packing, "fill", lambda *_: 1 / 0)
            llm.update_weights(second)
        assert "and 72 more" in str(llm.engine_client.failure)
        llm.update_weights(second)
        assert answers_and_drafts(llm) == expected


@pytest.mark.distributed
@pytest.mark.thorough
def test_spawned_ranks_with_codes_and_an_adapter(tmp_path):
    model = TEST_DATA / "quantized" / "gptq-act-order"
    second = save_trained(model, tmp_path / "second", lambda name: name.endswith(("scales", "tokens.weight")))
    adapter = save_random_adapter(model, tmp_path / "adapter", rank=4, everywhere=True, dora=True).lora_path
    with engine(model, adapter=adapter, world_size=2) as llm:
        llm.update_weights(second)
        assert answers(llm) == answers(engine(second, adapter=adapter))


@pytest.mark.distributed
@pytest.mark.thorough
def test_ranks_under_torchrun(narrow, heads, tmp_path):
    done = torchrun("-m", __name__, narrow, save_trained(narrow, tmp_path), heads["eagle"])
    assert done.stdout.count("agrees") == 2


if __name__ == "__main__":
    first, second, head = map(Path, sys.argv[1:])
    expected = answers_and_drafts(engine(second, head))
    with engine(first, head, world_size=2) as llm:
        _update_with_ranks(llm, first, second, expected)
    print("this rank agrees")
