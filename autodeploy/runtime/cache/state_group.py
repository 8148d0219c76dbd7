"""The states of a graph's convolutional and recurrent layers: one slot for each sequence, and checkpoints."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from autodeploy.core.kv_cache_spec import StateSpec
from autodeploy.runtime.cache.checkpoints import wanted_checkpoints
from autodeploy.runtime.cache.group import LayerGroup
from autodeploy.runtime.request import Sequence
from autodeploy.runtime.row import NEVER

NO_SLOT = -1
_REMEMBERED_PAGES = 2**16
_KEPT_IN_AN_ANSWER = 2  # A draft model is a token ahead, so its latest checkpoint may be one that the target lacks.


class StateBudget(NamedTuple):
    """What the slots of a pool are for."""

    sequences: int
    checkpoints: int = 0


@dataclass(slots=True)
class _Slots:
    num_cached: int = 0  # As of the last call of `advance`, which was in the same page.
    source: int = NO_SLOT  # Holds its state. It is `destination`, or a shared checkpoint.
    destination: int = NO_SLOT
    pending: dict[int, int] = field(default_factory=dict)  # The slots of checkpoints to come, by their pages.
    num_shared_pages: int = 0  # How far an earlier sequence had the same tokens.
    answer_keys: list[Hashable] = field(default_factory=list)  # Its latest checkpoints past the prompt.

    @property
    def owned(self) -> list[int]:
        return [slot for slot in (self.destination, *self.pending.values()) if slot != NO_SLOT]

    @property
    def borrowed(self) -> list[int]:
        return [] if self.source in (NO_SLOT, self.destination) else [self.source]

    @property
    def held(self) -> list[int]:
        return self.owned + self.borrowed


@dataclass(eq=False)
class StateGroup(LayerGroup):
    """It has the methods of `CacheGroup`, and its pool's pages are slots.

    A state cannot be cut back, so a prefix hit needs a checkpoint: a copy that the kernels saved as they passed the end
    of a page. A sequence reads it in its first step, and never writes it.
    """

    spec: StateSpec
    budget: StateBudget

    def __post_init__(self) -> None:
        self._slots: dict[Sequence, _Slots] = {}
        self._seen_pages: OrderedDict[bytes, None] = OrderedDict()

    def add(self, sequence: Sequence) -> None:
        self._slots[sequence] = _Slots()

    def free(self, sequence: Sequence) -> None:
        self.pool.free(self._slots.pop(sequence).held)

    def page_table(self, sequence: Sequence) -> list[int]:
        """The sequence's row of `slots`, as `kernels/ops/recurrent.py` describes it."""
        slots = self._slots[sequence]
        checkpoints = [slots.pending.get(pages, NO_SLOT) for pages in range(1, max(slots.pending, default=0) + 1)]
        return [slots.source, slots.destination, *checkpoints]

    def num_slots(self, sequence: Sequence) -> int:
        slots = self._slots[sequence]
        if slots.destination == NO_SLOT:
            return 0
        return self._next_page_end(slots.num_cached) - 1 if self.hashes else NEVER

    def next_event(self, sequence: Sequence, num_cached: int) -> int:
        slots = self._slots[sequence]
        if slots.destination == NO_SLOT or slots.source != slots.destination:
            return num_cached + 1
        return self._next_page_end(num_cached)

    def num_missing(self, sequence: Sequence, num_slots: int) -> int:
        return int(self._slots[sequence].destination == NO_SLOT)

    def allocate(self, sequence: Sequence, num_slots: int) -> None:
        """Checkpoints are taken only within their budget."""
        slots = self._slots[sequence]
        if slots.destination == NO_SLOT:
            [slots.destination] = self.pool.allocate(1)
        if self.hashes and num_slots // self.page_size > slots.num_cached // self.page_size:
            self._plan_checkpoints(sequence, num_slots)

    def advance(self, sequence: Sequence, num_cached: int) -> None:
        """Gives the prefix cache the checkpoints that have been reached. One past a stop token never is."""
        slots = self._slots[sequence]
        if num_cached == slots.num_cached:
            return
        self._remember_pages(sequence, slots.num_cached // self.page_size, num_cached // self.page_size)
        self.pool.free(slots.borrowed)
        slots.source = slots.destination
        slots.num_cached = num_cached
        for pages in sorted(slots.pending):
            if pages * self.page_size <= num_cached:
                self._publish(sequence, pages)

    def prefix_hits(self, sequence: Sequence, start: int, end: int) -> set[int]:
        """Also notes where the sequence leaves the paths of earlier ones, for a checkpoint there."""
        assert self.hashes is not None
        shared = start
        while shared < end and self.hashes.of_page(sequence, shared) in self._seen_pages:
            shared += 1
        if shared > start:
            self._slots[sequence].num_shared_pages = shared
        return {pages for pages in range(start + 1, end + 1) if self.pool.is_cached(self._key(sequence, pages - 1))}

    def take_prefix(self, sequence: Sequence, start: int, end: int) -> None:
        slots = self._slots[sequence]
        self.pool.free(slots.borrowed)
        self.pool.free([slots.pending.pop(pages) for pages in list(slots.pending) if pages <= end])
        slots.source = self.pool.share(self._key(sequence, end - 1))
        slots.num_cached = end * self.page_size

    def check_integrity(self, num_cached: Mapping[Sequence, int]) -> None:
        assert self._slots.keys() == num_cached.keys(), "a state has outlived its sequence"
        held: Counter[int] = Counter()
        writable: list[int] = []
        for sequence, slots in self._slots.items():
            pages = slots.num_cached // self.page_size, num_cached[sequence] // self.page_size
            assert pages[0] == pages[1], "a state has passed the end of a page unnoticed"
            assert (slots.source == NO_SLOT) == (num_cached[sequence] == 0), "a cached token has no state"
            assert all(pages * self.page_size > slots.num_cached for pages in slots.pending), "a checkpoint was missed"
            held.update(slots.held)
            writable += slots.owned
        self.pool.check_integrity(held, writable)

    def _plan_checkpoints(self, sequence: Sequence, num_slots: int) -> None:
        slots = self._slots[sequence]
        room = self.budget.checkpoints - sum(len(other.pending) for other in self._slots.values())
        # A step that is under way would pass a checkpoint without saving it. A draft model is a token ahead.
        passed = max(slots.num_cached, sequence.row.reach and sequence.row.reach + self.spec.is_drafter)
        for pages in wanted_checkpoints(sequence, self.page_size, slots.num_shared_pages):
            length = pages * self.page_size
            if pages in slots.pending or not passed < length <= num_slots:
                continue
            is_known = length + self.token_shift <= sequence.row.length
            if room and self.pool.num_free and not (is_known and self.pool.is_cached(self._key(sequence, pages - 1))):
                [slots.pending[pages]] = self.pool.allocate(1)
                room -= 1

    def _publish(self, sequence: Sequence, pages: int) -> None:
        slots = self._slots[sequence]
        slot = slots.pending.pop(pages)
        key = self._key(sequence, pages - 1)
        if pages * self.page_size >= len(sequence.request.prompt) and not self.pool.is_cached(key):
            slots.answer_keys.append(key)
            if len(slots.answer_keys) > _KEPT_IN_AN_ANSWER:
                self.pool.evict(slots.answer_keys.pop(0))
        self.pool.cache_page(key, slot)
        self.pool.free([slot])

    def _remember_pages(self, sequence: Sequence, start: int, end: int) -> None:
        if self.hashes is None:
            return
        for index in range(start, end):
            self._seen_pages[page_hash := self.hashes.of_page(sequence, index)] = None
            self._seen_pages.move_to_end(page_hash)
            if len(self._seen_pages) > _REMEMBERED_PAGES:
                self._seen_pages.popitem(last=False)
