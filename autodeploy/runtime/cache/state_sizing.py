"""Sets memory aside for recurrent states, before the KV cache takes the rest."""

from collections.abc import Sequence

from autodeploy.base.errors import InsufficientMemoryError
from autodeploy.base.log import logger
from autodeploy.core.config import EngineConfig
from autodeploy.core.kv_cache_spec import StateSpec
from autodeploy.runtime.cache.pool import PagePool
from autodeploy.runtime.cache.sizing import RankMemory
from autodeploy.runtime.cache.state_group import StateBudget

_SHARE_BESIDE_ATTENTION = 0.5
_FEWEST_CHECKPOINTS = 16


def _bytes(rank: RankMemory, num_slots: int) -> int:
    return sum(num_slots * spec.bytes_per_state + spec.draft_bytes for spec in rank.states)


def _affordable_slots(rank: RankMemory, fraction: float) -> int:
    room = rank.free_bytes * fraction * (_SHARE_BESIDE_ATTENTION if rank.attention else 1)
    return max(int(room - _bytes(rank, 0)) // sum(spec.bytes_per_state for spec in rank.states), 0)


def budget_states(config: EngineConfig, ranks: Sequence[RankMemory]) -> StateBudget:
    """If memory is short, checkpoints get up to a quarter of the slots, and fewer sequences run at once."""
    cache = config.kv_cache_config
    limits = [_affordable_slots(rank, cache.free_gpu_memory_fraction) for rank in ranks if rank.states]
    if not limits:
        return StateBudget(config.max_batch_size)
    affordable = min(limits)
    checkpoints = cache.max_state_checkpoints if cache.enable_block_reuse else 0
    if checkpoints is None:
        left_over = max(affordable - config.max_batch_size, affordable // 4)
        checkpoints = min(max(config.max_batch_size, _FEWEST_CHECKPOINTS), left_over)
    sequences = min(config.max_batch_size, affordable - checkpoints)
    state_bytes = sum(spec.bytes_per_state for spec in ranks[0].states)
    if sequences < 1:
        raise InsufficientMemoryError(
            f"There is room for {affordable} recurrent states of {state_bytes:,} bytes, and one request with "
            f"{checkpoints} checkpoints needs {checkpoints + 1}. Raise KvCacheConfig's free_gpu_memory_fraction, or "
            "lower its max_state_checkpoints, or max_num_tokens"
        )
    if sequences < config.max_batch_size:
        message = "A recurrent state takes %.1f MB, so %d requests run at once, and not max_batch_size's %d."
        logger.warning(message, state_bytes / 1e6, sequences, config.max_batch_size)
    return StateBudget(sequences, checkpoints)


def state_pools(rank: RankMemory, budget: StateBudget) -> dict[StateSpec, PagePool]:
    return {spec: PagePool(sum(budget), max_idle=budget.checkpoints) for spec in rank.states}


def left_for_attention(rank: RankMemory, budget: StateBudget, fraction: float) -> RankMemory:
    """`fraction` is the share of the free bytes that all caches may take."""
    taken = _bytes(rank, sum(budget))
    return rank._replace(free_bytes=max(rank.free_bytes - int(taken / fraction), 0)) if taken else rank
