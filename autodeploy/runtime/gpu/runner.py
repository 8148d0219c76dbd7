"""The step on a GPU: one replay of its bucket's CUDA graph."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autodeploy.base.errors import InsufficientMemoryError
from autodeploy.core.step import Accepted, Array, Logprobs, Phase, Proposal, StepOutputs
from autodeploy.core.step_inputs import StepInputs
from autodeploy.kernels import ops, table
from autodeploy.kernels.ops.follow_on import Follow
from autodeploy.runtime.gpu.buckets import Buckets, Variant, unpad, variant_of
from autodeploy.runtime.gpu.cuda_graphs import Capturer, CudaGraphCache, CudaGraphRunner, Work
from autodeploy.runtime.gpu.program import Program
from autodeploy.runtime.model_runner import DrafterSeconds, ModelRunner, StartedStep, follow_on_arguments, run_graphs

_FOLLOWS = "follows"
_STEP_ADVICE = "Lower KvCacheConfig's free_gpu_memory_fraction, or max_num_tokens"


@contextlib.contextmanager
def explaining_memory(occasion: str, advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InsufficientMemoryError(f"The GPU ran out of memory {occasion}. {advice}.") from error


def queue_step(
    programs: Sequence[Any], step: StepInputs, variant: Variant, *, keeps_logits: bool = True, **options: Any
) -> StepOutputs:
    """Only a graph that does not return its logits can do without `keeps_logits`."""
    return run_graphs(programs, step, sizes=variant.sizes(keeps_logits=keeps_logits), passes=variant.passes, **options)


def _flattened(outputs: StepOutputs) -> list[Array]:
    last = outputs.proposal or ([] if outputs.hidden_states is None else [outputs.hidden_states])
    return [*outputs.accepted, *outputs.logprobs, outputs.regrets, *last]


def _outputs_in(results: list[Array]) -> StepOutputs:
    """The reverse of `_flattened`. A step's results end with its time stamps, which this leaves out."""
    first = Accepted(*results[:2]), Logprobs(*results[2:6]), results[6]
    last = results[7:-1]
    return StepOutputs(*first, Proposal(*last)) if len(last) > 1 else StepOutputs(*first, None, *last)


def _with_follows(step: StepInputs) -> dict[str, np.ndarray]:
    """What a graph holds on the device. A step's bucket is the same whether or not it follows on."""
    follows = np.empty((len(step.spans), len(Follow._fields)), np.int64)
    follows[:] = Follow()
    if step.follows is not None:
        follows[: len(step.follows)] = step.follows
    return step.named() | {_FOLLOWS: follows}


def _step_in(inputs: dict[str, Tensor]) -> StepInputs:
    step = StepInputs.from_named({name: tensor for name, tensor in inputs.items() if name != _FOLLOWS})
    step.follows = inputs[_FOLLOWS]
    return step


class GpuModelRunner(ModelRunner):
    """If it `runs_ahead`, a step is queued at once, behind the one before. With `is_timed`, it times the drafter."""

    def __init__(
        self, capturer: Capturer, programs: Sequence[Program], buckets: Buckets, *, is_timed: bool, runs_ahead: bool
    ) -> None:
        self.row_buckets = buckets.rows
        self.runs_ahead = runs_ahead
        self.num_steps = 0
        self.num_overlapped = 0  # The steps that were queued before the results of the last had been read.
        self._device = capturer.device
        self._programs = programs
        self._buckets = buckets
        self._is_timed = is_timed
        self._graphs = CudaGraphCache(capturer)
        self._drafter_seconds = DrafterSeconds()
        self._last_results: list[Tensor] = []  # Of the step that was last queued.
        self._unread: Callable[[], list[np.ndarray]] | None = None  # What waits for them, until it has.

    def pad(self, inputs: StepInputs) -> StepInputs:
        return self._buckets.pad(inputs)

    def unpad(self, outputs: StepOutputs, inputs: StepInputs) -> StepOutputs:
        return unpad(outputs, inputs)

    def graph_key(self, padded: StepInputs) -> Hashable:
        """NCCL needs every rank to capture when one does, so the others keep their graphs under rank 0's keys."""
        return variant_of(padded), *(array.shape for array in padded.values())

    def drafter_seconds(self) -> DrafterSeconds:
        return self._drafter_seconds

    def start(self, inputs: StepInputs) -> StartedStep:
        """A step with masks gets as far as its logits. The rest is queued with them."""
        if not self.runs_ahead:
            return super().start(inputs)
        masks = inputs.masks
        padded = self.pad(dataclasses.replace(inputs, masks=masks[:, :0]))
        padded.masks = np.empty((len(padded.masks), masks.shape[1]), masks.dtype)  # Only its shape is read.
        self.num_overlapped += self._unread is not None
        waits = []
        with self._queueing():
            graph = self._upload(padded, variant_of(padded), in_halves=len(masks) > 0)
            if inputs.follows is not None:
                self._follow_on(graph)
            if len(masks):
                graph.start_first_half()
            else:
                waits.append(self._launch(graph))

        def send_masks() -> None:
            with self._queueing():
                graph.upload_masks(masks)
                waits.append(self._launch(graph))

        return StartedStep(lambda: unpad(waits[0](), inputs), send_masks)

    def run(self, padded: StepInputs) -> StepOutputs:
        with self._queueing():
            graph = self._upload(padded, variant_of(padded))
            if len(padded.masks):
                graph.upload_masks(padded.masks)
            return self._launch(graph)()

    def warm_up(self, blank: StepInputs, variant: Variant) -> None:
        """Captures the graph of a bucket on a step of padding, unless it has one."""
        graph = self._upload(blank, variant)
        if not graph.has_run:
            graph.start()()
            if self.runs_ahead:  # This compiles its kernel.
                self._last_results = graph.results
                self._follow_on(graph)

    @contextlib.contextmanager
    def _queueing(self) -> Iterator[None]:
        with self._device.active(), explaining_memory("during a step", _STEP_ADVICE):
            yield

    def _upload(self, padded: StepInputs, variant: Variant, *, in_halves: bool = False) -> CudaGraphRunner:
        inputs = _with_follows(padded)
        first_half = functools.partial(self._queue_forward, variant) if in_halves else None
        graph = self._graphs.get(
            inputs, (variant, in_halves), Work(functools.partial(self._queue, variant), first_half)
        )
        graph.upload(inputs)
        return graph

    def _follow_on(self, graph: CudaGraphRunner) -> None:
        """It reads the results of a graph of any bucket, so it is in none itself."""
        arguments = follow_on_arguments(_step_in(graph.inputs), _outputs_in(self._last_results))
        table.run(ops.follow_on, table.GPU, *arguments)

    def _launch(self, graph: CudaGraphRunner) -> Callable[[], StepOutputs]:
        is_first_run = not graph.has_run
        download = self._unread = graph.start()
        self._last_results = graph.results
        self.num_steps += 1
        self.num_captures += is_first_run
        num_nodes = len(graph.inputs["nodes"])

        def wait() -> StepOutputs:
            results = download()
            if self._unread is download:
                self._unread = None
            if len(stamps := results[-1]) and not is_first_run:
                first, later = self._drafter_seconds
                seconds = [*(np.diff(stamps) / 1e9).tolist(), 0.0]
                self._drafter_seconds = DrafterSeconds(first + seconds[0], later + seconds[1])
            outputs = _outputs_in(results)  # A step without named rules leaves out its regrets.
            return outputs if len(outputs.regrets) else outputs._replace(regrets=np.zeros(num_nodes, np.float32))

        return wait

    def _queue_forward(self, variant: Variant, inputs: dict[str, Tensor]) -> Any:
        return self._programs[0].until_masks(*_step_in(inputs).values(), sizes=variant.sizes(keeps_logits=False))

    def _queue(self, variant: Variant, inputs: dict[str, Tensor], halfway: Any = None) -> list[Tensor]:
        """Events could not time the drafter, since the next replay records them again before they are read."""
        stamps = inputs["tokens"].new_empty(len(Phase))  # At the start of each phase after the first, then at the end.
        num_stamps = 0

        def stamp(_: Phase | None = None) -> None:
            nonlocal num_stamps
            self._device.stamp(stamps[num_stamps:])
            num_stamps += 1

        programs = functools.partial(self._programs[0], halfway=halfway), *self._programs[1:]
        is_timed = self._is_timed and variant.passes > 0
        on_phase = stamp if is_timed else None
        outputs = queue_step(programs, _step_in(inputs), variant, keeps_logits=False, on_phase=on_phase)
        if num_stamps:
            stamp()
        return [*_flattened(outputs), stamps[:num_stamps]]


class FollowerProgram:
    """Runs a later rank's share of a step, without waiting for it."""

    def __init__(self, capturer: Capturer, program: Program) -> None:
        self.input_names = program.input_names
        self._device = capturer.device
        self._program = program
        self._graphs = CudaGraphCache(capturer)

    def __call__(self, *arrays: np.ndarray, threads: int | None = None, key: Hashable = None) -> None:
        inputs = dict(zip(self.input_names, arrays, strict=True))
        with self._device.active(), explaining_memory("during a step", _STEP_ADVICE):
            graph = self._graphs.get(inputs, key, Work(self._queue))
            graph.upload(inputs)
            graph.start()

    def _queue(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        self._program(*inputs.values())
        return []
