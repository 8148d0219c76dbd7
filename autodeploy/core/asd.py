"""The parameters of approximate speculative decoding (ASD), for the engine and for transformers."""

import math
from typing import Any, NamedTuple

from autodeploy.base.validation import check_integer, check_number

_LARGEST = 1e30


class AsdLimits(NamedTuple):
    """A row of `relax_asd`'s limits. With no mismatches, acceptance is strict."""

    budget: float = 0
    local_ratio: float = 0
    max_mismatches: int = 0

    def after(self, regret: float, mismatches: int = 0) -> "AsdLimits":
        return AsdLimits(self.budget - regret, self.local_ratio, self.max_mismatches - mismatches)


def asd_limits(budget: Any, local_ratio: Any, max_mismatches: Any, prefix: str = "asd_") -> AsdLimits | None:
    """Checks the parameters, whose names start with `prefix`, and fills in the defaults."""
    check_number(f"{prefix}budget", budget, 0, math.inf)
    check_number(f"{prefix}local_ratio", local_ratio, 0, math.inf)
    check_integer(f"{prefix}max_mismatches", max_mismatches, 0, 2**31)
    if budget is None:
        if local_ratio is not None or max_mismatches is not None:
            raise ValueError(f"{prefix}local_ratio and {prefix}max_mismatches need {prefix}budget")
        return None
    ratio = 0.25 if local_ratio is None else local_ratio
    mismatches = 2 if max_mismatches is None else max_mismatches
    limits = AsdLimits(float(min(budget, _LARGEST)), float(min(ratio, _LARGEST)), int(mismatches))
    return limits if all(limits) else AsdLimits()
