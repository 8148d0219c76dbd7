"""The interface between the engine and a device, and its implementation for a CPU."""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from autodeploy.core.step import Accepted, Logprobs, Phase, Proposal, StepOutputs
from autodeploy.core.step_inputs import StepInputs
from autodeploy.kernels.native import HostFunction, StopFlag
from autodeploy.kernels.ops.follow_on import FOLLOWED_INPUTS
from autodeploy.runtime.executor import Executor

_follow_on = HostFunction("follow_on")


class DrafterSeconds(NamedTuple):
    first_pass: float = 0.0
    later_passes: float = 0.0


class StartedStep(NamedTuple):
    """A step whose results have yet to be read."""

    wait: Callable[[], StepOutputs]
    send_masks: Callable[[], None] = lambda: None
    """For a step that has masks. It must be called once their values have been written, before any other call."""


class ModelRunner(abc.ABC):
    """Runs the step graph. Only `interrupt` and `check_health` are for other threads than the engine's."""

    num_threads = 1
    survives_fork = False
    runs_ahead = False  # Whether a step may be started while the one before is running.
    row_buckets: Sequence[int] = ()  # The row counts that steps are padded to, if any.
    num_captures = 0  # The steps that were slow, being the first of their shape.

    def start(self, inputs: StepInputs) -> StartedStep:
        """A runner that shares the host's cores gains nothing by starting before it is waited for."""
        return StartedStep(lambda: self.execute(inputs))

    def execute(self, inputs: StepInputs) -> StepOutputs:
        return self.unpad(self.run(self.pad(inputs)), inputs)

    @abc.abstractmethod
    def run(self, padded: StepInputs) -> StepOutputs:
        """One step: the target's pass, sampling, acceptance, the commit of the KV cache and the drafter's passes."""

    @abc.abstractmethod
    def drafter_seconds(self) -> DrafterSeconds:
        """The time spent in the drafter, in the steps that have been waited for."""

    def pad(self, inputs: StepInputs) -> StepInputs:
        return inputs

    def unpad(self, outputs: StepOutputs, inputs: StepInputs) -> StepOutputs:
        return outputs

    def graph_key(self, padded: StepInputs) -> Hashable:
        """What names the CUDA graph of a step, if there is one."""
        return None

    def interrupt(self, is_wanted: bool = True) -> None:  # noqa: B027
        """While this is wanted, a step may end early with an `InterruptedError`."""

    def check_health(self) -> None:  # noqa: B027
        """Raises a `RankError` if no step can run any more."""

    def close(self) -> None:  # noqa: B027
        """Lets go of other processes."""


def follow_on_arguments(step: StepInputs, earlier: StepOutputs) -> list[Any]:
    trees = earlier.proposal[:3] if earlier.proposal else (None,) * 3
    return [*(getattr(step, name) for name in FOLLOWED_INPUTS), step.follows, earlier.accepted.tokens, *trees]


def follow_on(step: StepInputs, earlier: StepOutputs) -> None:
    """Completes the host's copy of a step's inputs, as the device does its own."""
    _follow_on(*follow_on_arguments(step, earlier))


def run_graphs(graphs: Sequence[Callable[..., Any]], step: StepInputs, **options: Any) -> StepOutputs:
    """Runs the step's one graph, or its two halves, of which the first gives the second its hidden states."""
    tensors = step.values()
    accepted, logprobs, regrets, last = graphs[0](*tensors, **options)
    for propose in graphs[1:]:
        last = propose(*tensors, *accepted, last, **options)
    if isinstance(last, tuple):
        return StepOutputs(Accepted(*accepted), Logprobs(*logprobs), regrets, Proposal(*last))
    return StepOutputs(Accepted(*accepted), Logprobs(*logprobs), regrets, None, hidden_states=last)


class CpuModelRunner(ModelRunner):
    survives_fork = True

    def __init__(self, executors: Sequence[Executor]) -> None:
        self.executors = executors
        self._stop = StopFlag()

    def run(self, padded: StepInputs) -> StepOutputs:
        return run_graphs(self.executors, padded, threads=self.num_threads, stop=self._stop, as_arrays=True)

    def drafter_seconds(self) -> DrafterSeconds:
        seconds = self.executors[-1].phase_seconds()
        return DrafterSeconds(float(seconds[Phase.FIRST_PASS]), float(seconds[Phase.LATER_PASSES]))

    def interrupt(self, is_wanted: bool = True) -> None:
        self._stop.value = is_wanted
