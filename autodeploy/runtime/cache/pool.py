"""A pool of KV cache pages, with reference counts and the index of the prefix cache."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable


class PagePool:
    """The pages of one group of layers. The lowest free ones go out first, so that unused memory is never touched.

    A page that has been cached under a key can be shared, and keeps its contents while nobody holds it. Such idle pages
    count as free. They are evicted, least recently used first, when no other is left or there are over `max_idle`.
    """

    def __init__(self, num_pages: int, max_idle: int | None = None) -> None:
        self.num_pages = num_pages
        self.num_touched = 0  # Pages from this one on have never been used.
        self._max_idle = num_pages if max_idle is None else max_idle
        self._blank: list[int] = []  # A heap.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._ref_counts: Counter[int] = Counter()
        self._page_by_key: dict[Hashable, int] = {}
        self._key_by_page: dict[int, Hashable] = {}

    @property
    def num_held(self) -> int:
        return len(self._ref_counts)

    @property
    def num_free(self) -> int:
        return self.num_pages - self.num_held

    def allocate(self, count: int) -> list[int]:
        """Holds that many pages, which must be free."""
        pages = [self._next_free() for _ in range(count)]
        for page in pages:
            self._ref_counts[page] = 1
        return pages

    def free(self, pages: Iterable[int]) -> None:
        """Lets go of pages. Of those that are cached, the first given is the first to be evicted."""
        for page in pages:
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            del self._ref_counts[page]
            if page in self._key_by_page:
                self._idle[page] = None
            else:
                heapq.heappush(self._blank, page)

    def cache_page(self, key: Hashable, page: int) -> None:
        """Makes a full page available under `key`, unless another already is."""
        if key not in self._page_by_key:
            self._page_by_key[key] = page
            self._key_by_page[page] = key

    def is_cached(self, key: Hashable) -> bool:
        return key in self._page_by_key

    def share(self, key: Hashable) -> int:
        """Holds the page that is cached under `key`."""
        page = self._page_by_key[key]
        self._ref_counts[page] += 1
        self._idle.pop(page, None)
        return page

    def evict(self, key: Hashable) -> None:
        """Blanks the page that is cached under `key`, if there is one and nobody holds it."""
        if (page := self._page_by_key.get(key, -1)) in self._idle:
            del self._idle[page], self._page_by_key[key], self._key_by_page[page]
            heapq.heappush(self._blank, page)

    def evict_all(self) -> None:
        for page in list(self._idle):
            self.evict(self._key_by_page[page])

    def check_integrity(self, held: Counter[int], writable: Iterable[int]) -> None:
        """Raises unless every page is accounted for. `held` counts each page's entries in the page tables."""
        assert held == self._ref_counts, "reference counts differ from the page tables"
        every_page = sorted([*held, *self._blank, *self._idle])
        assert every_page == list(range(self.num_touched)), "a page is lost, or both held and free"
        assert self.num_touched <= self.num_pages, "a page lies outside the pool"
        assert {page: key for key, page in self._page_by_key.items()} == self._key_by_page, "the index is inconsistent"
        assert self._key_by_page.keys() >= self._idle.keys(), "an idle page has no key"
        assert self._key_by_page.keys().isdisjoint(self._blank), "a blank page has a key"
        for page in writable:
            assert held[page] == 1 and page not in self._key_by_page, "a shared page would be written to"

    def _next_free(self) -> int:
        if self._blank:
            return heapq.heappop(self._blank)
        if self.num_touched < self.num_pages and len(self._idle) <= self._max_idle:
            self.num_touched += 1
            return self.num_touched - 1
        page, _ = self._idle.popitem(last=False)
        del self._page_by_key[self._key_by_page.pop(page)]
        return page
