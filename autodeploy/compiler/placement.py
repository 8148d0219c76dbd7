"""What differs between building for a CPU and for a GPU: memory, and how graphs become a step."""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from autodeploy.compiler.graphs import Graphs
from autodeploy.core import device
from autodeploy.core.config import EngineConfig
from autodeploy.core.errors import UnsupportedModelError, summary
from autodeploy.core.interfaces import Drafter
from autodeploy.core.memory import free_bytes
from autodeploy.core.progress import logger
from autodeploy.core.step import StepInputs, run_halves
from autodeploy.kernels.native import StopFlag
from autodeploy.runtime.drafting.meter import StepMeter
from autodeploy.runtime.engine import Step
from autodeploy.runtime.executor import Executor
from autodeploy.runtime.gpu.buckets import Buckets, Variant, trim
from autodeploy.runtime.gpu.card import CudaDevice
from autodeploy.runtime.gpu.program import Program
from autodeploy.runtime.gpu.step import GpuStep, Mirror, explaining_memory, graph_key, queue_step
from autodeploy.runtime.ranks import Ranks

_WARMED_ROWS = 1, 32, 64  # With the largest, one for each tile that the kernels are compiled for.
_NARROWEST_TABLE = 8192  # Tokens.
_ALL_PASSES = Variant(passes=-1, ranked=64, tested=0)


@dataclass(frozen=True)
class Stepper:
    """`outer` turns `step`, or what runs it on every rank, into the engine's step."""

    step: Step
    meter: StepMeter
    outer: Callable[[Step], Step] = lambda step: step
    graph_key: Callable[[StepInputs], Hashable] | None = None
    headroom: int = 0  # The cache entries that requests should hold beyond what a step needs.


class OnCpu:
    """`OnGpu` has the same members."""

    gpu = None

    def __init__(self, ranks: Ranks | None) -> None:
        self.sharers = ranks.neighbours if ranks else 1  # The ranks that use this memory.

    def building(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def free_bytes(self) -> int:
        return free_bytes()

    def cache_room(self, graphs: Graphs, max_seq_len: int) -> int:
        return free_bytes()

    def lower(self, module: GraphModule) -> Any:
        return Executor(module)

    def stepper(self, executors: Sequence[Any], drafter: Drafter | None, stop: StopFlag | None) -> Stepper:
        def phase_seconds() -> Any:
            return functools.reduce(operator.add, (executor.phase_seconds() for executor in executors)).tolist()

        return Stepper(
            lambda step, threads: run_halves(executors, step, threads=threads, stop=stop), StepMeter(phase_seconds)
        )

    def mirror(self, executor: Any) -> Any:
        """What a later rank runs."""
        return executor


class OnGpu:
    def __init__(self, config: EngineConfig, ranks: Ranks | None) -> None:
        self._config, self.sharers = config, 1
        self._card = CudaDevice(device.gpu_index(config.device, ranks.rank if ranks and ranks.is_spawned else 0))
        self.gpu = self._card.device
        if ranks:
            with self._card.active():
                ranks.link(self._card.connect)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        advice = "Choose a smaller model, pass quantization='int8', or raise world_size"
        with self._card.active(), explaining_memory("while loading the weights", advice):
            yield

    def free_bytes(self) -> int:
        return self._card.free_bytes()

    def cache_room(self, graphs: Graphs, max_seq_len: int) -> int:
        """What is free, once the graphs have their memory, less as much again for a bucket's first run."""
        config, page_size = self._config, self._config.kv_cache_config.tokens_per_block
        self._buckets = Buckets(config.max_num_tokens, -(-min(max_seq_len, _NARROWEST_TABLE) // page_size))
        steps = list(graphs.with_one_page(page_size).splice(config.speculative_config).values())
        check_static(steps, self._buckets)
        programs = [self.lower(module) for module in steps]

        def work(rows: int, requests: int) -> Callable[[], object]:
            step = _moved(self._buckets.blank(rows, requests), self._card.device)
            return functools.partial(queue_step, programs, step, _ALL_PASSES)

        logger.info("Compiling kernels, and measuring the largest step")
        with explaining_memory("in its largest step", "Lower max_num_tokens or max_batch_size"):
            for rows in _WARMED_ROWS:
                if rows < config.max_num_tokens:
                    work(rows, 1)()
            largest = work(config.max_num_tokens, min(config.max_batch_size, config.max_num_tokens))
            peak = self._card.peak_bytes(largest)
            device.release_memory()
            # It is never replayed. It gives the graphs' pool its full size in large pieces, and keeps that alive.
            self._card.anchor = self._card.capture(largest)
        return max(self._card.free_bytes() - peak, 0)

    def lower(self, module: GraphModule) -> Any:
        return Program(module, self._card.device)

    def stepper(self, executors: Sequence[Any], drafter: Drafter | None, stop: StopFlag | None) -> Stepper:
        """The planner's trees cannot be guessed, and other ranks would not follow a guess."""
        config, buckets = self._config, self._buckets
        is_planned = config.speculative_config is not None and config.speculative_config.is_automatic
        runs_ahead = config.async_scheduling and config.world_size == 1 and not is_planned
        lookahead = (config.kv_cache_config.tokens_per_block, drafter.reach if drafter else 0) if runs_ahead else None
        step = GpuStep(self._card, executors, is_timed=is_planned, lookahead=lookahead, has_ranks=config.world_size > 1)

        def padding(inner: Step) -> Step:
            return lambda inputs, threads: trim(inner(buckets.pad(inputs), threads), inputs)

        meter = StepMeter(step.phase_seconds.tolist, buckets.rows, lambda: step.captures)
        return Stepper(step, meter, padding, graph_key, runs_ahead * (1 + (drafter.shape.depth if drafter else 0)))

    def mirror(self, executor: Any) -> Any:
        return Mirror(self._card, executor)


def _moved(step: StepInputs, to: torch.device) -> StepInputs:
    return StepInputs.of([tensor.to(to) for tensor in step.flat()])


def check_static(steps: Sequence[GraphModule], buckets: Buckets) -> None:
    """Runs the step on tensors without values, so it fails at any wait for the GPU and any shape that data decides."""
    meta = torch.device("meta")
    try:
        queue_step([Program(module, meta) for module in steps], _moved(buckets.blank(1, 1), meta), _ALL_PASSES)
    except (RuntimeError, NotImplementedError) as error:
        raise UnsupportedModelError(
            "The step cannot be captured as a CUDA graph, since an op without a kernel reads its tensors on the host "
            f"or sizes its result by them: {summary(error)}. Pass device='cpu'"
        ) from error


Placement = OnCpu | OnGpu


def place(config: EngineConfig, ranks: Ranks | None) -> Placement:
    return OnCpu(ranks) if config.device == "cpu" else OnGpu(config, ranks)
