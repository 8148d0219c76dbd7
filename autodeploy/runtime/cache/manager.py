"""The one owner of pages, page tables, states, cached lengths and prefix reuse."""

from collections.abc import Iterable, Mapping

import numpy as np

from autodeploy.core.kv_cache_spec import CacheSpec, StateSpec
from autodeploy.kernels.ops.recurrent import OWN, SOURCE
from autodeploy.runtime.batch import Batch
from autodeploy.runtime.cache.group import CacheGroup
from autodeploy.runtime.cache.page_hashes import PageHashes
from autodeploy.runtime.cache.page_tables import PageTables
from autodeploy.runtime.cache.pool import PagePool
from autodeploy.runtime.cache.state_group import StateBudget, StateGroup
from autodeploy.runtime.request import Sequence
from autodeploy.runtime.row import NEVER, Model


class KVCacheManager:
    """Keeps a `CacheGroup` or a `StateGroup` for each spec, and moves all of a model's groups together.

    A step moves a sequence's cached lengths on by itself. The manager tells it, in the sequence's row, how far it may
    go before the groups have anything to do.

    It knows nothing of what a group stores. Without a `state_budget`, every slot of state is for a sequence.
    """

    def __init__(
        self,
        pools: Mapping[CacheSpec, PagePool],
        page_size: int,
        *,
        enable_prefix_caching: bool,
        draft_token_shift: int = 0,
        state_budget: StateBudget | None = None,
    ) -> None:
        self.page_size = page_size
        self.enable_prefix_caching = enable_prefix_caching
        self._hashes = PageHashes(page_size) if enable_prefix_caching else None
        self.groups: list[CacheGroup | StateGroup] = []
        for spec, pool in pools.items():
            common = pool, page_size, self._hashes, draft_token_shift if spec.is_drafter else 0
            if isinstance(spec, StateSpec):
                self.groups.append(StateGroup(*common, spec, state_budget or StateBudget(pool.num_pages)))
            else:
                self.groups.append(CacheGroup(*common, spec))
        self._groups_of = {
            Model.TARGET: [group for group in self.groups if not group.spec.is_drafter],
            Model.DRAFTER: [group for group in self.groups if group.spec.is_drafter],
        }
        self._tables = PageTables(self.groups)

    @property
    def usage(self) -> float:
        """The share of the fullest pool that sequences hold."""
        return max(group.pool.num_held / group.pool.num_pages for group in self.groups)

    def add(self, sequence: Sequence) -> None:
        """Starts a sequence with nothing cached."""
        self._tables.add(sequence)
        for group in self.groups:
            group.add(sequence)
        for model in Model:
            sequence.row.num_cached[model] = 0
            self._on_change(sequence, model)

    def free(self, sequence: Sequence) -> None:
        """Forgets a sequence. Its full pages stay in the prefix cache until they are evicted."""
        self._tables.remove(sequence)
        for group in self.groups:
            group.free(sequence)
        if self._hashes:
            self._hashes.forget(sequence)

    def num_cached(self, sequence: Sequence, model: Model = Model.TARGET) -> int:
        """The leading tokens of the sequence that the model need not run again."""
        return sequence.row.num_cached[model]

    def allocate(self, sequence: Sequence, num_slots: int, model: Model = Model.TARGET) -> bool:
        """Lets the model write the sequence's first `num_slots` entries. If a pool is short, nothing changes."""
        groups = self._groups_of[model]
        if any(group.num_missing(sequence, num_slots) > group.pool.num_free for group in groups):
            return False
        for group in groups:
            group.allocate(sequence, num_slots)
        self._on_change(sequence, model)
        return True

    def allocate_both(self, sequence: Sequence, target_slots: int, drafter_slots: int) -> bool:
        if not self.allocate(sequence, target_slots):
            return False
        return not drafter_slots or self.allocate(sequence, drafter_slots, Model.DRAFTER)

    def advance(self, sequence: Sequence, num_cached: int, model: Model = Model.TARGET) -> None:
        """Commits a step's entries. Those of rejected drafts lie beyond, where the next step overwrites them."""
        sequence.row.num_cached[model] = num_cached
        for group in self._groups_of[model]:
            group.advance(sequence, num_cached)
        self._on_change(sequence, model)

    def note_progress(self, sequence: Sequence) -> None:
        """Call it after a step that may have taken a cached length to its `next_event`."""
        row = sequence.row
        for model in self._groups_of:
            if row.num_cached[model] >= row.next_event[model]:
                self.advance(sequence, row.num_cached[model], model)

    def page_tables(self, batch: Batch) -> dict[str, np.ndarray]:
        tables = self._tables.of(batch.seat)
        for group in self.groups:
            if isinstance(group, StateGroup):  # A step that is under way leaves the state in the sequence's own slot.
                slots = tables[group.spec.name]
                is_ahead = batch.drafter_is_ahead if group.spec.is_drafter else batch.target_is_ahead
                slots[:, SOURCE] = np.where(is_ahead, slots[:, OWN], slots[:, SOURCE])
        return tables

    def reuse_prefix(self, sequence: Sequence, max_tokens: int, models: Iterable[Model]) -> None:
        """Skips to the longest prefix that all `models` have cached. They must stand at the same length."""
        if not self.enable_prefix_caching:
            return
        models = list(models)
        groups = [group for model in models for group in self._groups_of[model]]
        start = self.num_cached(sequence, models[0]) // self.page_size
        hits = set(range(start + 1, max_tokens // self.page_size + 1))
        for group in groups:
            hits &= group.prefix_hits(sequence, start, max(hits, default=start))
        if not hits:
            return
        for group in groups:
            group.take_prefix(sequence, start, max(hits))
        for model in models:
            sequence.row.num_cached[model] = max(hits) * self.page_size
            self._on_change(sequence, model)

    def reset_prefix_cache(self) -> None:
        """No later sequence finds what is cached now, which is evicted in its turn. Any thread may call it."""
        if self._hashes:
            self._hashes.generation += 1

    def drop_cached(self) -> None:
        """As `reset_prefix_cache`, and the same pages are then used again. No step may be running."""
        self.reset_prefix_cache()
        for group in self.groups:
            group.pool.evict_all()

    def page_hashes(self, sequence: Sequence, start: int, end: int, max_tokens: int) -> list[bytes]:
        """The hashes of the pages that hold the tokens from `start` to `end`, and lie wholly within `max_tokens`."""
        if self._hashes is None:
            return []
        end_page = min(-(-end // self.page_size), max_tokens // self.page_size)
        return [self._hashes.of_page(sequence, index) for index in range(start // self.page_size, end_page)]

    def check_integrity(self) -> None:
        """Raises an `AssertionError` unless the tables, the pools and the cached lengths agree. For tests."""
        for model, groups in self._groups_of.items():
            for group in groups:
                group.check_integrity({sequence: self.num_cached(sequence, model) for sequence in self._tables.seats})

    def _on_change(self, sequence: Sequence, model: Model) -> None:
        row, groups = sequence.row, self._groups_of[model]
        num_cached = row.num_cached[model]
        row.num_slots[model] = min([group.num_slots(sequence) for group in groups], default=NEVER)
        row.next_event[model] = min([group.next_event(sequence, num_cached) for group in groups], default=NEVER)
        self._tables.mark_stale(sequence)
