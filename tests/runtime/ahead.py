"""Puts a CPU engine's kernels behind the GPU's runner, with its buckets, its buffers and its steps that run ahead.

That is far faster than the emulated GPU, and its bits are the CPU's.
"""

import types

import numpy as np
import torch

from autodeploy.core.step import Accepted, Logprobs, Proposal
from autodeploy.core.step_inputs import INPUT_SPECS, Axis, StepInputs, spec_of
from autodeploy.kernels.triton import launch
from autodeploy.runtime.gpu import runner as gpu_runner
from autodeploy.runtime.gpu.buckets import Buckets
from autodeploy.runtime.gpu.cuda_graphs import Capturer
from tests.models import engine_of
from tests.runtime.gpu import emulation


class _Device(emulation.EmulatedDevice):
    def capture(self, work):
        return work


def _without_padding(step):
    """A CPU's kernels take none, but for prompt rows."""
    sizes = {
        Axis.ROWS: step.spans[:, 1].sum(),
        Axis.SEQUENCES: np.count_nonzero(step.spans[:, 1]),
        Axis.NODES: np.count_nonzero(step.nodes[:, 0] >= 0),
        Axis.IMAGE_ROWS: np.count_nonzero(step.image_rows >= 0),
        Axis.TESTED_DRAFTS: np.count_nonzero(step.draft_probs.any(1)),
    }
    arrays = {name: array[: sizes.get(spec_of(name).axes[0])] for name, array in step.named().items()}
    for name in ("logit_rows", "logprob_counts"):
        arrays[name] = np.delete(arrays[name], range(sizes[Axis.NODES], len(step.nodes)))
    return StepInputs.from_named(arrays)


def _with_rows(array, rows, at=None):
    """Adds rows of -1, at the end unless told."""
    return np.insert(array, [len(array) if at is None else at] * (rows - len(array)), -1, axis=0)


class _Program:
    def __init__(self, cpu_runner, page_tables):
        self._cpu_runner = cpu_runner
        self._names = [*INPUT_SPECS, *page_tables]

    def until_masks(self, *_, **__):
        return "nothing yet"

    def __call__(self, *tensors, sizes, **_):
        padded = StepInputs.from_named({name: x.numpy() for name, x in zip(self._names, tensors, strict=True)})
        step = _without_padding(padded)
        assert sizes["ranked"] >= step.logprob_counts.max(initial=0)
        assert sizes["passes"] >= step.draft_plans[:, 1].max()
        self._cpu_runner.num_threads = self.runner.num_threads
        accepted, logprobs, regrets, proposal, _ = self._cpu_runner.execute(step)
        results = [
            Accepted(*(_with_rows(x, len(padded.spans)) for x in accepted)),
            Logprobs(*(_with_rows(x, len(padded.logit_rows), len(step.nodes)) for x in logprobs)),
            [_with_rows(regrets, len(padded.nodes))],
        ]
        if proposal:
            assert not len(proposal.probabilities), "it does not pad the distributions of rejection sampling"
            results.append(Proposal(*(_with_rows(x, len(padded.spans)) for x in proposal[:3]), proposal.probabilities))
        accepted, logprobs, [regrets], *proposal = (tuple(map(torch.from_numpy, part)) for part in results)
        return accepted, logprobs, regrets, proposal[0] if proposal else None


def run_ahead(llm, monkeypatch, *, in_triton=False):
    """Returns the new runner. `follow_on` runs as its C++ kernel, or as its Triton kernel in the interpreter."""
    engine = engine_of(llm)
    program = _Program(engine.runner, [group.spec.name for group in engine.kv_cache.groups])
    capturer = Capturer(_Device(0), enforce_eager=False, has_ranks=False)
    buckets = Buckets(llm.config.max_num_tokens, 1)
    program.runner = gpu_runner.GpuModelRunner(capturer, [program], buckets, is_timed=False, runs_ahead=True)
    engine.runner = program.runner
    if in_triton:
        monkeypatch.setattr(launch, "start", emulation._launch)
    else:
        monkeypatch.setattr(gpu_runner, "table", types.SimpleNamespace(GPU=None, run=lambda op, _, *args: op(*args)))
    return engine.runner
