"""An emulated GPU on which start-up checks the step, and on which dependent launch can be made to race.

Under torchrun, only rank 1 races, and only rank 0 remembers that all was well.
"""

import contextlib
import os
import sys
from unittest import mock

from autodeploy import LLM, SamplingParams
from autodeploy.compiler import placement
from autodeploy.kernels.triton import features, launch
from autodeploy.runtime.gpu import step_check, trial_requests
from benchmarks.lib import tape
from tests.runtime.gpu.emulation import EmulatedDevice, emulated
from tests.runtime.gpu.engine_checks import on_gpu


@contextlib.contextmanager
def checking_steps():
    """With fewer steps and rounds than on a GPU, and without the rest of the warm-up."""
    with (
        emulated(),
        mock.patch.object(placement.OnGpu, "warms_up", True),
        mock.patch.object(placement.OnGpu, "_check_attention", lambda *_: None),
        mock.patch.object(placement.OnGpu, "_measured_rows", lambda self: [1]),
        mock.patch.object(placement.OnGpu, "_capture_common_steps", lambda *_: None),
        mock.patch.object(step_check, "_ROUNDS", 1),
        mock.patch.object(trial_requests, "_STEPS", 2),
        mock.patch.object(features, "DROPPED", set()),
    ):
        yield


def racing(is_racy=lambda kernel: kernel.__name__ == "region"):
    """In a graph, such a kernel is launched too early, and so its results differ a little."""
    start = launch.start

    def race(function, grid, args, options):
        start(function, grid, args, options)
        if options["launch_pdl"] and tape.is_capturing() and is_racy(function):
            args[0].mul_(1.01)

    return mock.patch.object(launch, "start", race)


def start_engine(target, drafting=None, **options):
    return on_gpu(target, drafting, **{"max_num_tokens": 2, "transforms": {"check": False}} | options)


def uses_dependent_launch():
    return features.uses(EmulatedDevice.device, features.DEPENDENT_LAUNCH)


if __name__ == "__main__":
    target, rank, params = sys.argv[1], int(os.environ["RANK"]), SamplingParams(max_tokens=3)
    with checking_steps(), racing() if rank else mock.patch.object(step_check.StepCheck, "_known_fault", lambda *_: ""):
        with start_engine(target, world_size=2) as llm:
            [result] = llm.generate([1, 2], params)
        assert not uses_dependent_launch()
    assert result.outputs[0].token_ids == LLM(target, dtype="float32").generate([1, 2], params)[0].outputs[0].token_ids
