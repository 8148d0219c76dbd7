"""Start-up compiles its kernels on threads before it launches them, and a failure to do so costs only time."""

import json
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.runtime import _async_compile

from autodeploy.base import private_triton
from autodeploy.kernels.triton import features, launch, tiles
from autodeploy.runtime.gpu import compile_ahead as ahead
from tests.models import save_tiny
from tests.paths import ROOT
from tests.tiers import thorough

GPU = torch.device("cpu")
CHAIN = {"max_draft_len": 2, "suffix_drafts": False, "quantization": None}


@pytest.mark.parametrize("kind", ["bfloat16", thorough("int4 with a drafter"), thorough("adapters")])
def test_a_start_launches_the_specialisations_that_were_compiled_ahead(tmp_path, kind):
    model = save_tiny(tmp_path / "model", dtype=torch.bfloat16, num_hidden_layers=1, hidden_size=128)
    options = {"max_num_tokens": 96, "max_batch_size": 4}
    if kind == "adapters":
        options |= {"enable_lora": True, "logprobs_mode": "processed_logprobs"}
    elif kind != "bfloat16":
        options |= {"quantization": "int4", "speculative_config": {"model": str(model), **CHAIN}}
    caches = {"AUTODEPLOY_CACHE": str(tmp_path / "cache"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    command = [sys.executable, "-m", "tests.compiler.absent_gpu", str(model), json.dumps(options)]
    environment = os.environ | caches | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "one by one" not in done.stderr, done.stderr
    first, second = map(json.loads, done.stdout.splitlines())
    first["late"].pop("Checking attention", None)
    late = [name for names in first["late"].values() for name in names]
    assert len(late) <= 4 < len(first["ahead"]) / 15, first["late"]
    assert 0 < len(first["launchers"]) < len(first["ahead"])
    assert second["ahead"] == [] and second["static_checks"] == first["static_checks"] == 1


class Kernel:
    """Compiles through Triton's asynchronous mode, as a `JITFunction` does."""

    __name__ = "kernel"

    def __init__(self, compile_variant):
        self.compiled = []
        self._compile = compile_variant

    def warmup(self, x, variant, *, grid, **options):
        def compile_variant():
            self._compile(variant)
            return SimpleNamespace(src=SimpleNamespace(signature={"x": x.dtype}), metadata=None)

        callbacks = [lambda _: self.compiled.append(variant)] + [id] * hasattr(triton.FutureKernel, "__getattr__")
        return _async_compile.active_mode.get().submit(variant, compile_variant, *callbacks)

    def launch_variants(self, variants):
        for variant in variants:
            launch.launch(self, (1,), torch.empty(4, device="meta"), variant)


@pytest.fixture
def compiling(monkeypatch):
    monkeypatch.setattr(ahead, "_is_interpreted", lambda: False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(3))
    monkeypatch.setattr(private_triton, "build_launcher", id)
    monkeypatch.setattr(launch, "start", None)


def test_kernels_are_compiled_together_and_once(compiling):
    meeting = threading.Barrier(3, timeout=60)
    kernel = Kernel(lambda _: meeting.wait())
    ahead.compile_ahead(GPU, "for a test", lambda: kernel.launch_variants([1, 2, 3, 2, 1]))
    assert sorted(kernel.compiled) == [1, 2, 3]


def test_a_kernel_that_fails_is_left_to_its_launch(compiling):
    kernel = Kernel(lambda variant: 1 / variant)
    ahead.compile_ahead(GPU, "for a test", lambda: kernel.launch_variants([1, 0, 2]))
    assert sorted(kernel.compiled) == [1, 2] and _async_compile.active_mode.get() is None


def test_a_rehearsal_that_fails_warns_and_leaves_nothing_behind(compiling, caplog, monkeypatch):
    monkeypatch.setattr(tiles, "CHOSEN", {(GPU, "matrix"): {16: "tile"}})
    monkeypatch.setattr(features, "DROPPED", {(GPU, features.INLINE_PTX)})

    def rehearse():
        raise RuntimeError(tiles.CHOSEN[ahead.META, "matrix"][16], features.uses(ahead.META, features.INLINE_PTX))

    ahead.compile_ahead(GPU, "for a test", rehearse)
    assert "for a test will be compiled one by one, which is slower: ('tile', False)" in caplog.text
    assert list(tiles.CHOSEN) == [(GPU, "matrix")] and features.uses(ahead.META, features.INLINE_PTX)
    started = []
    monkeypatch.setattr(launch, "start", lambda *launched: started.append(launched))
    Kernel(id).launch_variants([1])
    assert len(started) == 1


def test_an_interrupt_does_not_wait_for_the_kernels_that_have_not_begun(compiling, monkeypatch):
    is_stopped = threading.Event()

    class Watched(ahead._Compilers):
        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            if name == "is_stopped" and value:
                is_stopped.set()

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(ahead, "_Compilers", Watched)
    monkeypatch.setattr(private_triton, "launcher_signature", interrupt)
    kernel = Kernel(lambda variant: variant and is_stopped.wait(60))
    with pytest.raises(KeyboardInterrupt):
        ahead.compile_ahead(GPU, "for a test", lambda: kernel.launch_variants(range(20)))
    assert len(kernel.compiled) <= 4


def test_the_note_that_a_stage_is_compiled_goes_with_tritons_cache(compiling, tmp_path, monkeypatch):
    rehearsed = []
    for folder, key in ["aa", "aa", "ab", "ba"]:
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / folder))
        ahead.compile_ahead_once(GPU, "for a test", lambda case=folder + key: rehearsed.append(case), key)
    assert rehearsed == ["aa", "ab", "ba"]
