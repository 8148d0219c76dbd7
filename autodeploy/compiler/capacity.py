"""Fits weights, KV cache and context into the memory that there is, or says which setting to change."""

import errno
from collections.abc import Mapping

from autodeploy.base.errors import InsufficientMemoryError
from autodeploy.base.log import logger
from autodeploy.compiler.graphs import Graphs
from autodeploy.compiler.placement import Placement
from autodeploy.core.config import EngineConfig
from autodeploy.core.interfaces import Drafter
from autodeploy.core.kv_cache_spec import CacheSpec
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.runtime.cache.pool import PagePool
from autodeploy.runtime.cache.sizing import CacheSizer, RankMemory
from autodeploy.runtime.cache.state_group import StateBudget
from autodeploy.runtime.cache.state_sizing import budget_states, left_for_attention, state_pools
from autodeploy.runtime.gpu.runner import explaining_memory
from autodeploy.transforms.adapters.tables import adapter_tables


def check_fits(config: EngineConfig, target: CausalLMFactory, drafter: Drafter | None, placement: Placement) -> None:
    """Raises unless the weights fit in the device's free memory."""
    free = placement.free_bytes()
    share = placement.sharers / (placement.ranks.size if placement.ranks else 1)  # How much of the target it holds.
    needed = share * target.weight_bytes(config.weight_format(config.quantization))
    needed += drafter.weight_bytes if drafter else 0
    if needed > free:
        speculation = config.speculative_config
        names = f"{target.name} and {speculation.name}" if drafter and speculation else target.name
        memory = "memory" if config.device == "cpu" else "GPU memory"
        raise InsufficientMemoryError(
            f"The weights of {names} need {needed / 1e9:.1f} GB of {memory}, and {free / 1e9:.1f} GB is free. "
            "Choose a smaller or a quantised model, or pass quantization='int8', 'fp8' or 'int4'."
        )


def memory_of_ranks(graphs: Graphs, num_slots: int, placement: Placement) -> list[RankMemory]:
    """What each rank caches, and has room for. The one with the least room sets the number of pages for all."""
    room = placement.cache_room(graphs, num_slots) // placement.sharers
    if not placement.gpu and (tables := adapter_tables(graphs.models["target"])) and not any(tables.held):
        room = max(room - tables.nbytes, 0)  # On a host, they count as free until they are written.
    memory = RankMemory(graphs.kv_cache_specs, room)
    return placement.ranks.exchange(memory) if placement.ranks else [memory]


def size_caches(
    config: EngineConfig, wanted_length: int, graphs: Graphs, placement: Placement
) -> tuple[dict[CacheSpec, PagePool], StateBudget, int]:
    """Each group's pool, what the slots of states are for, and `max_seq_len`."""
    drafter = graphs.drafter
    spare_nodes = drafter.spare_nodes if drafter else 0
    memory = memory_of_ranks(graphs, wanted_length + spare_nodes, placement)
    budget = budget_states(config, memory)
    sizer = CacheSizer(config, wanted_length + spare_nodes, drafter.num_lookahead_slots if drafter else 0)
    fraction = config.kv_cache_config.free_gpu_memory_fraction
    paged = sizer.pools([left_for_attention(rank, budget, fraction) for rank in memory])
    max_seq_len = _fit_length(config, wanted_length, sizer.max_slots(paged), spare_nodes)
    pools = dict([*paged.items(), *state_pools(memory[0], budget).items()])
    # The step takes its tables in the order of the specs.
    return {spec: pools[spec] for spec in memory[0].specs}, budget, max_seq_len


def _fit_length(config: EngineConfig, wanted: int, max_slots: int, spare_nodes: int) -> int:
    capacity = max(max_slots - spare_nodes, 0)
    if capacity >= wanted:
        return wanted
    advice = "raise KvCacheConfig's free_gpu_memory_fraction or max_tokens"
    held = f"{capacity} tokens" + (f" beside {spare_nodes} drafts" if spare_nodes else "")
    if config.max_seq_len is not None or capacity < 2:
        raise InsufficientMemoryError(f"max_seq_len is {wanted}, but the KV cache holds {held}: lower it, or {advice}")
    logger.warning("The KV cache holds %s, so that is max_seq_len. For the model's %d, %s.", held, wanted, advice)
    return capacity


def add_caches(graphs: Graphs, page_size: int, page_counts: Mapping[str, int]) -> None:
    advice = "Lower KvCacheConfig's free_gpu_memory_fraction or max_tokens"
    with explaining_memory("for the KV cache", advice):
        try:
            graphs.add_caches(page_size, page_counts)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            raise InsufficientMemoryError(f"The system has no room to map the KV cache. {advice}.") from error
