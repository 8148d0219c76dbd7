"""Given costs, in place of a clock."""

from typing import NamedTuple

import numpy as np

from autodeploy.runtime.drafting.choices import Costs
from autodeploy.runtime.drafting.costs import Curve
from autodeploy.runtime.drafting.planner import Seconds


class Machine(NamedTuple):
    """A step takes `step` seconds up to `knee` rows, and more in proportion. A drafter's pass bends at 3 rows."""

    step: float = 0.1
    knee: float = 5
    draft: float = 0.004

    def verifying(self, rows):
        return self.step * np.maximum(rows / self.knee, 1 + 0.01 * (rows - 1))

    def drafting(self, rows):
        return self.draft * np.maximum(rows / 3, 1)

    def seconds(self, load):
        first = self.drafting(load.first) if load.first else 0
        return Seconds(first, sum(map(self.drafting, load.later)), self.verifying(load.verified))

    def costs(self):
        rows = np.arange(1, 513)
        return Costs(Curve(rows, self.verifying(rows)), *[Curve(rows, self.drafting(rows))] * 2)
