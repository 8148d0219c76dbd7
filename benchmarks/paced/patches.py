"""Puts the meter, and the stand-ins for the device and its programs, into the engines that a process builds.

As a command, it takes a `Setup` and then runs `autodeploy` with the remaining arguments.
"""

import contextlib
import functools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from autodeploy.base import device
from autodeploy.compiler import placement
from autodeploy.kernels import table
from autodeploy.kernels.native import HostFunction
from autodeploy.runtime.gpu import runner
from autodeploy.runtime.spec_decode import manager
from benchmarks.paced.device import PacedDevice, Stream
from benchmarks.paced.meter import Metered
from benchmarks.paced.program import PacedProgram
from benchmarks.paced.setup import Pace, Setup

Patch = tuple[Any, str, Any]  # An owner, the name of its attribute, and what replaces that.


def _for_a_gpu(setup: Setup) -> list[Patch]:
    cuda_device = placement.CudaDevice
    return [(placement, "CudaDevice", lambda index: Metered(cuda_device(index), setup.totals))]


def _for_the_stand_in(setup: Setup, pace: Pace) -> list[Patch]:
    from autodeploy.kernels.triton import launch

    def follow_on(op: Any, kind: str, *tensors: Any) -> None:
        """The one kernel outside the graphs. The host pays for its launcher, and the stand-in for its work."""
        table.run(op, kind, *tensors)
        stream.launch(lambda: on_host(*(tensor if tensor is None else tensor.numpy() for tensor in tensors)))

    on_host = HostFunction("follow_on")
    stream = Stream()
    metered = Metered(PacedDevice(stream), setup.totals, lambda: stream.stopped_seconds)
    return [
        (device, "gpu_problem", lambda index: None),
        (placement, "CudaDevice", lambda index: metered),
        (placement, "_check_kernels", lambda *_: None),
        (placement.OnGpu, "_check_regions", lambda *_: None),
        (placement.OnGpu, "_check_attention", lambda *_: None),
        (placement.OnGpu, "_check_steps", lambda *_: None),
        (placement, "check_static", lambda *_: None),
        (placement, "Program", lambda module, _: PacedProgram(module, stream, pace, setup.vocab_size)),
        (launch, "start", lambda *_: None),
        (runner, "table", SimpleNamespace(GPU=table.GPU, run=follow_on)),
        (manager, "StepTimer", functools.partial(manager.StepTimer, clock=stream.now)),
    ]


@contextlib.contextmanager
def applied(setup: Setup) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for patch in _for_the_stand_in(setup, setup.pace) if setup.pace else _for_a_gpu(setup):
            undo.enter_context(mock.patch.object(*patch))
        yield


def command(setup: Setup) -> list[str]:
    """What runs `autodeploy` with these patches."""
    return [sys.executable, "-m", __name__, json.dumps(setup, default=str)]


if __name__ == "__main__":
    from autodeploy.cli.main import main

    totals, vocab_size, given_pace = json.loads(sys.argv[1])
    with applied(Setup(Path(totals), vocab_size, given_pace and Pace(*given_pace))):
        sys.exit(main(sys.argv[2:]))
