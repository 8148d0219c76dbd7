"""Which device to run on, and whether it can be used."""

import gc
import importlib.util
import os
import re

import torch

_LEAST_CAPABILITY = 8, 0


def chosen_device(given: object) -> str:
    """The device to run on: by default, a GPU where there is one."""
    if given is None or given == "auto":
        given = "cuda" if torch.cuda.is_available() else "cpu"
    check_device(name := str(given))
    return name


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
    if torch.version.cuda is None:
        return f"this torch ({torch.__version__}) was built without CUDA, so it sees no GPU"
    if not torch.cuda.is_available():
        return "torch finds no NVIDIA GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if index >= (count := torch.cuda.device_count()):
        return f"it needs GPU number {index}, and torch finds only {count}"
    if (capability := torch.cuda.get_device_capability(index)) < _LEAST_CAPABILITY:
        return "the kernels need compute capability 8.0 or later, and this GPU has {}.{}".format(*capability)
    return None if importlib.util.find_spec("triton") else "Triton is missing, which `pip install triton` brings"


def release_memory() -> None:
    """Gives the driver back the GPU memory that is no longer in use. Graphs hold cycles, so it collects those first."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
