"""The step on a GPU: one replay of its bucket's CUDA graph."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodeploy.base.errors import InsufficientMemoryError
from autodeploy.core.step import Phase, StepOutputs
from autodeploy.core.step_inputs import StepInputs
from autodeploy.kernels.private_torch import pytree
from autodeploy.runtime.gpu import run_ahead
from autodeploy.runtime.gpu.buckets import Buckets, Variant, unpad, variant_of
from autodeploy.runtime.gpu.cuda_graphs import Capturer, CudaGraphCache, CudaGraphRunner
from autodeploy.runtime.gpu.program import Program
from autodeploy.runtime.model_runner import DrafterSeconds, ModelRunner, run_graphs

_STEP_ADVICE = "Lower KvCacheConfig's free_gpu_memory_fraction, or max_num_tokens"


@contextlib.contextmanager
def explaining_memory(occasion: str, advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InsufficientMemoryError(f"The GPU ran out of memory {occasion}. {advice}.") from error


def queue_step(programs: Sequence[Program], step: StepInputs, variant: Variant, **options: Any) -> StepOutputs:
    return run_graphs(programs, step, sizes=variant._asdict(), passes=variant.passes, **options)


class _Captured(NamedTuple):
    """What is kept with a CUDA graph."""

    outputs: Any  # Those of the step, with a tensor's place among the results in its stead.
    events: list[tuple[Phase, Any]]  # The start of each phase after the first, then the end.


class _Started(NamedTuple):
    graph: CudaGraphRunner
    results: Callable[[], list[Tensor]]


class GpuModelRunner(ModelRunner):
    """With `ahead`, it runs ahead of the host while that pays. With `is_timed`, it times the drafter."""

    def __init__(
        self,
        capturer: Capturer,
        programs: Sequence[Program],
        buckets: Buckets,
        *,
        is_timed: bool,
        ahead: run_ahead.RunAhead | None,
    ) -> None:
        self.row_buckets = buckets.rows
        self.run_ahead_slots = 1 + ahead.max_depth + ahead.num_lookahead_slots if ahead else 0
        self.num_overlapped = 0  # The steps that ran ahead and were used,
        self.num_discarded = 0  # and those that were not.
        self._device = capturer.device
        self._programs = programs
        self._buckets = buckets
        self._is_timed = is_timed
        self._ahead = ahead
        self._graphs = CudaGraphCache(capturer)
        self._phase_seconds = dict.fromkeys(Phase, 0.0)
        self._guess: run_ahead.Guess | None = None
        self._running_ahead: _Started | None = None
        self._right_guesses = 0

    def pad(self, inputs: StepInputs) -> StepInputs:
        return self._buckets.pad(inputs)

    def unpad(self, outputs: StepOutputs, inputs: StepInputs) -> StepOutputs:
        return unpad(outputs, inputs)

    def graph_key(self, padded: StepInputs) -> Hashable:
        """NCCL needs every rank to capture when one does, so the others keep their graphs under rank 0's keys."""
        return variant_of(padded), *(tuple(tensor.shape) for tensor in padded.named().values())

    def drafter_seconds(self) -> DrafterSeconds:
        return DrafterSeconds(self._phase_seconds[Phase.FIRST_PASS], self._phase_seconds[Phase.LATER_PASSES])

    def run(self, padded: StepInputs) -> StepOutputs:
        variant = variant_of(padded)
        guesses = self._ahead is not None and run_ahead.is_steady(padded)
        was_guessed = guesses and self._guess is not None and self._guess.fits(padded)
        self._right_guesses = self._right_guesses + 1 if was_guessed else 0
        started = self._running_ahead
        self._running_ahead = self._guess = None
        inputs = padded.named()
        with self._device.active(), explaining_memory("during a step", _STEP_ADVICE):
            graph = self._graph_for(inputs, variant, guesses)
            had_run = graph.has_run
            if started and was_guessed and started.graph is graph:
                self.num_overlapped += 1
                graph.upload_some(padded.page_tables)
            else:
                self.num_discarded += started is not None
                graph.upload(inputs)
                started = _Started(graph, graph.start())
            is_trusted = graph.is_captured and self._right_guesses >= run_ahead.TRUSTED_AFTER
            if is_trusted and not run_ahead.nears_an_end(padded):
                graph.upload_some(run_ahead.next_state_tables(padded))
                self._running_ahead = _Started(graph, graph.start())
            results = started.results()
        if guesses and self._ahead:
            self._guess = run_ahead.Guess(padded, results[-len(run_ahead.REWRITTEN) :], self._ahead)
        if had_run:
            for (phase, start), (_, end) in itertools.pairwise(graph.captured.events):
                self._phase_seconds[phase] += start.elapsed_time(end) / 1000
        else:
            self.num_captures += 1
        return pytree.tree_map_only(int, results.__getitem__, graph.captured.outputs)

    def warm_up(self, blank: StepInputs, variant: Variant, *, is_decoding: bool) -> None:
        """Captures the graph of a bucket on a step of padding, unless it has one."""
        inputs = blank.named()
        graph = self._graph_for(inputs, variant, guesses=is_decoding and self._ahead is not None)
        if not graph.has_run:
            graph.upload(inputs)
            graph.start()()

    def _graph_for(self, inputs: dict[str, Tensor], variant: Variant, guesses: bool) -> CudaGraphRunner:
        return self._graphs.get(inputs, (variant, guesses), functools.partial(self._queue, variant, guesses))

    def _queue(self, variant: Variant, guesses: bool, inputs: dict[str, Tensor]) -> tuple[list[Tensor], _Captured]:
        from autodeploy.kernels.triton.ahead import follow_on

        step = StepInputs.from_named(inputs)
        events = []
        results = []

        def record_event(phase: Phase) -> None:
            events.append((phase, self._device.record_event()))

        def place(tensor: Tensor) -> int:
            results.append(tensor)
            return len(results) - 1

        outputs = queue_step(self._programs, step, variant, on_phase=record_event if self._is_timed else None)
        if events:
            record_event(Phase.VERIFY)
        captured = _Captured(pytree.tree_map_only(Tensor, place, outputs), events)
        if guesses:
            follow_on(run_ahead.rewritten(step), outputs.accepted.tokens, outputs.proposal and outputs.proposal[:2])
            results += run_ahead.rewritten(step)
        return results, captured


class FollowerProgram:
    """Runs a later rank's share of a step, without waiting for it."""

    def __init__(self, capturer: Capturer, program: Program) -> None:
        self.input_names = program.input_names
        self._device = capturer.device
        self._program = program
        self._graphs = CudaGraphCache(capturer)

    def __call__(self, *tensors: Tensor, threads: int | None = None, key: Hashable = None) -> None:
        inputs = dict(zip(self.input_names, tensors, strict=True))
        with self._device.active(), explaining_memory("during a step", _STEP_ADVICE):
            graph = self._graphs.get(inputs, key, self._queue)
            graph.upload(inputs)
            graph.start()

    def _queue(self, inputs: dict[str, Tensor]) -> tuple[list[Tensor], None]:
        self._program(*inputs.values())
        return [], None
