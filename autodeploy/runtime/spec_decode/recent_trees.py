"""What drafts have lately been like, which is the planner's forecast of the next ones."""

import numpy as np

NUM_TREES = 64
WIDTH = 32  # Of each tree, only this many of the likeliest drafts are kept.


class RecentRows:
    """The latest `NUM_TREES` rows of a table, in no order. Rows are cut or padded with 0 to the width of `first`."""

    def __init__(self, first: np.ndarray) -> None:
        self.rows = np.tile(first, (NUM_TREES, 1))
        self._next = 0

    def add(self, rows: np.ndarray) -> None:
        rows = rows[:NUM_TREES, : self.rows.shape[1]]
        places = np.arange(self._next, self._next + len(rows)) % NUM_TREES
        self.rows[places] = 0
        self.rows[places, : rows.shape[1]] = rows
        self._next += len(rows)
