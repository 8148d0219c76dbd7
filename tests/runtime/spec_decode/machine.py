"""Given costs, in place of a clock."""

from typing import NamedTuple


class Machine(NamedTuple):
    """A step takes `step` seconds up to `knee` rows, and more in proportion. A drafter's pass bends at 3 rows."""

    step: float = 0.1
    knee: float = 5
    draft: float = 0.004

    def verifying(self, rows):
        return self.step * max(rows / self.knee, 1 + 0.01 * (rows - 1))

    def drafting(self, rows):
        return self.draft * max(rows / 3, 1)

    def timed(self, cost):
        """A `StepCost` with this machine's seconds for its rows."""
        return cost._replace(
            target_seconds=self.verifying(cost.target_rows),
            first_pass_seconds=self.drafting(cost.first_pass_rows) if cost.first_pass_rows else 0,
            later_pass_seconds=sum(map(self.drafting, cost.later_pass_rows)),
        )
