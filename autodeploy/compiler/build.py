"""Builds an engine from its config."""

import dataclasses
import time
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from autodeploy.compiler.check import check_against_eager, probe_sequences
from autodeploy.compiler.graph_cache import load_graph, store_graph
from autodeploy.core import disk_cache
from autodeploy.core.config import EngineConfig
from autodeploy.core.errors import AutodeployWarning, InsufficientMemoryError, UnsupportedModelError
from autodeploy.core.memory import free_bytes
from autodeploy.core.progress import logger
from autodeploy.core.step import StepInputs, StepOutputs
from autodeploy.factories.causal_lm import CausalLMFactory
from autodeploy.factories.drafters.draft_model import DraftModel
from autodeploy.runtime.engine import Engine
from autodeploy.runtime.executor import Executor
from autodeploy.runtime.pages import PagePool, size_pool
from autodeploy.runtime.scheduler import Scheduler
from autodeploy.transforms.context import Context
from autodeploy.transforms.insert_paged_attention import cache_bytes_per_token
from autodeploy.transforms.isolate_fallbacks import fallback_ops
from autodeploy.transforms.pipeline import CACHE, STRUCTURE, WEIGHTS, PassReport, run_passes
from autodeploy.transforms.splice import splice


@dataclass(frozen=True)
class Compiled:
    engine: Engine
    executor: Executor
    graphs: dict[str, GraphModule]
    report: list[PassReport]
    max_seq_len: int


def _structure(factory: CausalLMFactory, context: Context, role: str) -> tuple[GraphModule, list[PassReport]]:
    key = factory.structure_key()
    if cached := load_graph(key, role):
        return cached
    logger.info("Compiling %s", factory.name)
    start = time.perf_counter()
    module = factory.export()
    report = [PassReport(role, "export", len(module.graph.nodes), time.perf_counter() - start)]
    try:
        report += run_passes(STRUCTURE, module, context, role)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{factory.name} cannot be compiled: {error}") from error
    store_graph(key, module, report)
    return module, report


def compile_model(factory: CausalLMFactory, context: Context, role: str) -> tuple[GraphModule, list[PassReport]]:
    """A checked graph with its weights, but as yet no cache."""
    module, report = _structure(factory, context, role)
    check_key = ["checked", factory.structure_key(), factory.weights_key(), str(context.weight_dtype)]
    sequences = probe_sequences(factory.vocab_size, factory.max_positions)
    expected = None
    if disk_cache.read(check_key) is None:
        logger.info("Running %s in transformers, to check against", factory.name)
        expected = factory.eager_logits(sequences)  # Before loading, so that the two never share the memory.
    logger.info("Loading %s", factory.name)
    report += run_passes(WEIGHTS, module, context, role)
    if expected is not None:
        check_against_eager(factory.name, module, context, sequences, expected)
        disk_cache.write(check_key, b"")
    if slow := fallback_ops(module):
        message = f"{factory.name} uses ops that have no native kernel, and run slowly row by row: {', '.join(slow)}"
        warnings.warn(message, AutodeployWarning, stacklevel=5)
    return module, report


def _check_fits(models: dict[str, tuple[CausalLMFactory, torch.dtype | None]]) -> None:
    needed, free = sum(factory.weight_bytes(dtype) for factory, dtype in models.values()), free_bytes()
    if needed > free:
        names = " and ".join(factory.name for factory, _ in models.values())
        raise InsufficientMemoryError(
            f"The weights of {names} need {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free. "
            "Choose a smaller model, or pass quantization='int8'."
        )


def _fit_length(config: EngineConfig, wanted: int, pool: PagePool, spare_nodes: int) -> int:
    capacity = pool.count * pool.page_size - spare_nodes
    if capacity >= wanted:
        return wanted
    advice = "raise KvCacheConfig's free_gpu_memory_fraction or max_tokens"
    if config.max_seq_len is not None or capacity < 2:
        raise InsufficientMemoryError(
            f"max_seq_len is {wanted}, but the cache holds {capacity} tokens: lower it, or {advice}"
        )
    logger.warning(
        "The cache holds %d tokens, so that is max_seq_len. For the model's %d, %s.", capacity, wanted, advice
    )
    return capacity


def build(config: EngineConfig, target: CausalLMFactory, tokenizer: Any) -> Compiled:
    wanted_length = config.max_seq_len or target.max_positions
    if wanted_length > target.max_positions:
        raise ValueError(f"max_seq_len is {wanted_length}, but {target.name} has only {target.max_positions} positions")
    models = {"target": (target, config.weight_dtype(config.quantization))}
    drafter = None
    if config.speculative_config is not None:
        drafter = DraftModel(config.speculative_config, config, target, tokenizer)
        models["draft"] = drafter.factory, drafter.weight_dtype
        if drafter.max_seq_len < wanted_length:
            logger.warning("Requests go on without drafts past the drafter's %d positions.", drafter.max_seq_len)
    _check_fits(models)
    contexts = {role: Context(factory.weights, dtype) for role, (factory, dtype) in models.items()}

    graphs, report = {}, []
    for role, (factory, _) in models.items():
        graphs[role], passes = compile_model(factory, contexts[role], role)
        report += passes

    spare_nodes = drafter.spare_nodes if drafter else 0
    bytes_per_token = sum(cache_bytes_per_token(module, config.cache_dtype) for module in graphs.values())
    pool = size_pool(config, wanted_length + spare_nodes, bytes_per_token)
    max_seq_len = _fit_length(config, wanted_length, pool, spare_nodes)
    for role, module in graphs.items():
        paged = dataclasses.replace(
            contexts[role], cache_dtype=config.cache_dtype, page_size=pool.page_size, page_count=pool.count
        )
        report += run_passes(CACHE, module, paged, role)
        module.recompile()

    start = time.perf_counter()
    graphs["step"] = splice(graphs["target"], drafter, graphs.get("draft"))
    spliced = time.perf_counter()
    executor = Executor(graphs["step"])
    report.append(PassReport("step", "splice", len(models), spliced - start))
    report.append(PassReport("step", "lower", executor.kernel_calls, time.perf_counter() - spliced))

    def step(inputs: StepInputs, threads: int) -> StepOutputs:
        return StepOutputs.of(*executor(*inputs.target, *inputs[1:], threads=threads))

    limits = {"max_batch_size": config.max_batch_size, "max_num_tokens": config.max_num_tokens}
    engine = Engine(step, Scheduler(pool, spare_nodes=spare_nodes, **limits), drafter)
    return Compiled(engine, executor, graphs, report, max_seq_len)
