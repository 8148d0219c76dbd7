"""What differs between building for a CPU and for a GPU: memory, and how graphs become a model runner."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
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
from autodeploy.core.step_inputs import INPUT_SPECS, StepInputs
from autodeploy.runtime.distributed.group import TensorParallelGroup
from autodeploy.runtime.executor import Executor
from autodeploy.runtime.gpu.buckets import Buckets, Variant
from autodeploy.runtime.gpu.device import CudaDevice
from autodeploy.runtime.gpu.program import Program
from autodeploy.runtime.gpu.run_ahead import RunAhead
from autodeploy.runtime.gpu.runner import FollowerProgram, GpuModelRunner, explaining_memory, queue_step
from autodeploy.runtime.model_runner import CpuModelRunner, ModelRunner

_WARMED_ROWS = 1, 32, 64  # With the largest, one for each tile that the kernels are compiled for.
_NARROWEST_TABLE = 8192  # Tokens.
_ALL_PASSES = Variant(passes=-1, ranked=64, tested=0)


class OnCpu:
    """Builds for a CPU. `OnGpu` has the same members."""

    gpu = None
    runs_ahead = False

    def __init__(self, ranks: TensorParallelGroup | None) -> None:
        self.sharers = ranks.neighbours if ranks else 1  # The ranks that use this memory.

    def building(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def free_bytes(self) -> int:
        return free_bytes()

    def cache_room(self, graphs: Graphs, max_seq_len: int) -> int:
        return free_bytes()

    def lower(self, module: GraphModule) -> Any:
        return Executor(module)

    def runner(self, executors: Sequence[Any], drafter: Drafter | None) -> ModelRunner:
        return CpuModelRunner(executors)

    def for_follower(self, executor: Any) -> Any:
        """What a later rank runs."""
        return executor


class OnGpu:
    def __init__(self, config: EngineConfig, ranks: TensorParallelGroup | None) -> None:
        self._config = config
        self.sharers = 1
        self._is_planned = config.speculative_config is not None and config.speculative_config.is_automatic
        # The planner's trees cannot be guessed, and other ranks would not follow a guess.
        self.runs_ahead = config.async_scheduling and not self._is_planned and config.world_size == 1
        self._device = CudaDevice(device.gpu_index(config.device, ranks.rank if ranks and ranks.is_spawned else 0))
        self.gpu = self._device.device
        if ranks:
            with self._device.active():
                ranks.link(self._device.connect)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        advice = "Choose a smaller model, pass quantization='int8', or raise world_size"
        with self._device.active(), explaining_memory("while loading the weights", advice):
            yield

    def free_bytes(self) -> int:
        return self._device.free_bytes()

    def cache_room(self, graphs: Graphs, max_seq_len: int) -> int:
        """What is free, once the graphs have their memory, less as much again for a bucket's first run."""
        config = self._config
        page_size = config.kv_cache_config.tokens_per_block
        self._buckets = Buckets(config.max_num_tokens, -(-min(max_seq_len, _NARROWEST_TABLE) // page_size))
        steps = list(graphs.with_one_page(page_size).splice(config.speculative_config).values())
        check_static(steps, self._buckets)
        programs = [self.lower(module) for module in steps]

        def work(rows: int, sequences: int) -> Callable[[], object]:
            step = blank_step(steps[0], self._buckets, rows, sequences, self.gpu)
            return functools.partial(queue_step, programs, step, _ALL_PASSES)

        logger.info("Compiling kernels, and measuring the largest step")
        with explaining_memory("in its largest step", "Lower max_num_tokens or max_batch_size"):
            for rows in _WARMED_ROWS:
                if rows < config.max_num_tokens:
                    work(rows, 1)()
            largest = work(config.max_num_tokens, min(config.max_batch_size, config.max_num_tokens))
            peak = self._device.peak_bytes(largest)
            device.release_memory()
            # It is never replayed. It gives the graphs' pool its full size in large pieces, and keeps that alive.
            self._device.anchor = self._device.capture(largest)
        return max(self._device.free_bytes() - peak, 0)

    def lower(self, module: GraphModule) -> Any:
        return Program(module, self._device.device)

    def runner(self, executors: Sequence[Any], drafter: Drafter | None) -> ModelRunner:
        config = self._config
        ahead = None
        if self.runs_ahead:
            drafting = (drafter.num_lookahead_slots, drafter.shape.depth) if drafter else (0, 0)
            ahead = RunAhead(config.kv_cache_config.tokens_per_block, *drafting)
        return GpuModelRunner(
            self._device,
            executors,
            self._buckets,
            is_timed=self._is_planned,
            ahead=ahead,
            has_ranks=config.world_size > 1,
        )

    def for_follower(self, executor: Any) -> Any:
        return FollowerProgram(self._device, executor)


def blank_step(step: GraphModule, buckets: Buckets, rows: int, sequences: int, to: torch.device) -> StepInputs:
    """Inputs of padding alone for a step's graph, on a device."""
    names = [node.name for node in step.graph.find_nodes(op="placeholder")]
    blank = buckets.blank(rows, sequences, [name for name in names if name not in INPUT_SPECS])
    return StepInputs.from_named({name: tensor.to(to) for name, tensor in blank.named().items()})


def check_static(steps: Sequence[GraphModule], buckets: Buckets) -> None:
    """Runs the step on tensors without values, so it fails at any wait for the GPU and any shape that data decides."""
    meta = torch.device("meta")
    try:
        queue_step([Program(module, meta) for module in steps], blank_step(steps[0], buckets, 1, 1, meta), _ALL_PASSES)
    except (RuntimeError, NotImplementedError) as error:
        raise UnsupportedModelError(
            "The step cannot be captured as a CUDA graph, since an op without a kernel reads its tensors on the host "
            f"or sizes its result by them: {summary(error)}. Pass device='cpu'"
        ) from error


Placement = OnCpu | OnGpu


def place(config: EngineConfig, ranks: TensorParallelGroup | None) -> Placement:
    return OnCpu(ranks) if config.device == "cpu" else OnGpu(config, ranks)
