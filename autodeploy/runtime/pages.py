"""Hands out cache pages. One page number serves every layer of the target and of the drafter."""

import heapq

from autodeploy.core.config import EngineConfig
from autodeploy.core.errors import InsufficientMemoryError
from autodeploy.core.memory import free_bytes


class PagePool:
    """Gives out the lowest free pages, so that the cache's memory is touched only as far as it is needed."""

    def __init__(self, count: int, page_size: int) -> None:
        self.count, self.page_size = count, page_size
        self._never_used = 0
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self.count - self._never_used + len(self._returned)

    def take(self, tokens: int) -> list[int] | None:
        """Pages for that many tokens, or `None` if there are too few."""
        needed = -(-tokens // self.page_size)
        if needed > self.free:
            return None
        pages = [heapq.heappop(self._returned) for _ in range(min(needed, len(self._returned)))]
        fresh = range(self._never_used, self._never_used + needed - len(pages))
        self._never_used += len(fresh)
        return [*pages, *fresh]

    def give_back(self, pages: list[int]) -> None:
        for page in pages:
            heapq.heappush(self._returned, page)


def size_pool(config: EngineConfig, tokens_per_request: int, bytes_per_token: int) -> PagePool:
    """The largest pool within the cache's limits that a full batch could use."""
    cache = config.kv_cache_config
    page_size = cache.tokens_per_block
    affordable = int(free_bytes() * cache.free_gpu_memory_fraction) // (bytes_per_token * page_size)
    if not affordable:
        raise InsufficientMemoryError(
            f"free_gpu_memory_fraction={cache.free_gpu_memory_fraction} of the free memory does not hold one cache "
            f"page of {bytes_per_token * page_size:,} bytes: raise it, or lower tokens_per_block"
        )
    useful = config.max_batch_size * -(-tokens_per_request // page_size)
    allowed = -(-cache.max_tokens // page_size) if cache.max_tokens else useful
    return PagePool(min(affordable, useful, allowed), page_size)
