"""Which device is chosen, and why a GPU is refused, before any model is opened."""

import gc
import sys
import sysconfig
import types

import pytest
import torch

from autodeploy import LLM, AutodeployWarning
from autodeploy.base.device import chosen_device, releasing_quickly
from autodeploy.kernels.cuda import compilers, launch
from autodeploy.kernels.cuda.driver import Driver


def triton_of(version, **driver):
    runtime = types.SimpleNamespace(driver=types.SimpleNamespace(**driver))
    return types.SimpleNamespace(__version__=version, runtime=runtime)


@pytest.fixture
def machine(monkeypatch):
    """A pretended machine with two usable GPUs. NVRTC is the real one."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for function, value in {"is_available": True, "device_count": 2, "get_device_capability": (9, 0)}.items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, value=value: value)
    monkeypatch.setitem(sys.modules, "triton", triton_of("3.10.0+git1234", active=None))
    monkeypatch.setattr(Driver, "__init__", lambda self: None)
    monkeypatch.setattr(Driver, "version", lambda self: 13)
    monkeypatch.setattr(launch, "kernels_for", launch.kernels_for.__wrapped__)
    return monkeypatch


def has_capability(*capability):
    return lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda _: capability)


def has_no_c_compiler(patch):
    patch.setenv("PATH", "")
    patch.delenv("CC", raising=False)


def has_no_cuda_compiler(patch):
    patch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    patch.setattr(compilers, "find_nvcc", lambda: None)


FAULTS = {
    "8.0 or later, and this GPU has 7.5": has_capability(7, 5),
    "is for ROCm": lambda patch: patch.setattr(torch.version, "hip", "7.0"),
    "Triton is missing": lambda patch: patch.setitem(sys.modules, "triton", None),
    "Triton 3.6 or later, and this is 3.5.1": lambda patch: patch.setitem(sys.modules, "triton", triton_of("3.5.1")),
    "Triton needs a C compiler": has_no_c_compiler,
    "Triton needs Python.h": lambda patch: patch.setattr(sysconfig, "get_path", lambda _: "/absent"),
    "Triton cannot reach the driver": lambda patch: patch.setitem(sys.modules, "triton", triton_of("3.6.0")),
    "neither NVRTC nor nvcc": has_no_cuda_compiler,
    "the driver runs only CUDA 11": lambda patch: patch.setattr(Driver, "version", lambda self: 11),
    "NVRTC could not compile acceptance.cu for sm_990": has_capability(99, 0),
}


def test_a_usable_gpu_is_the_default(machine):
    assert [chosen_device(given) for given in (None, "auto", "cuda:1", "cpu")] == ["cuda", "cuda", "cuda:1", "cpu"]
    with pytest.raises(ValueError, match="GPU number 2, and torch finds only 2"):
        LLM("never-opened", device="cuda:2")


@pytest.mark.parametrize("reason", FAULTS)
def test_a_gpu_that_will_not_do_is_refused_or_passed_over(machine, reason):
    FAULTS[reason](machine)
    with pytest.raises(ValueError, match=f"{reason}.*Pass device='cpu'"):
        LLM("never-opened", device="cuda")
    with pytest.warns(AutodeployWarning, match=f"Running on the CPU.*{reason}"):
        assert chosen_device("auto") == "cpu"


def test_a_start_collects_only_its_own_objects_and_keeps_a_callers_frozen(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    gc.unfreeze()
    with releasing_quickly():
        assert gc.get_freeze_count()
    assert not gc.get_freeze_count()
    gc.freeze()
    try:
        with releasing_quickly():
            pass
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()
