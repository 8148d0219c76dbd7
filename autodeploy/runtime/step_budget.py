"""How much one step may hold: its rows, and the table of logprobs that it returns."""

import numpy as np

from autodeploy.runtime.batch import Batch, places_of

MAX_STEP_LOGPROBS = 2**24


class StepBudget:
    """What is left of a step. It returns as many logprobs for each row of logits as its widest request asks for.

    A tree is never cut to fit. It waits for a step with room, so that its size never depends on its neighbours.
    """

    def __init__(self, max_rows: int) -> None:
        self.rows = max_rows
        self.spent_rows = 0
        self.may_prefill = True  # Not while a tree waits for rows.
        self._logit_rows = 0
        self._width = 1

    @property
    def spare_rows(self) -> int:
        """For more drafts."""
        return min(self.rows, self._spare_logit_rows())

    def fit_decoding(self, everyone: Batch) -> Batch:
        """The plans of the decoding sequences that fit, which are then paid for."""
        sizes = everyone.num_nodes * (everyone.is_prefilling == 0)
        total = sum(sizes.tolist())
        width = max(everyone.num_ranked.tolist(), default=0)
        if total > self._spare_logit_rows(width):
            width = self._leave_out_wide_rows(sizes, everyone.num_ranked)
            total = int(sizes.sum())
        if total > self.rows:
            self.may_prefill = False
            sizes *= sizes.cumsum() <= self.rows
            total = int(sizes.sum())
        self._spend(total, total, width)
        places = sizes.nonzero()[0]
        return everyone if len(places) == len(everyone) else everyone.only(places)

    def fit_prefill(self, part: Batch) -> bool:
        """Cuts one sequence's plan to what fits. Returns False if it should give way, for its logprobs' sake."""
        whole = int(part.num_prefill[0]), int(part.num_nodes[0])
        _cut(part, *whole, self.rows)
        spare_rows = self._spare_logit_rows(_width_of(part))
        if part.num_scored[0] + part.num_nodes[0] <= spare_rows:
            return True
        _cut(part, *whole, min(spare_rows, self.rows))
        if part.num_rows[0]:
            return True
        _cut(part, *whole, self.rows)
        return not self.spent_rows

    def spend(self, part: Batch) -> None:
        self._spend(int(part.num_rows[0]), int(part.num_scored[0] + part.num_nodes[0]), _width_of(part))

    def _spend(self, rows: int, logit_rows: int, width: int) -> None:
        self.rows -= rows
        self.spent_rows += rows
        self._logit_rows += logit_rows
        self._width = max(self._width, width)

    def _spare_logit_rows(self, width: int = 0) -> int:
        return max(MAX_STEP_LOGPROBS // max(self._width, width) - self._logit_rows, 0)

    def _leave_out_wide_rows(self, sizes: np.ndarray, widths: np.ndarray) -> int:
        """Sets the sizes of the trees that must wait to 0, and returns the width of the rest."""
        rows = width = 0
        for place in places_of(sizes):
            if rows and rows + sizes[place] > self._spare_logit_rows(max(width, widths[place])):
                sizes[place] = 0
            else:
                rows += sizes[place]
                width = max(width, int(widths[place]))
        return width


def _cut(part: Batch, num_prefill: int, num_nodes: int, max_rows: int) -> None:
    if num_prefill + num_nodes > max_rows:
        num_prefill, num_nodes = min(num_prefill, max_rows), 0
    part.set_rows(0, num_prefill, num_nodes)


def _width_of(part: Batch) -> int:
    row = part.sequences[0].row
    return max(row.num_prompt_ranked if part.num_scored[0] else 0, row.num_ranked if part.num_nodes[0] else 0)
