"""Fits weights, cache and context into the memory that there is, or says which setting to change."""

import math

from autodeploy.compiler.graphs import Graphs
from autodeploy.compiler.placement import Placement
from autodeploy.core.config import EngineConfig
from autodeploy.core.errors import InsufficientMemoryError
from autodeploy.core.interfaces import Drafter
from autodeploy.core.progress import logger
from autodeploy.factories.causal_lm import CausalLMFactory
from autodeploy.runtime.gpu.step import explaining_memory
from autodeploy.runtime.pages import PagePool, size_pool
from autodeploy.runtime.ranks import Ranks
from autodeploy.transforms.insert_paged_attention import cache_bytes_per_token


def check_fits(config: EngineConfig, target: CausalLMFactory, drafter: Drafter | None, share: float, free: int) -> None:
    """`share` is how much of the target the device holds."""
    needed = share * target.weight_bytes(config.weight_dtype(config.quantization))
    needed += drafter.weight_bytes if drafter else 0
    if needed > free:
        speculation = config.speculative_config
        names = f"{target.name} and {speculation.name}" if drafter and speculation else target.name
        memory = "memory" if config.device == "cpu" else "GPU memory"
        raise InsufficientMemoryError(
            f"The weights of {names} need {needed / 1e9:.1f} GB of {memory}, and {free / 1e9:.1f} GB is free. "
            "Choose a smaller model, or pass quantization='int8'."
        )


def agree_on_pool(
    config: EngineConfig, graphs: Graphs, tokens: int, ranks: Ranks | None, placement: Placement
) -> PagePool:
    """Every rank has the same pages, so the one with the least room sets their number."""
    bytes_per_token = sum(cache_bytes_per_token(module, config.cache_dtype) for module in graphs.models.values())
    free = max(placement.cache_room(graphs, tokens), 1)
    if ranks:
        bytes_per_token = math.ceil(max(ranks.exchange(bytes_per_token * placement.sharers / free)) * free)
    return size_pool(config, tokens, bytes_per_token, free)


def fit_length(config: EngineConfig, wanted: int, pool: PagePool, spare_nodes: int) -> int:
    capacity = max(pool.count * pool.page_size - spare_nodes, 0)
    if capacity >= wanted:
        return wanted
    advice = "raise KvCacheConfig's free_gpu_memory_fraction or max_tokens"
    held = f"{capacity} tokens" + (f" beside {spare_nodes} drafts" if spare_nodes else "")
    if config.max_seq_len is not None or capacity < 2:
        raise InsufficientMemoryError(f"max_seq_len is {wanted}, but the cache holds {held}: lower it, or {advice}")
    logger.warning("The cache holds %s, so that is max_seq_len. For the model's %d, %s.", held, wanted, advice)
    return capacity


def add_caches(graphs: Graphs, page_size: int, page_count: int) -> None:
    with explaining_memory("for the cache", "Lower KvCacheConfig's free_gpu_memory_fraction or max_tokens"):
        graphs.add_caches(page_size, page_count)
