"""Builds an engine from its config."""

import dataclasses
import os
import time
from typing import Any, NamedTuple

from torch.fx import GraphModule

from autodeploy.base import progress
from autodeploy.base.ambient import compiling
from autodeploy.base.log import logger
from autodeploy.base.opened_files import whole_load
from autodeploy.compiler.adapter_slots import CompiledSlots
from autodeploy.compiler.capacity import add_caches, check_fits, memory_of_ranks, size_caches
from autodeploy.compiler.graphs import Graphs
from autodeploy.compiler.placement import Placement, place
from autodeploy.compiler.same_checkpoint import check_same_checkpoint
from autodeploy.compiler.spawn import spawn_ranks
from autodeploy.compiler.updates.slots import SlotsOfRanks
from autodeploy.compiler.updates.updater import Updater
from autodeploy.core.adapters import AdapterSlots
from autodeploy.core.config import EngineConfig
from autodeploy.core.interfaces import Drafter
from autodeploy.core.speculative import SpeculativeConfig
from autodeploy.factories.checkpoint import hub
from autodeploy.factories.checkpoint.tokenizer import load_tokenizer
from autodeploy.factories.drafters.loading import load_drafter
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.factories.target.models import open_model
from autodeploy.factories.target.vision import TowerEmbedder, Vision, open_vision
from autodeploy.runtime.adapters.library import AdapterLibrary
from autodeploy.runtime.adapters.pool import AdapterPool
from autodeploy.runtime.cache.manager import KVCacheManager
from autodeploy.runtime.client import EngineClient
from autodeploy.runtime.distributed.group import TensorParallelGroup, join_launched
from autodeploy.runtime.distributed.lockstep import Follower, Leader
from autodeploy.runtime.distributed.runner import TensorParallelRunner
from autodeploy.runtime.engine import Engine
from autodeploy.runtime.image_cache import ImageCache, image_budget
from autodeploy.runtime.input_processor import InputProcessor
from autodeploy.runtime.model_runner import ModelRunner
from autodeploy.runtime.scheduler import Scheduler
from autodeploy.runtime.spec_decode.drafter_scheduler import DrafterScheduler
from autodeploy.runtime.spec_decode.manager import SpecDecodeManager
from autodeploy.text.prompts import PromptEncoder
from autodeploy.transforms.ir.context import AdapterRoom, Context
from autodeploy.transforms.pipeline import PassReport
from autodeploy.transforms.settings import Pipeline
from autodeploy.transforms.step.splice import splice_commit

_ADAPTERS_IN_MEMORY_PER_SLOT = 4


class Compiled(NamedTuple):
    client: EngineClient
    graphs: dict[str, GraphModule]
    report: list[PassReport]
    max_seq_len: int
    max_num_tokens: int


class _Rank(NamedTuple):
    """What one process has built. Only rank 0 has an engine."""

    engine: Engine | None
    lockstep: Leader | Follower | None
    steps: dict[str, GraphModule]
    max_seq_len: int


def _log_limits(config: EngineConfig, speculation: SpeculativeConfig, drafter: Drafter, wanted_length: int) -> None:
    if drafter.max_seq_len < wanted_length:
        logger.warning("Requests go on without its drafts past the drafter's %d positions.", drafter.max_seq_len)
    if not speculation.is_automatic and drafter.shape.drafts >= config.step_rows:
        message = "max_num_tokens is %d, so only the first %d of a tree's %d drafts are verified."
        logger.warning(message, config.step_rows, config.step_rows - 1, drafter.shape.drafts)


def _spec_decode(
    config: EngineConfig, drafter: Drafter | None, kv_cache: KVCacheManager, runner: ModelRunner, vocab_size: int
) -> SpecDecodeManager | None:
    if (speculation := config.speculative_config) is None:
        return None
    may_pause = speculation.follows_load
    drafting = DrafterScheduler(drafter, kv_cache, config.step_rows, may_pause=may_pause) if drafter else None
    return SpecDecodeManager(speculation, drafting, kv_cache, runner, vocab_size)


def _lowered(steps: dict[str, GraphModule], report: list[PassReport], placement: Placement) -> list[Any]:
    executors = []
    for name, module in steps.items():
        start = time.perf_counter()
        executors.append(placement.lower(module))
        report.append(PassReport(name, "lower", executors[-1].kernel_calls, time.perf_counter() - start))
    return executors


def _input_names(module: GraphModule) -> list[str]:
    return [node.name for node in module.graph.find_nodes(op="placeholder")]


def _lead(
    config: EngineConfig, target: CausalLMFactory, graphs: Graphs, placement: Placement, slots: AdapterSlots | None
) -> _Rank:
    drafter, ranks = graphs.drafter, placement.ranks
    wanted_length = config.max_seq_len or target.max_positions
    pools, state_budget, max_seq_len = size_caches(config, wanted_length, graphs, placement)
    page_size = config.kv_cache_config.tokens_per_block
    page_counts = {spec.name: pool.num_pages for spec, pool in pools.items()}
    if ranks:
        ranks.exchange((page_size, page_counts, max_seq_len))
    add_caches(graphs, page_size, page_counts)
    kv_cache = KVCacheManager(
        pools,
        page_size,
        enable_prefix_caching=config.kv_cache_config.enable_block_reuse,
        draft_token_shift=drafter.token_shift if drafter else 0,
        state_budget=state_budget,
    )

    steps = graphs.splice(config.speculative_config, config.logprobs_mode)
    runner = placement.runner(_lowered(steps, graphs.report, placement))
    leader = None
    if ranks:
        module = graphs.models["target"]
        commit_inputs = _input_names(splice_commit(module)) if config.speculative_config else []
        ranks.exchange(None)
        runner = TensorParallelRunner(runner, ranks, _input_names(module), commit_inputs)
        leader = runner.leader
    scheduler = Scheduler(
        kv_cache,
        _spec_decode(config, drafter, kv_cache, runner, target.vocab_size),
        max_batch_size=state_budget.sequences,
        max_num_tokens=config.step_rows,
        rope_switches=graphs.rope_switches,
        adapters=AdapterPool(slots) if slots else None,
    )
    return _Rank(Engine(runner, scheduler, target.vocab_size), leader, steps, max_seq_len)


def _follow(graphs: Graphs, ranks: TensorParallelGroup, placement: Placement) -> _Rank:
    memory_of_ranks(graphs, 1, placement)
    page_size, page_counts, max_seq_len = ranks.exchange(None)[0]
    add_caches(graphs, page_size, page_counts)
    steps = graphs.fused({**graphs.models, "commit": splice_commit(graphs.models["target"])})
    executors = _lowered(steps, graphs.report, placement)
    ranks.exchange(None)
    return _Rank(None, Follower(ranks, *map(placement.for_follower, executors)), steps, max_seq_len)


def open_target(config: EngineConfig) -> CausalLMFactory:
    passed_on: tuple[str, ...] = ("skip_loading_weights", "revision", "trust_remote_code", "max_seq_len")
    passed_on += ("hf_config_path", "hf_overrides", "adapter")
    return open_model(config.model, **{name: getattr(config, name) for name in passed_on})


def open_tokenizer(config: EngineConfig, target: CausalLMFactory) -> Any:
    if config.skip_tokenizer_init:
        return None
    trusted = target.trust_remote_code
    if config.tokenizer is None:
        return target.load_tokenizer()
    if not isinstance(config.tokenizer, str | os.PathLike):
        if not hasattr(config.tokenizer, "apply_chat_template"):
            raise ValueError(
                f"tokenizer must be a Hub id, a folder or a transformers tokenizer; got {config.tokenizer!r}"
            )
        return config.tokenizer
    folder = hub.resolve(config.tokenizer, revision=None, weights=False, code=trusted)
    if folder.is_file():
        tokenizer = open_model(folder).load_tokenizer()
    else:
        tokenizer = load_tokenizer(folder, str(config.tokenizer), trust_remote_code=trusted)
    if tokenizer is None:
        raise FileNotFoundError(f"tokenizer={config.tokenizer!r} holds no tokenizer files")
    return tokenizer


def _explain_dense_length(config: EngineConfig, target: CausalLMFactory) -> None:
    reason = (
        f"{target.name} has sparse attention, which is dense up to {target.max_positions} tokens. Past those it picks "
        "the tokens that it attends to, which is not supported"
    )
    if config.max_seq_len is None:
        logger.warning("%s, so that is max_seq_len.", reason)
    elif config.max_seq_len > target.max_positions:
        raise ValueError(f"max_seq_len is {config.max_seq_len}, but {reason}")


def open_drafter(config: EngineConfig, target: CausalLMFactory, tokenizer: Any) -> Drafter | None:
    wanted_length = config.max_seq_len or target.max_positions
    speculation = config.speculative_config
    if target.is_capped_for_sparsity:
        _explain_dense_length(config, target)
    if wanted_length > target.max_positions:
        raise ValueError(f"max_seq_len is {wanted_length}, but {target.name} has only {target.max_positions} positions")
    if not isinstance(speculation, SpeculativeConfig):
        return None
    drafter = load_drafter(speculation, config, target, tokenizer)
    _log_limits(config, speculation, drafter, wanted_length)
    return drafter


@compiling()
def build(
    config: EngineConfig,
    target: CausalLMFactory,
    tokenizer: Any,
    recorded: tuple[int, ...] = (),
    ranks: TensorParallelGroup | None = None,
) -> Compiled:
    """Compiles, loads and starts an engine.

    One without a drafter gives the hidden states of the `recorded` layers to the requests that ask for them.
    """
    target.opened.check()  # It may have been opened long ago.
    config = config.for_checkpoint(target.stored_dtype, target.has_fp8_weights)
    eos_ids = target.stop_ids(tokenizer)
    pipeline = Pipeline(config.transforms)
    drafter = open_drafter(config, target, tokenizer)
    aux_hidden_layers = drafter.aux_hidden_layers if drafter else recorded
    if config.world_size > 1 and ranks is None:
        _ = target.weights  # A bad checkpoint is refused before any process is started.
        ranks = join_launched(config.world_size) or spawn_ranks(config, target, aux_hidden_layers)
    is_follower = bool(ranks and ranks.rank)
    try:
        drafter = None if is_follower else drafter
        with progress.only_if(not is_follower), (placement := place(config, ranks)).building():
            if ranks:
                check_same_checkpoint(target, ranks)
            check_fits(config, target, drafter, placement)
            rounding = config.weight_format(config.quantization)
            may_verify = config.speculative_config is not None or is_follower  # Rank 0 alone is told.
            context = Context(
                target.weights,
                rounding,
                aux_hidden_layers,
                cache_format=config.cache_format,
                max_batch_size=config.max_batch_size,
                max_draft_rows=config.step_rows if may_verify else 1,
                adapter_room=AdapterRoom(config.max_loras, config.max_lora_rank) if config.enable_lora else None,
                keeps_float32=config.dtype == "float32",
                ranks=ranks,
                gpu=placement.gpu,
            )
            with whole_load():  # Each rank checks its files before any can start.
                graphs = Graphs(target, drafter, context, pipeline)
                vision = None if tokenizer is None else open_vision(target)  # Images come only in a chat.
                embedder = TowerEmbedder(target, vision) if isinstance(vision, Vision) and not is_follower else None
                own_slots = CompiledSlots(target, graphs.models["target"]) if config.enable_lora else None
                updater = Updater(config, target, graphs, embedder, placement, own_slots)
                slots = SlotsOfRanks(own_slots, placement) if own_slots else None
            if config.max_num_tokens is None:
                config = dataclasses.replace(config, max_num_tokens=placement.choose_step_rows(graphs))
                graphs.size_drafts(config.step_rows if may_verify else 1)
            if ranks and is_follower:
                rank = _follow(graphs, ranks, placement)
            else:
                rank = _lead(config, target, graphs, placement, slots)
    except BaseException:
        if ranks:
            ranks.close()
        raise
    encoder = PromptEncoder(tokenizer, target.vocab_size, rank.max_seq_len, vision)
    inputs = InputProcessor(encoder, eos_ids, config.speculative_config)
    if embedder and rank.engine:
        inputs.image_cache = ImageCache(embedder, image_budget(rank.engine.kv_cache, rank.max_seq_len, embedder))
    if slots:  # Launched ranks check each request alike.
        inputs.adapters = AdapterLibrary(slots, capacity=_ADAPTERS_IN_MEMORY_PER_SLOT * slots.num_slots)
    client = EngineClient(rank.engine, inputs, overlap=config.async_scheduling, lockstep=rank.lockstep, memory=updater)
    return Compiled(client, graphs.models | rank.steps, graphs.report, rank.max_seq_len, config.step_rows)
