"""Given costs, in place of a clock."""

from collections.abc import Sequence
from typing import NamedTuple


class Machine(NamedTuple):
    """A step takes `step` seconds up to `knee` rows, and more in proportion. Likewise a drafter's pass.

    The target's rows are padded to the first of `buckets` that holds them, and else to whole tiles.
    """

    step: float = 0.1
    knee: float = 5
    draft: float = 0.004
    draft_knee: float = 3
    tile: int = 1
    buckets: Sequence[int] = ()

    def verifying(self, rows):
        rows = next((bucket for bucket in self.buckets if bucket >= rows), rows + -rows % self.tile)
        return self.step * max(rows / self.knee, 1 + (0.0005 if self.buckets else 0.01) * (rows - 1))

    def drafting(self, rows):
        return self.draft * max(rows / self.draft_knee, 1)

    def timed(self, cost):
        """A `StepCost` with this machine's seconds for its rows."""
        return cost._replace(
            target_seconds=self.verifying(cost.target_rows),
            first_pass_seconds=self.drafting(cost.first_pass_rows) if cost.first_pass_rows else 0,
            later_pass_seconds=sum(map(self.drafting, cost.later_pass_rows)),
        )
