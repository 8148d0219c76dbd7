"""A group of layers' share of the cache. Attention layers have a page table for each sequence."""

import bisect
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from autodeploy.core.kv_cache_spec import KVCacheSpec
from autodeploy.runtime.cache.page_hashes import PageHashes
from autodeploy.runtime.cache.pool import PagePool
from autodeploy.runtime.request import Sequence
from autodeploy.runtime.row import NEVER

FREED = -1
"""In a page table: a page that lies behind the window, and is no longer held."""


@dataclass(slots=True)
class _PageTable:
    pages: list[int] = field(default_factory=list)
    num_freed: int = 0  # The leading entries that are `FREED`.
    num_full: int = 0  # The leading entries that have been given to the prefix cache, or came from it.

    @property
    def held(self) -> list[int]:
        return self.pages[self.num_freed :]


@dataclass(eq=False)
class LayerGroup:
    """What groups of every kind have.

    `hashes` is `None` without prefix caching. An entry depends on `token_shift` later tokens, as an EAGLE head's does.
    """

    pool: PagePool
    page_size: int
    hashes: PageHashes | None
    token_shift: int

    def _key(self, sequence: Sequence, index: int) -> Hashable:
        """The prefix cache's key for what was computed up to the end of that page."""
        assert self.hashes is not None
        end = (index + 1) * self.page_size
        later_tokens = sequence.token_array[end : end + self.token_shift].tolist() if self.token_shift else ()
        return self.hashes.of_page(sequence, index), *later_tokens

    def _next_page_end(self, num_cached: int) -> int:
        return (num_cached // self.page_size + 1) * self.page_size


@dataclass(eq=False)
class CacheGroup(LayerGroup):
    """Full, sliding-window, chunked and latent layers differ here only in how far back their spec says they look."""

    spec: KVCacheSpec

    def __post_init__(self) -> None:
        self._is_windowed = self.spec.lookback.limit > 0
        self._tables: dict[Sequence, _PageTable] = {}

    def add(self, sequence: Sequence) -> None:
        self._tables[sequence] = _PageTable()

    def free(self, sequence: Sequence) -> None:
        # A prefix is of use without what follows it, so a sequence's last pages are the first to be evicted.
        self.pool.free(reversed(self._tables.pop(sequence).held))

    def page_table(self, sequence: Sequence) -> list[int]:
        return self._tables[sequence].pages

    def num_slots(self, sequence: Sequence) -> int:
        """How far a step may write without a call of `allocate`."""
        return len(self._tables[sequence].pages) * self.page_size

    def next_event(self, sequence: Sequence, num_cached: int) -> int:
        """The least cached length at which `advance` has more to do."""
        page_end = self._next_page_end(num_cached)
        if not self._is_windowed:
            return page_end if self.hashes else NEVER
        num_freed = self._tables[sequence].num_freed
        return bisect.bisect_right(range(page_end), num_freed, num_cached, key=self._first_needed_page)

    def num_missing(self, sequence: Sequence, num_slots: int) -> int:
        """The pages that the sequence lacks to write up to `num_slots`.

        Layers that keep every token reserve the whole prompt at once, so that one which cannot fit is never begun.
        """
        if not self._is_windowed:
            num_slots = max(num_slots, sequence.row.length)
        return max(-(-num_slots // self.page_size) - len(self._tables[sequence].pages), 0)

    def allocate(self, sequence: Sequence, num_slots: int) -> None:
        """The pool must have the pages that are missing."""
        if num_pages := self.num_missing(sequence, num_slots):
            self._tables[sequence].pages += self.pool.allocate(num_pages)

    def advance(self, sequence: Sequence, num_cached: int) -> None:
        """Gives the newly filled pages to the prefix cache, and frees those that no later token will see."""
        table = self._tables[sequence]
        while self.hashes and table.num_full < num_cached // self.page_size:
            self.pool.cache_page(self._key(sequence, table.num_full), table.pages[table.num_full])
            table.num_full += 1
        if self._is_windowed:
            self._free_before(table, self._first_needed_page(num_cached))

    def prefix_hits(self, sequence: Sequence, start: int, end: int) -> set[int]:
        """The numbers of pages, above `start` and up to `end`, that the sequence could skip to by the prefix cache.

        A hit needs every page that its next token sees, so windowed layers can hit although earlier pages are gone.
        """
        hits = set()
        after_last_miss = 0
        for index in range(start, end):
            if not self.pool.is_cached(self._key(sequence, index)):
                if not self._is_windowed:
                    break
                after_last_miss = index + 1
            elif after_last_miss <= self._first_needed_page((index + 1) * self.page_size):
                hits.add(index + 1)
        return hits

    def take_prefix(self, sequence: Sequence, start: int, end: int) -> None:
        """Puts cached pages in place of the sequence's own from `start`, up to an `end` among `prefix_hits`."""
        table = self._tables[sequence]
        first_needed = self._first_needed_page(end * self.page_size)
        self._free_before(table, min(first_needed, start))
        self.pool.free(table.pages[start:end])
        table.pages[start:end] = [
            self.pool.share(self._key(sequence, index)) if index >= first_needed else FREED
            for index in range(start, end)
        ]
        table.num_freed = first_needed
        table.num_full = end

    def check_integrity(self, num_cached: Mapping[Sequence, int]) -> None:
        assert self._tables.keys() == num_cached.keys(), "a page table has outlived its sequence"
        held: Counter[int] = Counter()
        writable = []
        for sequence, table in self._tables.items():
            first_needed = self._first_needed_page(num_cached[sequence])
            assert table.pages[:first_needed] == [FREED] * first_needed, "a page behind the window is still held"
            assert FREED not in table.pages[first_needed:], "a page that is still visible has been freed"
            assert len(table.pages) * self.page_size >= num_cached[sequence], "a cached token has no page"
            held.update(table.held)
            writable += table.pages[num_cached[sequence] // self.page_size :]
        self.pool.check_integrity(held, writable)

    def _first_needed_page(self, num_cached: int) -> int:
        return self.spec.lookback.first_visible(num_cached) // self.page_size

    def _free_before(self, table: _PageTable, end: int) -> None:
        if end > table.num_freed:
            self.pool.free(table.pages[table.num_freed : end])
            table.pages[table.num_freed : end] = [FREED] * (end - table.num_freed)
            table.num_freed = end
