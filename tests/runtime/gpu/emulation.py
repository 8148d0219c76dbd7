"""A stand-in for a GPU: kernels run in Triton's interpreter, on CPU tensors.

As CUDA does, a capture records launches and their addresses without running them, and a replay runs none of the Python
that made them. So a value that was baked in, or a buffer that moved, gives wrong results here too.
"""

import contextlib
import time
import warnings

import numpy as np
import torch
from torch import distributed

from autodeploy.base import device
from autodeploy.compiler import placement
from autodeploy.kernels.triton import launch
from benchmarks.lib import tape
from tests.kernels.triton import addresses, interpreter  # noqa: F401
from tests.kernels.triton.launch_order import STREAM

_start = launch.start


def _addresses(args):
    return [arg.data_ptr() for arg in args if isinstance(arg, torch.Tensor)]


def _launch(function, grid, args, options):
    captured = _addresses(args)

    def run():
        assert _addresses(args) == captured, "a graph is replayed, though a tensor's memory has moved since its capture"
        addresses.confine_to(args)
        with (
            STREAM.launch(args, is_dependent=options["launch_pdl"]),
            np.errstate(all="ignore"),
            warnings.catch_warnings(action="ignore", category=RuntimeWarning),
        ):
            _start(function, grid, args, options)

    if not args[0].is_meta:
        tape.queue(run)


class _Link:
    def __init__(self, store, rank, size):
        self._group = distributed.ProcessGroupGloo(store, rank, size)

    def gather(self, everyones, local):
        tape.queue(lambda: self._group._allgather_base(everyones, local).wait())
        tape.queue(lambda: STREAM.other_work_wrote(everyones))

    def abort(self):
        pass


class EmulatedDevice:
    device, connect, active = torch.device("cpu"), _Link, contextlib.nullcontext
    free, peak = 2**26, 2**20

    def __init__(self, index):
        pass

    def identity(self):
        return ["an emulated GPU"]

    def cuda_release(self):
        return 12, 8

    def scratch_pool(self):
        return contextlib.nullcontext()

    def seconds(self, work):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def free_bytes(self):
        return self.free

    def peak_bytes(self, work):
        work()
        return self.peak

    def capture(self, work):
        return tape.capture(work, on_write=STREAM.other_work_wrote)

    def stamp(self, cells):
        tape.queue(lambda: cells[:1].fill_(time.perf_counter_ns()))

    def staging(self, size):
        return torch.empty(size, dtype=torch.uint8)

    def download(self, source):
        return source.clone().numpy


@contextlib.contextmanager
def emulated():
    """Within this, `device="cuda"` gives the stand-in. Start-up leaves out what would take the interpreter minutes."""
    changes = [
        (launch, "start", _launch),
        (placement, "CudaDevice", EmulatedDevice),
        (placement.OnGpu, "warms_up", False),
        (placement, "_check_kernels", lambda gpu, config: None),
        (placement, "_choose_products", lambda gpu, programs, row_counts: None),
        (device, "gpu_problem", lambda index: None),
    ]
    with contextlib.ExitStack() as undo:
        undo.callback(STREAM.drain)
        for owner, name, value in changes:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
