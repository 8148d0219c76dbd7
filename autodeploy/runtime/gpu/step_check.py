"""Checks at a model's first start that dependent launch changes no bit of its steps, and remembers the verdict.

A few real steps run without it, on caches of their own, and then many times with it. Kernels overlap most in a CUDA
graph, so they are replayed from one where the engine would be. Several ranks do all of this together.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from torch.fx import GraphModule

from autodeploy.base import progress
from autodeploy.base.errors import summary
from autodeploy.base.log import logger
from autodeploy.core.step import StepOutputs
from autodeploy.core.step_inputs import Axis, StepInputs
from autodeploy.kernels.triton import attention_routes, features, libraries, tiles
from autodeploy.kernels.triton.features import DEPENDENT_LAUNCH
from autodeploy.runtime.distributed.group import TensorParallelGroup
from autodeploy.runtime.gpu import device_cache
from autodeploy.runtime.gpu.blank_steps import BlankSteps, digest_of
from autodeploy.runtime.gpu.buckets import Buckets, Variant
from autodeploy.runtime.gpu.compile_ahead import META, compile_ahead
from autodeploy.runtime.gpu.cuda_graphs import Capturer
from autodeploy.runtime.gpu.program import Program
from autodeploy.runtime.gpu.refusal import drop_dependent_launch
from autodeploy.runtime.gpu.runner import GpuModelRunner
from autodeploy.runtime.gpu.step_shapes import StepShape
from autodeploy.runtime.gpu.trial_requests import NUM_RANKED, PROMPT_LENGTH, TrialRequests

T = TypeVar("T")
Recording = list[tuple[StepInputs, bytes]]
"""Steps in order, with the bits that each gave."""

_ROUNDS = 12
_FIRST_CUDA_TO_CAPTURE_IT = 12, 3


class _RaisingCapturer(Capturer):
    """What has been captured without dependent launch and fails with it is no reason to give up graphs."""

    def capture(self, work: Callable[[], object]) -> Callable[[], None] | None:
        return None if self.is_eager else self.device.capture(work)


def _bits(outputs: StepOutputs, step: StepInputs) -> bytes:
    """A logprob depends on every logit of its row. Padding is left out, since no kernel need write it."""
    nodes = len(step.nodes)
    parts = [*outputs.accepted, outputs.logprobs.token_logprobs[:nodes]]
    parts.append(outputs.logprobs.top_logprobs[:nodes, : min(NUM_RANKED, *step.logprob_counts)])
    if proposal := outputs.proposal:
        parts += [proposal.tokens, np.where(proposal.tokens >= 0, proposal.scores, 0)]
    return b"".join(part.tobytes() for part in parts)


class StepCheck:
    """`programs_with` lowers the step onto new caches, of so many pages. Only rank 0's `requests` are run."""

    def __init__(
        self,
        capturer: Capturer,
        ranks: TensorParallelGroup | None,
        buckets: Buckets,
        requests: TrialRequests,
        programs_with: Callable[[Mapping[str, int]], Sequence[Program]],
    ) -> None:
        self._capturer = capturer
        self._device = capturer.device
        self._ranks = ranks
        self._requests = requests
        self._programs_with = programs_with
        self._buckets, self._page_counts = self._of_ranks((buckets, requests.page_counts()))[0]

    def settle_dependent_launch(self, steps: Sequence[GraphModule]) -> None:
        """Drops it on every rank if it fails on any. `steps` are the graphs that the engine will run."""
        gpu = self._device.device
        is_used = features.uses(gpu, DEPENDENT_LAUNCH)
        key = self._key(steps)
        known = self._of_ranks(self._known_fault(key) if is_used else "")
        fault = next(filter(None, known), "")
        if not fault and None in known:
            logger.info("Checking a step with %s", DEPENDENT_LAUNCH.name)
            compile_ahead(gpu, "for the check of a step", functools.partial(self._rehearse, steps))
            with progress.stage("Checking a step"):
                fault = self._find_fault(key)
            if is_used:
                device_cache.remember(self._device, key, fault)
        if fault and is_used:
            drop_dependent_launch(self._device, fault)

    def _of_ranks(self, value: T) -> list[T]:
        return self._ranks.exchange(value) if self._ranks else [value]

    def _key(self, steps: Sequence[GraphModule]) -> list[Any]:
        """The cache adds the GPU, and the versions of torch, Triton and our own code."""
        choices = tiles.CHOSEN.items(), libraries.CHOSEN, features.DROPPED, attention_routes.DROPPED
        kernels = [sorted(map(str, choice)) for choice in choices]
        shapes = self._buckets.rows, self._page_counts, self._ranks and self._ranks.size
        return ["steps", digest_of(steps), kernels, shapes, self._capturer.is_eager, self._device.cuda_release()]

    def _known_fault(self, key: list[Any]) -> str | None:
        """Empty if it is known to work. An old driver is not tried, since a failed capture harms torch's allocator."""
        if not self._capturer.is_eager and self._device.cuda_release() < _FIRST_CUDA_TO_CAPTURE_IT:
            return "CUDA graphs have it only with a driver for CUDA {}.{} or later".format(*_FIRST_CUDA_TO_CAPTURE_IT)
        return device_cache.recall(self._device, key)

    def _rehearse(self, steps: Sequence[GraphModule]) -> None:
        """A prefill and a tree, like those of the requests."""
        limits = self._requests.limits
        variant = Variant(limits.depth, NUM_RANKED, tested=0, truncates=True, has_named_rules=False)
        tree_size = limits.tree_size if self._requests.drafter else 1
        prefill = StepShape({Axis.ROWS: min(PROMPT_LENGTH, limits.max_rows)}, variant._replace(has_drafts=False))
        tree = dict.fromkeys((Axis.ROWS, Axis.NODES, Axis.TREE_SIZE), tree_size)
        shapes = prefill, StepShape(tree, variant._replace(has_drafts=tree_size > 1))
        blanks = BlankSteps(steps, self._buckets, META)
        blanks.queue(shapes, keeps_logits=False)
        with features.without(META, DEPENDENT_LAUNCH):
            blanks.queue(shapes, keeps_logits=False)

    def _find_fault(self, key: list[Any]) -> str:
        programs = self._programs_with(self._page_counts)
        with self._device.scratch_pool(), features.without(self._device.device, DEPENDENT_LAUNCH):
            recording = self._record(programs)
        try:
            with self._device.scratch_pool():
                return self._repeat(programs, recording)
        except RuntimeError as error:  # After a fault on the GPU, or with ranks out of step, this process cannot go on.
            fault = f"a step failed with it ({summary(error)})"
            device_cache.remember(self._device, key, fault)
            raise RuntimeError(f"Start again to do without {DEPENDENT_LAUNCH.name}, since {fault}") from error

    def _runner(self, capturer: Capturer, programs: Sequence[Program]) -> GpuModelRunner:
        return GpuModelRunner(capturer, programs, self._buckets, is_timed=False, runs_ahead=True)

    def _record(self, programs: Sequence[Program]) -> Recording:
        runner = self._runner(self._capturer, programs)
        recording: Recording = []

        def run_step(step: StepInputs) -> StepOutputs:
            """Only rank 0 has the drafter's tables."""
            tables = {name: table for name, table in step.page_tables.items() if name in programs[0].input_names}
            step = copy.deepcopy(dataclasses.replace(step, page_tables=tables))
            outputs = runner.start(step).wait()
            recording.append((step, _bits(outputs, step)))
            return outputs

        if self._ranks and self._ranks.rank:
            while step := self._ranks.exchange(None)[0]:
                run_step(step)
        else:
            self._requests.run(lambda step: run_step(self._of_ranks(step)[0]))
            self._of_ranks(None)
        return recording

    def _repeat(self, programs: Sequence[Program], recording: Recording) -> str:
        capturer = _RaisingCapturer(self._device, enforce_eager=self._capturer.is_eager, has_ranks=False)
        runner = self._runner(capturer, programs)
        for step, expected in recording * _ROUNDS:
            failure = ""
            try:
                started = runner.start(step)
            except RuntimeError as error:
                failure = f"a step could not be launched or captured with it ({summary(error)})"
            if self._has_failed_everywhere(failure):
                return failure
            if any(self._of_ranks(_bits(started.wait(), step) != expected)):
                return "it changed the results of a step"
        return ""

    def _has_failed_everywhere(self, failure: str) -> bool:
        """Asked before any rank waits for its GPU, whose gathers would never end if another has left its step."""
        failures = self._of_ranks(failure)
        if any(failures) and not all(failures):
            raise RuntimeError(f"on some ranks, {max(failures)}")
        return bool(failure)
