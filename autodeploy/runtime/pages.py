"""Hands out cache pages. One page number serves every layer of the target and of the drafter."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Hashable

from autodeploy.core.config import EngineConfig
from autodeploy.core.errors import InsufficientMemoryError


class PagePool:
    """Gives out the lowest free pages, so that the cache's memory is touched only as far as it is needed.

    A page that has been given a key can be shared, and keeps its contents while nobody holds it. Such idle pages count
    as free. They are overwritten, longest idle first, when no other is left or there are more than `max_idle`.
    """

    def __init__(self, count: int, page_size: int, max_idle: int | None = None) -> None:
        self.count, self.page_size, self._max_idle = count, page_size, count if max_idle is None else max_idle
        self._never_used = 0
        self._returned: list[int] = []
        self._holders: Counter[int] = Counter()
        self._pages: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        return self.count - self._never_used + len(self._returned) + len(self._idle)

    def take(self, tokens: int) -> list[int] | None:
        """Pages for that many tokens, or `None` if there are too few."""
        needed = -(-tokens // self.page_size)
        if needed > self.free:
            return None
        pages = [self._blank() for _ in range(needed)]
        self._holders.update(pages)
        return pages

    def give_back(self, pages: list[int]) -> None:
        for page in reversed(pages):  # A sequence's last pages are the first to go.
            self._holders[page] -= 1
            if not self._holders[page]:
                if page in self._keys:
                    self._idle[page] = None
                else:
                    heapq.heappush(self._returned, page)

    def offer(self, key: Hashable, page: int) -> None:
        """Makes a full page available under `key`, in place of any key that it had, unless another is."""
        if key not in self._pages:
            self._pages.pop(self._keys.get(page), None)
            self._pages[key], self._keys[page] = page, key

    def share(self, key: Hashable) -> int | None:
        """Holds the page with that key, if there is one."""
        if (page := self._pages.get(key)) is not None:
            self._holders[page] += 1
            self._idle.pop(page, None)
        return page

    def _blank(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        if self._never_used < self.count and len(self._idle) <= self._max_idle:
            self._never_used += 1
            return self._never_used - 1
        page, _ = self._idle.popitem(last=False)
        del self._pages[self._keys.pop(page)]
        return page


def size_pool(config: EngineConfig, tokens_per_request: int, bytes_per_token: int, free: int) -> PagePool:
    """The largest pool within the cache's limits that a full batch, and some idle prefixes, could use."""
    cache = config.kv_cache_config
    page_size = cache.tokens_per_block
    affordable = int(free * cache.free_gpu_memory_fraction) // (bytes_per_token * page_size)
    if not affordable:
        raise InsufficientMemoryError(
            f"free_gpu_memory_fraction={cache.free_gpu_memory_fraction} of the free memory does not hold one cache "
            f"page of {bytes_per_token * page_size:,} bytes: raise it, or lower tokens_per_block"
        )
    per_request = -(-tokens_per_request // page_size)
    if cache.max_tokens:
        return PagePool(min(affordable, -(-cache.max_tokens // page_size)), page_size)
    # Without a stated size, old prefixes must not creep over most of the machine's memory.
    count = min(affordable, (config.max_batch_size + 4 * cache.enable_block_reuse) * per_request)
    return PagePool(count, page_size, max(count // 4, 2 * per_request) if config.device == "cpu" else None)
