"""Runs an op's CUDA version on the current stream."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._ops import OpOverload

from autodeploy.kernels import native
from autodeploy.kernels.cuda.build import library_for


class Library:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library.ad_launch.argtypes = (ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
        self._library.ad_error.restype = self._library.ad_explain.restype = ctypes.c_char_p

    def run(self, op: OpOverload, fake: Callable[..., Any], args: Sequence[Any], stream: int, *, wait: bool) -> Any:
        """The op's fake allocates its outputs. Malformed data leaves them -1, and raises if the call may `wait`."""
        device = args[0].device
        outputs = fake(*args)
        slots = native.bind_arguments(op, args, device)
        results = [native.Slot().bind(output.fill_(-1), device=device) for output in outputs or ()]
        status = torch.zeros(1, dtype=torch.int32, device=device)
        encoded = native.encode_call(op, slots, results)
        if failure := self._library.ad_launch(op._opname.encode(), encoded, status.data_ptr(), stream):
            raise (ValueError if failure == 1 else RuntimeError)(f"{op._opname}: {self._library.ad_error().decode()}")
        if wait and (fault := int(status)):
            raise ValueError(f"{op._opname}: {self._library.ad_explain(fault).decode()}")
        return outputs


@functools.cache
def _library(capability: tuple[int, int]) -> Library:
    return Library(library_for("sm_{}{}".format(*capability)))


def call(op: OpOverload, fake: Callable[..., Any], *args: Any) -> Any:
    device = next(arg.device for arg in args if isinstance(arg, torch.Tensor) and arg.is_cuda)
    if args[0].device != device:
        raise ValueError(f"{op._opname}: its tensors must be on one device; got {args[0].device} and {device}")
    with torch.cuda.device(device):
        library, stream = _library(torch.cuda.get_device_capability()), torch.cuda.current_stream().cuda_stream
        return library.run(op, fake, args, stream, wait=not torch.cuda.is_current_stream_capturing())
