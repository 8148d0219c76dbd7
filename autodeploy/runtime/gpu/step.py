"""The step on a GPU: one replay of its bucket's graph."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from autodeploy.core.errors import InsufficientMemoryError
from autodeploy.core.step import Phase, StepInputs, StepOutputs, run_halves
from autodeploy.runtime.gpu import ahead
from autodeploy.runtime.gpu.buckets import Variant, variant_of
from autodeploy.runtime.gpu.card import CudaDevice
from autodeploy.runtime.gpu.program import Program
from autodeploy.runtime.gpu.replay import Recording, Recordings

_STEP_ADVICE = "Lower KvCacheConfig's free_gpu_memory_fraction, or max_num_tokens"


@contextlib.contextmanager
def explaining_memory(occasion: str, advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InsufficientMemoryError(f"The GPU ran out of memory {occasion}. {advice}.") from error


def queue_step(programs: Sequence[Program], step: StepInputs, variant: Variant, **options: Any) -> StepOutputs:
    return run_halves(programs, step, sizes=variant._asdict(), passes=variant.passes, **options)


class _Note(NamedTuple):
    outputs: Any  # Those of the step, with a tensor's place among the results in its stead.
    stamps: list[tuple[Phase, Any]]  # The start of each phase after the first, then the end.


class _Started(NamedTuple):
    recording: Recording
    results: Callable[[], list[Tensor]]


class GpuStep:
    """Takes padded inputs. With `lookahead`, a page size and the drafter's reach, it runs ahead while that pays.

    `is_timed` makes it time the drafter's passes, for the planner.
    """

    def __init__(
        self,
        card: CudaDevice,
        programs: Sequence[Program],
        *,
        is_timed: bool,
        lookahead: tuple[int, int] | None,
        has_ranks: bool,
    ) -> None:
        self._card, self._programs, self._is_timed, self._lookahead = card, programs, is_timed, lookahead
        self.recordings = Recordings(card, has_ranks=has_ranks)
        self.phase_seconds = np.zeros(len(Phase))
        self.captures = self.overlapped = self.discarded = 0
        self._guess: ahead.Guess | None = None
        self._next: _Started | None = None
        self._right_guesses = 0

    def __call__(self, step: StepInputs, threads: int = 1) -> StepOutputs:
        variant, guesses = variant_of(step), self._lookahead is not None and ahead.is_steady(step)
        self._right_guesses = self._right_guesses + 1 if self._guess and guesses and self._guess.fits(step) else 0
        started, self._next, self._guess = self._next, None, None
        with self._card.active(), explaining_memory("during a step", _STEP_ADVICE):
            work = functools.partial(self._queue, variant, guesses)
            recording = self.recordings.get(step.flat(), (variant, guesses), work)
            was_captured = recording.is_captured
            if started and self._right_guesses and started.recording is recording:
                self.overlapped += 1
                recording.upload_one(ahead.PAGES, step.target.pages)
            else:
                self.discarded += started is not None
                recording.upload(step.flat())
                started = _Started(recording, recording.start())
            if self._right_guesses >= ahead.TRUSTED_AFTER and not ahead.nears_an_end(step):
                self._next = _Started(recording, recording.start())
            results = started.results()
        self.captures += not was_captured
        if guesses and self._lookahead:
            self._guess = ahead.Guess(step, results[-len(ahead.rewritten(step)) :], *self._lookahead)
        for (phase, start), (_, end) in itertools.pairwise(recording.note.stamps if was_captured else ()):
            self.phase_seconds[phase] += start.elapsed_time(end) / 1000
        return pytree.tree_map_only(int, results.__getitem__, recording.note.outputs)

    def _queue(self, variant: Variant, guesses: bool, inputs: list[Tensor]) -> tuple[list[Tensor], _Note]:
        from autodeploy.kernels.triton.ahead import follow_on

        step, stamps, results = StepInputs.of(inputs), [], []

        def stamp(phase: Phase) -> None:
            stamps.append((phase, self._card.stamp()))

        def place(tensor: Tensor) -> int:
            results.append(tensor)
            return len(results) - 1

        outputs = queue_step(self._programs, step, variant, on_phase=stamp if self._is_timed else None)
        if stamps:
            stamp(Phase.VERIFY)
        note = _Note(pytree.tree_map_only(Tensor, place, outputs), stamps)
        if guesses:
            follow_on(ahead.rewritten(step), outputs.accepted.tokens, outputs.proposal and outputs.proposal[:2])
            results += ahead.rewritten(step)
        return results, note


def graph_key(step: StepInputs) -> Hashable:
    """NCCL needs every rank to capture when one does, so the others keep their graphs under rank 0's keys."""
    return variant_of(step), *(tuple(x.shape) for x in step.flat())


class Mirror:
    """Runs a later rank's share of a step, without waiting for it."""

    def __init__(self, card: CudaDevice, program: Program) -> None:
        self._card, self._program, self._recordings = card, program, Recordings(card, has_ranks=True)
        self.input_names = program.input_names

    def __call__(self, *inputs: Tensor, threads: int | None = None, key: Hashable = None) -> None:
        with self._card.active(), explaining_memory("during a step", _STEP_ADVICE):
            recording = self._recordings.get(inputs, key, self._queue)
            recording.upload(inputs)
            recording.start()

    def _queue(self, inputs: list[Tensor]) -> tuple[list[Tensor], None]:
        self._program(*inputs)
        return [], None
