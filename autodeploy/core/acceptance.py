"""How often drafts are accepted, and when that is too seldom for a drafter that fits its target."""

from collections.abc import Sequence
from typing import NamedTuple

from autodeploy.core.outputs import RequestMetrics, add_counts
from autodeploy.core.sampling import SamplingParams

_ENOUGH_TREES = 100
_TOO_LOW = 0.15


def rates_per_position(metrics: Sequence[RequestMetrics]) -> list[float]:
    """Of the trees that reached each depth, the share that was accepted that deep."""
    drafted = add_counts(*(own.drafted_per_position for own in metrics))
    accepted = add_counts(*(own.accepted_per_position for own in metrics))
    return [hits / trees for hits, trees in zip(accepted, drafted, strict=True)]


class FirstDrafts(NamedTuple):
    """The trees that were verified, and those of which at least one draft was accepted."""

    trees: int = 0
    accepted: int = 0

    def plus(self, params: SamplingParams, *metrics: RequestMetrics) -> "FirstDrafts":
        if (params.temperature or 0) > 1:  # Then even a good drafter is seldom right.
            return self
        return FirstDrafts(
            self.trees + sum(sum(own.drafted_per_position[:1]) for own in metrics),
            self.accepted + sum(sum(own.accepted_per_position[:1]) for own in metrics),
        )

    @property
    def doubt(self) -> str | None:
        """Verification hides a drafter's faults from the output, so this is the only sign of one."""
        if self.trees < _ENOUGH_TREES or self.accepted >= _TOO_LOW * self.trees:
            return None
        return (
            f"The drafter is probably mismatched: its first draft was accepted in {self.accepted / self.trees:.0%} of "
            f"{self.trees} steps. Output is unaffected, but slower. Check that it was made for this very target and "
            "chat template; for a head, check eagle3_layers_to_capture and rope_theta too, or run `autodeploy train`."
        )
