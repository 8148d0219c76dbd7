"""The running sequences' page tables as arrays, in which a row is written only when its pages have changed."""

import heapq

import numpy as np

from autodeploy.runtime.cache.group import FREED, CacheGroup
from autodeploy.runtime.cache.state_group import StateGroup
from autodeploy.runtime.request import Sequence


class _Table:
    """One group's. It grows with the seats in use and their longest row."""

    def __init__(self, group: CacheGroup | StateGroup) -> None:
        self.group = group
        self.cells = np.full((1, 1), FREED, np.int64)
        self.lengths: dict[int, int] = {}  # By seat.
        self.width = 1

    def write(self, sequence: Sequence, seat: int) -> None:
        pages = self.group.page_table(sequence)
        height, width = self.cells.shape
        if seat >= height or len(pages) > width:
            more = (0, 0 if seat < height else seat + 1), (0, 0 if len(pages) <= width else len(pages))
            self.cells = np.pad(self.cells, more, constant_values=FREED)
        self.cells[seat, : len(pages)] = pages
        self.cells[seat, len(pages) : self.lengths.get(seat, 0)] = FREED
        self.lengths[seat] = len(pages)

    def clear(self, seat: int) -> None:
        if length := self.lengths.pop(seat, 0):
            self.cells[seat, :length] = FREED


class PageTables:
    """Gives each sequence a seat, which is its row in every group's table."""

    def __init__(self, groups: list[CacheGroup | StateGroup]) -> None:
        self.seats: dict[Sequence, int] = {}
        self._tables = [_Table(group) for group in groups]
        self._free_seats: list[int] = []  # A heap.
        self._stale: set[Sequence] = set()
        self._has_changed = False

    def add(self, sequence: Sequence) -> None:
        seat = heapq.heappop(self._free_seats) if self._free_seats else len(self.seats)
        self.seats[sequence] = sequence.row.seat = seat

    def remove(self, sequence: Sequence) -> None:
        seat = self.seats.pop(sequence)
        heapq.heappush(self._free_seats, seat)
        self._stale.discard(sequence)
        self._has_changed = True
        for table in self._tables:
            table.clear(seat)

    def mark_stale(self, sequence: Sequence) -> None:
        self._stale.add(sequence)
        self._has_changed = True

    def of(self, seats: np.ndarray) -> dict[str, np.ndarray]:
        """A copy of these seats' rows, under each group's name."""
        if self._has_changed:
            for table in self._tables:
                for sequence in self._stale:
                    table.write(sequence, self.seats[sequence])
                table.width = max(1, *table.lengths.values())
            self._stale = set()
            self._has_changed = False
        return {table.group.spec.name: table.cells[:, : table.width].take(seats, 0) for table in self._tables}
