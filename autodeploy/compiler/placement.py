"""What differs between building for a CPU and for a GPU: memory, and how graphs become a model runner."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from autodeploy.base import device, disk_cache, progress
from autodeploy.base.errors import UnsupportedModelError, summary
from autodeploy.base.log import logger
from autodeploy.base.memory import free_bytes
from autodeploy.compiler.graphs import Graphs
from autodeploy.compiler.step_rows import affordable_step_rows
from autodeploy.core.config import DTYPES, LEAST_DEFAULT_STEP_ROWS, EngineConfig
from autodeploy.core.interfaces import Drafter
from autodeploy.core.step_inputs import Axis
from autodeploy.core.tree import MAX_DEPTH
from autodeploy.runtime.distributed.group import TensorParallelGroup
from autodeploy.runtime.executor import Executor
from autodeploy.runtime.gpu.blank_steps import BlankSteps, blank_step, digest_of, page_tables
from autodeploy.runtime.gpu.buckets import Buckets, Variant
from autodeploy.runtime.gpu.cuda_graphs import MOST_CAPTURED_ROWS, Capturer
from autodeploy.runtime.gpu.device import CudaDevice
from autodeploy.runtime.gpu.program import Program
from autodeploy.runtime.gpu.runner import FollowerProgram, GpuModelRunner, explaining_memory, queue_step
from autodeploy.runtime.gpu.step_shapes import StepLimits, StepShape
from autodeploy.runtime.gpu.trial_requests import TrialRequests
from autodeploy.runtime.model_runner import CpuModelRunner, ModelRunner
from autodeploy.runtime.spec_decode.growth import FIRST_GPU_DEPTH
from autodeploy.transforms.lower.isolate_fallbacks import PerRow

_NARROWEST_TABLE = 8192  # Tokens.
_USUAL_TREE_SIZE = 16  # Of suffix drafts.
_EVERYTHING = Variant(passes=-1, ranked=64, tested=0, truncates=True)
_RATIO_TEST_WARMUP = Variant(passes=-1, ranked=8, tested=1, truncates=False)


class OnCpu:
    """Builds for a CPU. `OnGpu` has the same members."""

    gpu = None

    def __init__(self, ranks: TensorParallelGroup | None) -> None:
        self.ranks = ranks
        self.sharers = ranks.neighbours if ranks else 1  # The ranks that use this memory.

    def building(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def active(self) -> contextlib.AbstractContextManager[Any]:
        """What is done to tensors within it comes after the steps that have started, and before later ones."""
        return contextlib.nullcontext()

    def wait(self) -> None:
        """Within `active`: returns once all that has been queued is done."""

    def copy_again(self, changed: torch.Tensor) -> None:
        """Says that a constant of the graphs, which is on the host, has been written."""

    def forget_addresses(self) -> None:
        """Says that the graphs' tensors are about to move."""

    def free_bytes(self) -> int:
        return free_bytes()

    def choose_step_rows(self, graphs: Graphs) -> int:
        """The default `max_num_tokens`, once the weights are loaded."""
        return LEAST_DEFAULT_STEP_ROWS

    def cache_room(self, graphs: Graphs, max_seq_len: int) -> int:
        return free_bytes()

    def lower(self, module: GraphModule) -> Any:
        return Executor(module)

    def runner(self, executors: Sequence[Any]) -> ModelRunner:
        return CpuModelRunner(executors)

    def for_follower(self, executor: Any) -> Any:
        """What a later rank runs."""
        return executor


class OnGpu:
    warms_up = True  # Whether every bucket's kernels are compiled, and the common ones captured, before any request.

    def __init__(self, config: EngineConfig, ranks: TensorParallelGroup | None) -> None:
        self._config = config
        self.ranks = ranks
        self.sharers = 1
        self._device = CudaDevice(device.gpu_index(config.device, ranks.rank if ranks and ranks.is_spawned else 0))
        self.gpu = self._device.device
        self._capturer = Capturer(self._device, enforce_eager=config.enforce_eager, has_ranks=config.world_size > 1)
        self._programs: weakref.WeakSet[Program] = weakref.WeakSet()
        with self._device.active(), explaining_memory("before any weight was loaded", "Free some of it"):
            _check_kernels(self._device, config)
            if ranks:
                ranks.link(self._device.connect)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        advice = "Choose a smaller model, pass quantization='int8', or raise world_size"
        with self._device.active(), device.releasing_quickly(), explaining_memory("while loading the weights", advice):
            yield

    def active(self) -> contextlib.AbstractContextManager[Any]:
        return self._device.active()

    def wait(self) -> None:
        if self.gpu.type == "cuda":
            torch.cuda.current_stream(self.gpu).synchronize()

    def copy_again(self, changed: torch.Tensor) -> None:
        for program in self._programs:
            program.copy_again(changed)

    def forget_addresses(self) -> None:
        self._capturer.forget_graphs()

    def free_bytes(self) -> int:
        return self._device.free_bytes()

    def choose_step_rows(self, graphs: Graphs) -> int:
        rows = affordable_step_rows(self._config, graphs, self.free_bytes())
        rows = min(self.ranks.exchange(rows)) if self.ranks else rows
        logger.info("max_num_tokens is %d, by the GPU's free memory", rows)
        self._config = dataclasses.replace(self._config, max_num_tokens=rows)
        return rows

    def cache_room(self, graphs: Graphs, max_seq_len: int) -> int:
        """What is free once the graphs have their memory, less that of the largest step that runs without one."""
        config = self._config
        page_size = config.kv_cache_config.tokens_per_block
        self._limits = step_limits(config, graphs.drafter, max_seq_len)
        least_pages = -(-min(max_seq_len, _NARROWEST_TABLE) // page_size)
        self._buckets = Buckets(config.step_rows, least_pages, has_drafts=self._limits.max_tree_size > 1)
        steps = self._steps_with(graphs, {})
        _check_static_once(steps, self._buckets)
        programs = [self.lower(module) for module in steps]

        def work(row_counts: Iterable[int], variant: Variant, stage: progress.Stage) -> Callable[[], object]:
            """The largest comes first, so that the others fit in its memory."""
            shapes = [self._limits.largest(rows) for rows in sorted(row_counts, reverse=True)]
            blanks = [blank_step(programs[0].input_names, self._buckets, sizes, self.gpu) for sizes in shapes]

            def queue() -> None:
                for blank in stage.each(blanks):
                    queue_step(programs, blank, variant)

            return queue

        logger.info("Compiling kernels, and measuring the largest step")
        with explaining_memory("in its largest step", "Lower max_num_tokens or max_batch_size"):
            _choose_products(self._device, programs, self._buckets.rows)
            if self.warms_up:
                self._check_regions(steps)
                self._compile_buckets(steps)
                self._check_attention(programs)
                self._check_steps(graphs, steps, max_seq_len)
            row_counts = self._measured_rows()
            captured_rows = {min(rows, MOST_CAPTURED_ROWS) for rows in row_counts}
            with progress.stage("Measuring the steps' memory", len(row_counts) + 1 + len(captured_rows)) as stage:
                peak = self._device.peak_bytes(work(row_counts, _EVERYTHING, stage))
                if self.warms_up:
                    work(row_counts[:1], _RATIO_TEST_WARMUP, stage)()
                device.release_memory()
                # It is never replayed. It gives the graphs' pool its full size in large pieces, and keeps that alive.
                self._device.anchor = self._capturer.capture(work(captured_rows, _EVERYTHING, stage))
        return max(self._device.free_bytes() - peak, 0)

    def _steps_with(self, graphs: Graphs, page_counts: Mapping[str, int]) -> list[GraphModule]:
        """On caches that no request will see."""
        probe = graphs.with_caches(self._config.kv_cache_config.tokens_per_block, page_counts)
        return list(probe.splice(self._config.speculative_config, self._config.logprobs_mode).values())

    def _compile_buckets(self, steps: Sequence[GraphModule]) -> None:
        """For the steps that are measured, and those that are captured."""
        from autodeploy.runtime.gpu.compile_ahead import META, compile_ahead_once  # It needs Triton.

        def rehearse() -> None:
            blanks = BlankSteps(steps, self._buckets, META)
            largest = [self._limits.largest(rows) for rows in self._buckets.rows]
            blanks.queue(StepShape(sizes, _EVERYTHING) for sizes in largest)
            blanks.queue([StepShape(largest[0], _RATIO_TEST_WARMUP)])
            blanks.queue(self._limits.common(MOST_CAPTURED_ROWS), keeps_logits=False)

        compile_ahead_once(
            self.gpu, "for the steps", rehearse, [self._device.identity(), digest_of(steps), self._limits]
        )

    def _check_regions(self, steps: Sequence[GraphModule]) -> None:
        from autodeploy.compiler.region_check import check_regions  # It needs Triton.

        check_regions(self._device, steps)

    def _check_attention(self, programs: Sequence[Program]) -> None:
        from autodeploy.runtime.gpu.attention_check import check_attention  # It needs Triton.

        with progress.stage("Checking attention"):
            check_attention(self._device, [call for program in programs for call in program.attentions()])

    def _check_steps(self, graphs: Graphs, steps: Sequence[GraphModule], max_slots: int) -> None:
        from autodeploy.runtime.gpu.step_check import StepCheck  # It needs Triton.

        def programs_with(page_counts: Mapping[str, int]) -> list[Program]:
            return [self.lower(module) for module in self._steps_with(graphs, page_counts)]

        sizes = self._limits, self._config.kv_cache_config.tokens_per_block, graphs.vocab_size, max_slots
        requests = TrialRequests(graphs.kv_cache_specs, graphs.drafter, *sizes, graphs.rope_switches)
        StepCheck(self._capturer, self.ranks, self._buckets, requests, programs_with).settle_dependent_launch(steps)
        device.release_memory()

    def _measured_rows(self) -> list[int]:
        """Every bucket: each has tiles to compile, and attention takes more memory for some rows than for many."""
        return self._buckets.rows if self.warms_up else self._buckets.rows[-1:]

    def lower(self, module: GraphModule) -> Any:
        self._programs.add(program := Program(module, self._device.device))
        return program

    def runner(self, executors: Sequence[Any]) -> ModelRunner:
        config = self._config
        is_planned = config.speculative_config is not None and config.speculative_config.is_automatic
        runs_ahead = config.async_scheduling and config.world_size == 1  # Other ranks get their inputs from the host.
        runner = GpuModelRunner(self._capturer, executors, self._buckets, is_timed=is_planned, runs_ahead=runs_ahead)
        if self.warms_up and config.world_size == 1:  # Other ranks would not follow yet.
            self._capture_common_steps(runner, executors[0].input_names)
        return runner

    def _capture_common_steps(self, runner: GpuModelRunner, input_names: Sequence[str]) -> None:
        """Without graphs, it still compiles their kernels."""
        logger.info("Warming up the common steps")
        shapes = list(self._limits.common(MOST_CAPTURED_ROWS))
        with (
            explaining_memory("while warming up", "Lower KvCacheConfig's free_gpu_memory_fraction"),
            progress.stage("Capturing the common steps", len(shapes)) as stage,
        ):
            for sizes, variant in stage.each(shapes):
                runner.warm_up(self._buckets.blank(sizes, page_tables(input_names)), variant)

    def for_follower(self, executor: Any) -> Any:
        return FollowerProgram(self._capturer, executor)


def _check_kernels(gpu: CudaDevice, config: EngineConfig) -> None:
    from autodeploy.runtime.gpu.compile_ahead import hash_triton_meanwhile  # These need Triton.
    from autodeploy.runtime.gpu.self_check import check_invariance

    check_invariance(gpu, DTYPES[config.dtype], has_adapters=config.enable_lora or config.adapter is not None)
    hash_triton_meanwhile()


def _choose_products(gpu: CudaDevice, programs: Sequence[Program], row_counts: Sequence[int]) -> None:
    from autodeploy.runtime.gpu.tuning import choose_products  # It needs Triton.

    choose_products(gpu, [call for program in programs for call in program.products()], row_counts)


def step_limits(config: EngineConfig, drafter: Drafter | None, max_seq_len: int) -> StepLimits:
    speculation = config.speculative_config
    suffixes = speculation.suffixes if speculation else None
    drafts = drafter.shape.drafts if drafter else 0
    depth = drafter.shape.depth if drafter else 0
    suffix_drafts = (suffixes.max_total_draft_tokens or MAX_DEPTH) if suffixes else 0
    return StepLimits(
        max_rows=config.step_rows,
        max_sequences=config.max_batch_size,
        max_pages=-(-max_seq_len // config.kv_cache_config.tokens_per_block),
        max_tree_size=min(1 + drafts + suffix_drafts, config.step_rows),
        tree_size=min(1 + (drafts or min(suffix_drafts, _USUAL_TREE_SIZE - 1)), config.step_rows),
        depth=min(depth, FIRST_GPU_DEPTH) if speculation and speculation.is_automatic else depth,
        trees_vary=speculation is not None and (speculation.follows_load or suffixes is not None),
    )


def check_static(steps: Sequence[GraphModule], buckets: Buckets) -> None:
    """Runs the step on tensors without values, so it fails at any wait for the GPU and any shape that data decides."""
    sizes = dict.fromkeys((Axis.ROWS, Axis.LISTED_TOKENS, Axis.BIASES), 1)
    try:
        BlankSteps(steps, buckets, torch.device("meta")).queue([StepShape(sizes, _EVERYTHING)])
    except (RuntimeError, NotImplementedError) as error:
        raise UnsupportedModelError(
            "The step cannot be captured as a CUDA graph, since an op without a kernel reads its tensors on the host "
            f"or sizes its result by them: {summary(error)}. Pass device='cpu'"
        ) from error


def _check_static_once(steps: Sequence[GraphModule], buckets: Buckets) -> None:
    """The meta device imports a second's worth of torch. The steps' digest does not cover ops without a kernel."""
    key = ["static", digest_of(steps)]
    has_fallbacks = any(isinstance(module, PerRow) for step in steps for module in step.modules())
    if has_fallbacks or disk_cache.read(key) is None:
        check_static(steps, buckets)
        disk_cache.write(key, b"")


Placement = OnCpu | OnGpu


def place(config: EngineConfig, ranks: TensorParallelGroup | None) -> Placement:
    return OnCpu(ranks) if config.device == "cpu" else OnGpu(config, ranks)
