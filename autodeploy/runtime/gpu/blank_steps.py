"""Queues steps of padding alone, which launch the kernels and take the memory of any step in their bucket."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch.fx import GraphModule

from autodeploy.core.step_inputs import INPUT_SPECS, Axis, StepInputs
from autodeploy.runtime.gpu.buckets import Buckets
from autodeploy.runtime.gpu.program import Program
from autodeploy.runtime.gpu.runner import queue_step
from autodeploy.runtime.gpu.step_shapes import StepShape


def digest_of(steps: Sequence[GraphModule]) -> str:
    """Of their ops and modules, and of the shapes and types of their weights and caches."""
    described: list[object] = []
    for step in steps:
        described += [step.code, *step.children(), *((x.shape, x.dtype) for x in step.buffers())]
        # A fused region prints only the names of its ops.
        described += [(child.region, child.operands) for child in step.children() if hasattr(child, "region")]
    return hashlib.sha256(repr(described).encode()).hexdigest()


def page_tables(input_names: Sequence[str]) -> list[str]:
    return [name for name in input_names if name not in INPUT_SPECS]


def blank_step(input_names: Sequence[str], buckets: Buckets, sizes: Mapping[Axis, int], to: torch.device) -> StepInputs:
    """Inputs of padding alone for a step's graph, on a device."""
    return buckets.blank(sizes, page_tables(input_names)).to(to)


class BlankSteps:
    def __init__(self, steps: Sequence[GraphModule], buckets: Buckets, device: torch.device) -> None:
        self._programs = [Program(module, device) for module in steps]
        self._buckets = buckets
        self._device = device

    def queue(self, shapes: Iterable[StepShape], *, keeps_logits: bool = True) -> None:
        """Once for all the shapes of a bucket."""
        queued = set()
        for sizes, variant in shapes:
            blank = blank_step(self._programs[0].input_names, self._buckets, sizes, self._device)
            if (bucket := (variant, *(tensor.shape for tensor in blank.values()))) not in queued:
                queued.add(bucket)
                queue_step(self._programs, blank, variant, keeps_logits=keeps_logits)
