"""Warns, once, of a drafter that is broken or does not fit its target."""

import warnings

from autodeploy.core.acceptance import FirstDrafts
from autodeploy.core.errors import AutodeployWarning
from autodeploy.runtime.scheduler import Work

_NOT_FINITE = "The drafter's logits are not finite, so its drafts are dropped. Output is unaffected."


class DrafterWatch:
    def __init__(self) -> None:
        self._first_drafts, self._has_warned = FirstDrafts(), False

    def after_step(self, batch: list[Work], *, finite: bool) -> None:
        for request, *_ in batch:
            if request.finished:
                self._first_drafts = self._first_drafts.plus(request.params, request.metrics)
        if not self._has_warned and (message := self._first_drafts.doubt if finite else _NOT_FINITE):
            self._has_warned = True
            warnings.warn(message, AutodeployWarning, stacklevel=1)
