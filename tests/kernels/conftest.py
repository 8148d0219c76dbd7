import ctypes
import importlib.util
import inspect
import subprocess
from pathlib import Path

import pytest
import torch

from autodeploy.kernels import native, ops
from autodeploy.kernels.cuda import launch
from autodeploy.kernels.cuda.driver import Driver
from tests.tiers import usually_without

HAS_GPU = torch.cuda.is_available()


# On these, test_other_isas.py compares the case table's bits with AVX2's.
BETWEEN_THE_BEST_AND_AVX2 = {isa for isa in native.supported_isas()[1:] if isa.startswith("avx512")}


@pytest.fixture(params=usually_without(BETWEEN_THE_BEST_AND_AVX2, native.supported_isas()))
def isa(request, monkeypatch, recwarn):
    monkeypatch.setenv("AUTODEPLOY_CPU_ISA", request.param)
    return request.param


@pytest.fixture
def gpu(monkeypatch):
    if not HAS_GPU:
        pytest.skip("needs a GPU")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


@pytest.fixture(scope="session")
def cuda_built_for_the_host(tmp_path_factory):
    """A stand-in for the driver's library. It is built against NVIDIA's own header, which comes with Triton."""
    library, source = tmp_path_factory.mktemp("cuda") / "host.so", Path(__file__).with_name("cuda_on_host.cpp")
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    flags = ["-std=c++20", "-O1", "-ffp-contract=off", "-shared", "-fPIC", f"-I{headers}"]
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    return library


def _on_the_gpu(op, *args):
    moved = [arg.cuda() if isinstance(arg, torch.Tensor) else arg for arg in args]
    try:
        returned = op(*moved)
    finally:
        for arg, copy in zip(args, moved, strict=True):
            if isinstance(arg, torch.Tensor):
                arg.copy_(copy)
    return returned and tuple(tensor.cpu() for tensor in returned)


ON_THE_HOST = [pytest.param(f"cuda-on-host-{order}", marks=pytest.mark.emulated) for order in ("rising", "falling")]


@pytest.fixture(params=["cpu", *ON_THE_HOST, "cuda"])
def run(request):
    """Runs an op that has a CUDA version, on CPU tensors: `run(op, *args)`."""
    if request.param == "cpu":
        return lambda op, *args: op(*args)
    if request.param == "cuda":
        request.getfixturevalue("gpu")
        return _on_the_gpu
    path = request.getfixturevalue("cuda_built_for_the_host")
    ctypes.c_bool.in_dll(ctypes.CDLL(str(path)), "falling_order").value = request.param.endswith("falling")

    def on_the_host(op, *args):
        assert len(args) == len(inspect.signature(ops.REFERENCES[op]).parameters)
        return launch.Kernels(Driver(str(path)), b"").run(op, ops.CUDA_FAKES[op], args, 0, wait=True)

    return on_the_host
