"""Gives running sequences the slots of their adapters, and chooses among those that wait for one."""

from collections import deque

import numpy as np

from autodeploy.base.log import logger
from autodeploy.core.adapters import NO_ADAPTER, AdapterSlots
from autodeploy.runtime.request import Sequence


class AdapterPool:
    """An adapter stays in its slot until another needs it, and the least recently used then leaves.

    While every slot is in use, a sequence with a further adapter waits, and others may pass it. It does not starve:
    those that come after it began to wait cannot join the least recently used adapter, whose slot therefore empties.
    """

    def __init__(self, slots: AdapterSlots) -> None:
        self._slots = slots
        self._resident: dict[bytes, int] = {}  # Each adapter's slot, by digest. The last is the latest used.
        self._num_users = [0] * slots.num_slots
        self._slot_of: dict[Sequence, int] = {}
        self._blocked: Sequence | None = None  # The first in the queue, if it has had to wait.
        self._last_to_pass = 0.0  # The latest arrival that may pass it for any slot.
        self._searched: tuple[int, Sequence] | None = None  # The queue's length and end, when none of it could start.

    def first_to_start(self, waiting: deque[Sequence]) -> int | None:
        """The place of the first sequence in the queue that can have its slot now."""
        first = waiting[0]
        if not all(self._num_users) or self._needs_no_slot(first):
            return 0
        if first is not self._blocked:
            self._start_waiting(waiting)
        if self._searched == (len(waiting), waiting[-1]):
            return None
        emptying = next(iter(self._resident))
        for place, sequence in enumerate(waiting):
            adapter = sequence.request.adapter
            must_stay_behind = adapter and adapter.digest == emptying and sequence.arrived_at > self._last_to_pass
            if self._needs_no_slot(sequence) and not must_stay_behind:
                return place
        self._searched = len(waiting), waiting[-1]
        return None

    def add(self, sequence: Sequence) -> None:
        """Writes its adapter to a slot that nobody uses, unless one holds it already."""
        if (adapter := sequence.request.adapter) is None:
            return
        if (slot := self._resident.pop(adapter.digest, None)) is None:
            slot = self._vacate()
            self._slots.write(slot, adapter)
        self._resident[adapter.digest] = self._slot_of[sequence] = slot
        self._num_users[slot] += 1

    def free(self, sequence: Sequence) -> None:
        if (slot := self._slot_of.pop(sequence, None)) is not None:
            self._num_users[slot] -= 1

    def slots_of(self, sequences: list[Sequence]) -> np.ndarray:
        return np.array([self._slot_of.get(sequence, NO_ADAPTER) for sequence in sequences], np.int64)

    def _needs_no_slot(self, sequence: Sequence) -> bool:
        adapter = sequence.request.adapter
        return adapter is None or adapter.digest in self._resident

    def _start_waiting(self, waiting: deque[Sequence]) -> None:
        if self._blocked is None:
            logger.warning("Requests are waiting for their adapters, since max_loras is %d.", len(self._num_users))
        self._blocked = waiting[0]
        self._last_to_pass = max(sequence.arrived_at for sequence in waiting)
        self._searched = None

    def _vacate(self) -> int:
        if empty := set(range(len(self._num_users))).difference(self._resident.values()):
            return min(empty)
        idle = next(digest for digest, slot in self._resident.items() if not self._num_users[slot])
        return self._resident.pop(idle)
