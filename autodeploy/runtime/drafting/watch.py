"""Warns, once, of a drafter that is broken or does not fit its target."""

import warnings

from autodeploy.core.errors import AutodeployWarning
from autodeploy.runtime.request import Request

_FEWEST_TREES, _ENOUGH_TREES = 20, 100
_TOO_LOW = 0.15
_NOT_FINITE = "The drafter's logits are not finite, so its drafts are dropped. Output is unaffected."


class DrafterWatch:
    """Counts how often the model's first draft is the target's token, whether or not that draft was verified."""

    def __init__(self) -> None:
        self._trees = self._right = 0
        self._has_warned = False

    def add(self, request: Request, first_draft: int | None, token: int) -> None:
        """Even a good drafter is seldom right at a high temperature, or under a grammar, which it does not see."""
        if first_draft is not None and (request.params.temperature or 0) <= 1 and not request.masks:
            self._trees, self._right = self._trees + 1, self._right + (first_draft == token)

    @property
    def doubt(self) -> str | None:
        """Verification hides a drafter's faults from the output, so this is the only sign of one."""
        # The planner soon stops a drafter that is never right, so a clear case must not need many trees.
        sureness = min((self._trees - _FEWEST_TREES) / (_ENOUGH_TREES - _FEWEST_TREES), 1)
        if self._right >= _TOO_LOW * self._trees * sureness:
            return None
        return (
            f"The drafter is probably mismatched: its first draft was right in {self._right / self._trees:.0%} of "
            f"{self._trees} steps. Output is unaffected, but slower. Check that it was made for this very target and "
            "chat template; for a head, check eagle3_layers_to_capture and rope_theta too, or run `autodeploy train`."
        )

    def after_step(self, *, finite: bool) -> None:
        if not self._has_warned and (message := self.doubt if finite else _NOT_FINITE):
            self._has_warned = True
            warnings.warn(message, AutodeployWarning, stacklevel=1)
