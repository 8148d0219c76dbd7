"""Builds an engine from its config."""

import functools
import operator
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from autodeploy.compiler.models import compile_model
from autodeploy.core.config import EngineConfig
from autodeploy.core.errors import InsufficientMemoryError
from autodeploy.core.interfaces import Drafter
from autodeploy.core.memory import free_bytes
from autodeploy.core.progress import logger
from autodeploy.core.speculative import SpeculativeConfig
from autodeploy.core.step import StepInputs, StepOutputs
from autodeploy.factories.causal_lm import CausalLMFactory
from autodeploy.factories.drafters import load_drafter
from autodeploy.kernels.native import StopFlag
from autodeploy.runtime.drafting.coordinator import Coordinator
from autodeploy.runtime.drafting.meter import StepMeter
from autodeploy.runtime.engine import Engine, Step
from autodeploy.runtime.executor import Executor
from autodeploy.runtime.pages import PagePool, size_pool
from autodeploy.runtime.scheduler import Scheduler
from autodeploy.transforms.context import Context
from autodeploy.transforms.insert_paged_attention import cache_bytes_per_token
from autodeploy.transforms.load_weights import packed_matrices
from autodeploy.transforms.pipeline import CACHE, PassReport, run_passes
from autodeploy.transforms.splice import splice, splice_apart


@dataclass(frozen=True)
class Compiled:
    engine: Engine
    executors: list[Executor]
    graphs: dict[str, GraphModule]
    report: list[PassReport]
    max_seq_len: int

    def kernel_seconds(self) -> Any:
        """The time spent in each kind of kernel so far, as a `Counter`."""
        return sum((Counter(executor.kernel_seconds()) for executor in self.executors), Counter())


def _check_fits(config: EngineConfig, target: CausalLMFactory, drafter: Drafter | None) -> None:
    needed = target.weight_bytes(config.weight_dtype(config.quantization)) + (drafter.weight_bytes if drafter else 0)
    if needed > (free := free_bytes()):
        speculation = config.speculative_config
        names = f"{target.name} and {speculation.name}" if drafter and speculation else target.name
        raise InsufficientMemoryError(
            f"The weights of {names} need {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free. "
            "Choose a smaller model, or pass quantization='int8'."
        )


def _log_limits(config: EngineConfig, speculation: SpeculativeConfig, drafter: Drafter, wanted_length: int) -> None:
    if drafter.max_seq_len < wanted_length:
        logger.warning("Requests go on without its drafts past the drafter's %d positions.", drafter.max_seq_len)
    if not speculation.is_automatic and drafter.shape.drafts >= config.max_num_tokens:
        message = "max_num_tokens is %d, so only the first %d of a tree's %d drafts are verified."
        logger.warning(message, config.max_num_tokens, config.max_num_tokens - 1, drafter.shape.drafts)


def _compile_all(
    config: EngineConfig, target: CausalLMFactory, drafter: Drafter | None, boundaries: tuple[int, ...]
) -> tuple[dict[str, GraphModule], list[PassReport]]:
    context = Context(target.weights, config.weight_dtype(config.quantization), boundaries)
    module, report = compile_model(target, context, "target")
    graphs, packed = {"target": module}, packed_matrices(module)
    if drafter is not None:
        shared = {name: packed[source] for name, source in drafter.borrowed.items() if source in packed}
        for role, part in drafter.parts.items():
            graphs[role], passes = compile_model(part, Context(part.weights, drafter.weight_dtype, shared=shared), role)
            report += passes
    return graphs, report


def _fit_length(config: EngineConfig, wanted: int, pool: PagePool, spare_nodes: int) -> int:
    capacity = max(pool.count * pool.page_size - spare_nodes, 0)
    if capacity >= wanted:
        return wanted
    advice = "raise KvCacheConfig's free_gpu_memory_fraction or max_tokens"
    held = f"{capacity} tokens" + (f" beside {spare_nodes} drafts" if spare_nodes else "")
    if config.max_seq_len is not None or capacity < 2:
        raise InsufficientMemoryError(f"max_seq_len is {wanted}, but the cache holds {held}: lower it, or {advice}")
    logger.warning("The cache holds %s, so that is max_seq_len. For the model's %d, %s.", held, wanted, advice)
    return capacity


def _step(executors: list[Executor], stop: StopFlag) -> Step:
    first, *later = executors

    def step(inputs: StepInputs, threads: int) -> StepOutputs:
        accepted, logprobs, regrets, last = first(*inputs.flat(), threads=threads, stop=stop)
        for propose in later:  # The first half of a step ends with the features, in place of the proposal.
            last = propose(*inputs.flat(), *accepted, last, threads=threads, stop=stop)
        return StepOutputs.of(accepted, logprobs, regrets, last)

    return step


def _engine(
    config: EngineConfig, executors: list[Executor], pool: PagePool, drafter: Drafter | None, vocab_size: int
) -> Engine:
    def phase_seconds() -> Any:
        return functools.reduce(operator.add, (executor.phase_seconds() for executor in executors)).tolist()

    speculation, stop = config.speculative_config, StopFlag()
    scheduler = Scheduler(
        pool,
        drafter,
        max_batch_size=config.max_batch_size,
        max_num_tokens=config.max_num_tokens,
        reuse_prefixes=config.kv_cache_config.enable_block_reuse,
        drafter_pauses=speculation is not None and speculation.follows_load,
    )
    drafting = (
        Coordinator(speculation, drafter, scheduler, vocab_size, StepMeter(phase_seconds)) if speculation else None
    )
    return Engine(_step(executors, stop), stop, scheduler, drafting, overlap=config.async_scheduling)


def build(config: EngineConfig, target: CausalLMFactory, tokenizer: Any, recorded: tuple[int, ...] = ()) -> Compiled:
    """An engine without a drafter gives the states at the `recorded` boundaries to the jobs that ask for them."""
    wanted_length, speculation = config.max_seq_len or target.max_positions, config.speculative_config
    if wanted_length > target.max_positions:
        raise ValueError(f"max_seq_len is {wanted_length}, but {target.name} has only {target.max_positions} positions")
    drafter, is_one_graph = None, True
    if isinstance(speculation, SpeculativeConfig):
        drafter, is_one_graph = load_drafter(speculation, config, target, tokenizer), speculation.eagle3_one_model
        _log_limits(config, speculation, drafter, wanted_length)
    _check_fits(config, target, drafter)
    graphs, report = _compile_all(config, target, drafter, drafter.boundaries if drafter else recorded)

    spare_nodes = drafter.spare_nodes if drafter else 0
    bytes_per_token = sum(cache_bytes_per_token(module, config.cache_dtype) for module in graphs.values())
    pool = size_pool(config, wanted_length + spare_nodes, bytes_per_token)
    max_seq_len = _fit_length(config, wanted_length, pool, spare_nodes)
    paged = Context(target.weights, cache_dtype=config.cache_dtype, page_size=pool.page_size, page_count=pool.count)
    for role, module in graphs.items():
        report += run_passes(CACHE, module, paged, role)
        module.recompile()

    start = time.perf_counter()
    if drafter and not is_one_graph:
        steps = dict(zip(("verify", "propose"), splice_apart(graphs, drafter), strict=True))
    else:
        steps = {"step": splice(graphs, drafter, trees=speculation is not None)}
    report.append(PassReport("step", "splice", len(graphs), time.perf_counter() - start))
    executors = []
    for name, module in steps.items():
        start = time.perf_counter()
        executors.append(Executor(module))
        report.append(PassReport(name, "lower", executors[-1].kernel_calls, time.perf_counter() - start))

    engine = _engine(config, executors, pool, drafter, target.vocab_size)
    return Compiled(engine, executors, graphs | steps, report, max_seq_len)
