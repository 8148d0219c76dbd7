"""Warns, once, of a drafter that is broken or does not fit its target."""

import warnings

from autodeploy.base.errors import AutodeployWarning
from autodeploy.runtime.request import Sequence
from autodeploy.runtime.spec_decode.drafts import Findings

_FEWEST_TREES = 20
_ENOUGH_TREES = 100
MIN_ACCEPTANCE_RATE = 0.15
_NOT_FINITE = "The drafter's logits are not finite, so its drafts are dropped. Output is unaffected."


def is_monitored(sequence: Sequence) -> bool:
    """Even a good drafter is seldom right at a high temperature, or under a grammar, which it does not see."""
    return (sequence.params.temperature or 0) <= 1 and not sequence.row.has_grammar


class DrafterMonitor:
    """The acceptance rate of the drafter's first draft, whether or not that draft was verified."""

    def __init__(self) -> None:
        self._num_trees = 0
        self._num_right = 0
        self._has_warned = False

    def start_over(self) -> None:
        """It still warns only once, since a trainer may change the weights thousands of times."""
        self._num_trees = self._num_right = 0

    def add(self, findings: Findings) -> None:
        self._num_trees += int(findings.num_trees)
        self._num_right += int(findings.num_right)
        if not self._has_warned and (message := _NOT_FINITE if findings.num_not_finite else self.warning):
            self._has_warned = True
            warnings.warn(message, AutodeployWarning, stacklevel=1)

    @property
    def warning(self) -> str | None:
        """Verification hides a drafter's faults from the output, so this is the only sign of one."""
        # The planner soon stops a drafter that is never right, so a clear case must not need many trees.
        confidence = min((self._num_trees - _FEWEST_TREES) / (_ENOUGH_TREES - _FEWEST_TREES), 1)
        if self._num_right >= MIN_ACCEPTANCE_RATE * self._num_trees * confidence:
            return None
        return (
            f"The drafter is probably mismatched: its first draft was right in {self._num_right / self._num_trees:.0%} "
            f"of {self._num_trees} steps. Output is unaffected, but slower. Check that it was made for this very "
            "target and chat template. For a head, `autodeploy check` tries other values of eagle3_layers_to_capture "
            "and rope_theta, and `autodeploy train` makes a new one."
        )
