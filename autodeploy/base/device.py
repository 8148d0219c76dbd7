"""Which device to run on, and whether it can be used."""

import contextlib
import ctypes
import gc
import importlib
import os
import re
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch

from autodeploy.base.errors import summary, warn_caller
from autodeploy.kernels.cuda import launch

_LEAST_CAPABILITY = 8, 0
_LEAST_TRITON = 3, 6
_CUDA_ERROR_NOT_INITIALIZED = 3
_FROZEN_BY_PYTHON = 1000  # At most. Some versions start with a few objects frozen.


def chosen_device(given: object) -> str:
    """The device to run on: by default, a GPU where there is one that can be used."""
    if given is not None and given != "auto":
        check_device(name := str(given))
        return name
    if not torch.cuda.is_available():
        return "cpu"
    if problem := gpu_problem(gpu_index("cuda")):
        warn_caller(f"Running on the CPU, since the GPU cannot be used: {problem}. Pass device='cpu' to silence this")
        return "cpu"
    return "cuda"


def check_device(name: str) -> None:
    if name == "cpu":
        return
    if not re.fullmatch(r"cuda(:\d{1,3})?", name):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or such as 'cuda:1'; got {name!r:.80}")
    if problem := gpu_problem(gpu_index(name)):
        raise ValueError(f"device={name!r} cannot be used: {problem}. Pass device='cpu' to run on the CPU")


def gpu_index(name: str, offset: int = 0) -> int:
    """`offset` is the rank among processes that rank 0 has started. A launcher numbers its own."""
    return int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0")) + offset


def torch_device(name: str) -> torch.device:
    return torch.device("cpu") if name == "cpu" else torch.device("cuda", gpu_index(name))


def gpu_problem(index: int) -> str | None:
    """Why the engine cannot run on the GPU of that number, if it cannot."""
    return _hardware_problem(index) or _triton_problem() or _compiler_problem(index)


def _hardware_problem(index: int) -> str | None:
    if torch.version.hip is not None:
        return f"this torch ({torch.__version__}) is for ROCm, and the kernels need an NVIDIA GPU"
    if torch.version.cuda is None:
        return f"this torch ({torch.__version__}) was built without CUDA, so it sees no GPU"
    if not torch.cuda.is_available():
        return "torch finds no NVIDIA GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if index >= (count := torch.cuda.device_count()):
        return f"it needs GPU number {index}, and torch finds only {count}"
    if (capability := torch.cuda.get_device_capability(index)) < _LEAST_CAPABILITY:
        return "the kernels need compute capability 8.0 or later, and this GPU has {}.{}".format(*capability)
    return None


def _triton_problem() -> str | None:
    try:
        triton = importlib.import_module("triton")
    except ImportError:
        return "Triton is missing, which `pip install triton` brings"
    if tuple(map(int, triton.__version__.split(".")[:2])) < _LEAST_TRITON:
        return "the kernels need Triton {}.{} or later, and this is {}".format(*_LEAST_TRITON, triton.__version__)
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, so install gcc or set CC"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python.h, which a package such as python3-dev brings"
    try:
        _ = triton.runtime.driver.active  # It builds an extension module, and links that to the driver.
    except Exception as error:
        return f"Triton cannot reach the driver ({summary(error)})"
    return None


def _compiler_problem(index: int) -> str | None:
    try:
        launch.kernels_for(index)
    except (OSError, RuntimeError) as error:
        return summary(error)
    return None


def has_started_cuda() -> bool:
    """Whether anything in this process has, if only to count the GPUs. A forked child can then use none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED


def release_memory() -> None:
    """Gives the driver back the GPU memory that is no longer in use. Graphs hold cycles, so it collects those first."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@contextlib.contextmanager
def releasing_quickly() -> Iterator[None]:
    """Releases memory once. After that, `release_memory` skips the objects that are alive now, which are most.

    A caller's own `gc.freeze` has that effect already, and must not be undone.
    """
    release_memory()
    if not torch.cuda.is_initialized() or gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
