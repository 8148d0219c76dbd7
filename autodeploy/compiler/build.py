"""Builds an engine from its config."""

import time
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch.fx import GraphModule

from autodeploy.compiler.capacity import add_caches, agree_on_pool, check_fits, fit_length
from autodeploy.compiler.graphs import Graphs
from autodeploy.compiler.placement import Placement, Stepper, place
from autodeploy.compiler.spawn import spawn_ranks
from autodeploy.core.config import EngineConfig
from autodeploy.core.interfaces import Drafter
from autodeploy.core.progress import logger
from autodeploy.core.speculative import SpeculativeConfig
from autodeploy.factories.causal_lm import CausalLMFactory
from autodeploy.factories.drafters import load_drafter
from autodeploy.kernels.native import StopFlag
from autodeploy.runtime.drafting.coordinator import Coordinator
from autodeploy.runtime.engine import Engine, Step
from autodeploy.runtime.lockstep import Follower, Leader
from autodeploy.runtime.pages import PagePool
from autodeploy.runtime.ranks import Ranks, join_launched
from autodeploy.runtime.scheduler import Scheduler
from autodeploy.transforms.context import Context
from autodeploy.transforms.pipeline import PassReport
from autodeploy.transforms.settings import Pipeline
from autodeploy.transforms.splice import splice_commit

T = TypeVar("T")


@dataclass(frozen=True)
class Compiled:
    engine: Engine
    executors: list[Any]
    step: Step  # Before padding and ranks are put around it.
    graphs: dict[str, GraphModule]
    report: list[PassReport]
    max_seq_len: int
    lockstep: Leader | Follower | None = None

    @property
    def follows(self) -> bool:
        return isinstance(self.lockstep, Follower)

    def together(self, question: Any, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 alone. The ranks that run the same program must ask the same, and get its result."""
        return self.lockstep.together(question, work) if self.lockstep else work()

    def kernel_seconds(self) -> Any:
        """The time spent in each kind of kernel so far, as a `Counter`."""
        return sum((Counter(executor.kernel_seconds()) for executor in self.executors), Counter())


def _log_limits(config: EngineConfig, speculation: SpeculativeConfig, drafter: Drafter, wanted_length: int) -> None:
    if drafter.max_seq_len < wanted_length:
        logger.warning("Requests go on without its drafts past the drafter's %d positions.", drafter.max_seq_len)
    if not speculation.is_automatic and drafter.shape.drafts >= config.max_num_tokens:
        message = "max_num_tokens is %d, so only the first %d of a tree's %d drafts are verified."
        logger.warning(message, config.max_num_tokens, config.max_num_tokens - 1, drafter.shape.drafts)


def _engine(
    config: EngineConfig, stepper: Stepper, stop: StopFlag, pool: PagePool, drafter: Drafter | None, vocab_size: int
) -> Engine:
    speculation = config.speculative_config
    scheduler = Scheduler(
        pool,
        drafter,
        max_batch_size=config.max_batch_size,
        max_num_tokens=config.max_num_tokens,
        reuse_prefixes=config.kv_cache_config.enable_block_reuse,
        drafter_pauses=speculation is not None and speculation.follows_load,
        headroom=stepper.headroom,
    )
    drafting = Coordinator(speculation, drafter, scheduler, vocab_size, stepper.meter) if speculation else None
    return Engine(stepper.outer(stepper.step), stop, scheduler, drafting, overlap=config.async_scheduling)


def _lowered(steps: dict[str, GraphModule], report: list[PassReport], placement: Placement) -> list[Any]:
    executors = []
    for name, module in steps.items():
        start = time.perf_counter()
        executors.append(placement.lower(module))
        report.append(PassReport(name, "lower", executors[-1].kernel_calls, time.perf_counter() - start))
    return executors


def _lead(
    config: EngineConfig,
    target: CausalLMFactory,
    drafter: Drafter | None,
    graphs: Graphs,
    ranks: Ranks | None,
    placement: Placement,
) -> Compiled:
    wanted_length, spare_nodes = config.max_seq_len or target.max_positions, drafter.spare_nodes if drafter else 0
    pool = agree_on_pool(config, graphs, wanted_length + spare_nodes, ranks, placement)
    max_seq_len = fit_length(config, wanted_length, pool, spare_nodes)
    if ranks:
        ranks.exchange((pool.page_size, pool.count, max_seq_len))
    add_caches(graphs, pool.page_size, pool.count)
    steps, stop = graphs.splice(config.speculative_config), StopFlag()
    executors, leader = _lowered(steps, graphs.report, placement), None
    stepper = placement.stepper(executors, drafter, None if ranks else stop)
    engine = _engine(config, stepper, stop, pool, drafter, target.vocab_size)
    if ranks:
        ranks.exchange(None)
        leader = Leader(ranks, stepper.step, commits=config.speculative_config is not None, graph_key=stepper.graph_key)
        engine.step, engine.on_shutdown = stepper.outer(leader.step), weakref.finalize(engine, leader.close)
        engine.check_ranks = ranks.check
    return Compiled(engine, executors, stepper.step, graphs.models | steps, graphs.report, max_seq_len, leader)


def _follow(
    config: EngineConfig, target: CausalLMFactory, graphs: Graphs, ranks: Ranks, placement: Placement
) -> Compiled:
    """Its engine is never given a request."""
    agree_on_pool(config, graphs, 1, ranks, placement)
    page_size, page_count, max_seq_len = ranks.exchange(None)[0]
    add_caches(graphs, page_size, page_count)
    steps = {**graphs.models, "commit": splice_commit(graphs.models["target"])}
    executors = _lowered(steps, graphs.report, placement)
    ranks.exchange(None)
    stepper, plain = placement.stepper(executors, None, None), replace(config, speculative_config=None)
    engine = _engine(plain, stepper, StopFlag(), PagePool(0, page_size), None, target.vocab_size)
    follower = Follower(ranks, *map(placement.mirror, executors))
    engine.on_shutdown = follower.close
    return Compiled(engine, executors, stepper.step, steps, graphs.report, max_seq_len, follower)


def open_target(config: EngineConfig) -> CausalLMFactory:
    passed_on = ("skip_loading_weights", "revision", "trust_remote_code", "max_seq_len")
    return CausalLMFactory(config.model, **{name: getattr(config, name) for name in passed_on})


def open_drafter(config: EngineConfig, target: CausalLMFactory, tokenizer: Any) -> Drafter | None:
    wanted_length, speculation = config.max_seq_len or target.max_positions, config.speculative_config
    if wanted_length > target.max_positions:
        raise ValueError(f"max_seq_len is {wanted_length}, but {target.name} has only {target.max_positions} positions")
    if not isinstance(speculation, SpeculativeConfig):
        return None
    drafter = load_drafter(speculation, config, target, tokenizer)
    _log_limits(config, speculation, drafter, wanted_length)
    return drafter


def build(
    config: EngineConfig,
    target: CausalLMFactory,
    tokenizer: Any,
    recorded: tuple[int, ...] = (),
    ranks: Ranks | None = None,
) -> Compiled:
    """An engine without a drafter gives the hidden states of the `recorded` layers to requests that ask."""
    config = config.for_checkpoint(target.stored_dtype)
    pipeline, drafter = Pipeline(config.transforms), open_drafter(config, target, tokenizer)
    aux_hidden_layers = drafter.aux_hidden_layers if drafter else recorded
    if config.world_size > 1 and ranks is None:
        _ = target.weights  # A bad checkpoint is refused before any process is started.
        ranks = join_launched(config.world_size) or spawn_ranks(config, target, aux_hidden_layers)
    try:
        drafter = None if ranks and ranks.rank else drafter
        placement = place(config, ranks)
        with placement.building():
            check_fits(
                config, target, drafter, placement.sharers / (ranks.size if ranks else 1), placement.free_bytes()
            )
            rounding = config.weight_dtype(config.quantization)
            context = Context(
                target.weights,
                rounding,
                aux_hidden_layers,
                cache_dtype=config.cache_dtype,
                ranks=ranks,
                gpu=placement.gpu,
            )
            graphs = Graphs(target, drafter, context, pipeline)
            if ranks and ranks.rank:
                return _follow(config, target, graphs, ranks, placement)
            return _lead(config, target, drafter, graphs, ranks, placement)
    except BaseException:
        if ranks:
            ranks.close()
        raise
