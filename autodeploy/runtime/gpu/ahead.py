"""Starts the next step before the host has seen this one's results, so that the GPU waits for neither copy nor host.

A step ends by rewriting its own inputs into a guess at the next step's. The host builds the real ones as it always
does, and uses the step that ran ahead only if the two are equal. One that was wrong has written nothing but cache
entries beyond its requests' committed tokens, so it costs only its time.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from autodeploy.core.step import PassInputs, StepInputs
from autodeploy.kernels.ops.sampling import Settings

PAGES = PassInputs._fields.index("pages")
# A wrong guess costs a whole step, and a right one saves about a sixteenth.
TRUSTED_AFTER = 16
_HISTORY = Settings._fields.index("history")


def rewritten(step: StepInputs) -> tuple[Tensor, ...]:
    """The inputs that `kernels/triton/ahead.py` rewrites, in its order."""
    target, sampler = step.target, step.sampler
    return *target[:3], target.parents, sampler.rows, sampler.settings, step.draft_plans


def is_steady(step: StepInputs) -> bool:
    """Whether every request only decodes, and needs nothing from the host that depends on its tokens."""
    spans, sampler = step.target.spans.numpy(), step.sampler
    needs_host = len(sampler.masks) or len(sampler.draft_probs) or len(step.draft_backlog)
    is_decoding = (spans[:, 2] == spans[:, 3]).all() and len(sampler.rows) == len(step.target.tokens)
    return bool(is_decoding and not needs_host and not sampler.settings.numpy()[:, _HISTORY].any())


def nears_an_end(step: StepInputs) -> bool:
    _, rows, first_index, _ = step.target.spans.numpy().T
    return bool(((rows > 0) & (first_index + 2 * rows > step.draft_plans.numpy()[:, 2])).any())


class Guess:
    """`tables` are what became of the `rewritten` inputs of `step`. `reach` is as in `Drafter`."""

    def __init__(self, step: StepInputs, tables: Sequence[Tensor], page_size: int, reach: int) -> None:
        new = {id(old): table for old, table in zip(rewritten(step), tables, strict=True)}
        self._inputs, self._page_size, self._reach = [new.get(id(x), x) for x in step.flat()], page_size, reach

    def fits(self, step: StepInputs) -> bool:
        pairs = [pair for index, pair in enumerate(zip(self._inputs, step.flat(), strict=True)) if index != PAGES]
        return all(a is b or torch.equal(a, b) for a, b in pairs) and self._has_pages(step)

    def _has_pages(self, step: StepInputs) -> bool:
        """It may lack the pages that the step does not need yet."""
        old, new = self._inputs[PAGES].numpy(), step.target.pages.numpy()
        _, rows, first_index, _ = step.target.spans.numpy().T
        is_needed = np.arange(new.shape[1]) * self._page_size < (first_index + rows + self._reach)[:, None]
        return old.shape == new.shape and bool((old == new)[is_needed].all())
