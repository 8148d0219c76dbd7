"""Starts the next step before the host has seen this one's results, so that the GPU waits for neither copy nor host.

A step ends by rewriting its own inputs into a guess at the next step's. The host builds the real ones as it always
does, and uses the step that ran ahead only if the two are equal. One that was wrong has written nothing but KV cache
entries beyond its sequences' committed tokens, so it costs only its time. A recurrent state is safe too, since each
step reads one of a sequence's two slots and writes the other.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autodeploy.core.kv_cache_spec import STATE_TABLE_SUFFIX
from autodeploy.core.step_inputs import INPUT_SPECS, DraftRow, Span, StepInputs
from autodeploy.kernels.ops.recurrent import FIRST_CHECKPOINT, OWN, SOURCE
from autodeploy.kernels.ops.sampling import Settings

# A wrong guess costs a whole step, and a right one saves about a sixteenth.
TRUSTED_AFTER = 16
REWRITTEN = "tokens", "positions", "spans", "parents", "nodes", "settings", "draft_plans"
"""The inputs that `kernels/triton/ahead.py` rewrites, in its order."""


class RunAhead(NamedTuple):
    """What running ahead must know of the KV cache and the drafter."""

    page_size: int
    num_lookahead_slots: int
    max_depth: int


def rewritten(step: StepInputs) -> list[Tensor]:
    return [getattr(step, name) for name in REWRITTEN]


def is_steady(step: StepInputs) -> bool:
    """Whether every sequence only decodes, and needs nothing from the host that depends on its tokens."""
    spans = Span(*step.spans.numpy().T)
    is_decoding = np.array_equal(spans.first_index, spans.tree_start) and len(step.nodes) == len(step.tokens)
    needs_host = len(step.masks) or len(step.draft_probs) or len(step.draft_backlog)
    has_penalties = step.column("settings", Settings, "history").any()
    keeps_states = all(map(_keeps_its_source, _state_tables(step).values()))
    return bool(is_decoding and keeps_states and not (needs_host or has_penalties))


def _state_tables(step: StepInputs) -> dict[str, Tensor]:
    return {name: table for name, table in step.page_tables.items() if name.endswith(STATE_TABLE_SUFFIX)}


def _keeps_its_source(table: Tensor) -> bool:
    slots = table.numpy()
    return not ((slots[:, OWN] >= 0) & (slots[:, OWN] == slots[:, SOURCE])).any()


def next_state_tables(step: StepInputs) -> dict[str, Tensor]:
    """The next step reads the slots that this one writes. Use them only if this step's own were guessed so."""
    swapped = {name: table.clone() for name, table in _state_tables(step).items()}
    for table in swapped.values():
        table[:, [SOURCE, OWN]] = table[:, [OWN, SOURCE]]
    return swapped


def nears_an_end(step: StepInputs) -> bool:
    _, rows, first_index, _ = step.spans.numpy().T
    ends = step.column("draft_plans", DraftRow, "max_draft_end")
    return bool(((rows > 0) & (first_index + 2 * rows > ends)).any())


class Guess:
    """The inputs that the next step would run on. `tables` are what became of the `REWRITTEN` ones of `step`."""

    def __init__(self, step: StepInputs, tables: Sequence[Tensor], settings: RunAhead) -> None:
        self._inputs = step.named() | dict(zip(REWRITTEN, tables, strict=True)) | next_state_tables(step)
        self._settings = settings

    def fits(self, step: StepInputs) -> bool:
        pairs = ((self._inputs[name], getattr(step, name)) for name in INPUT_SPECS)
        is_equal = all(guessed is real or torch.equal(guessed, real) for guessed, real in pairs)
        return is_equal and all(self._has_pages(step, name) for name in step.page_tables)

    def _has_pages(self, step: StepInputs, name: str) -> bool:
        """It may lack the pages that the step does not need yet, and still have those that have since been freed."""
        old = self._inputs[name].numpy()
        new = step.page_tables[name].numpy()
        _, rows, first_index, _ = step.spans.numpy().T
        page_size, num_lookahead_slots, max_depth = self._settings
        columns = np.arange(new.shape[1])
        if name.endswith(STATE_TABLE_SUFFIX):
            # A state goes only along the accepted path, and a drafter's on to the new root.
            furthest = first_index + np.minimum(rows, 1 + max_depth) + min(num_lookahead_slots, 1)
            is_reached = (columns - FIRST_CHECKPOINT + 1) * page_size <= furthest[:, None]
            is_needed = (columns < FIRST_CHECKPOINT) | (is_reached & (new >= 0))
        else:
            num_slots = first_index + rows + num_lookahead_slots
            is_needed = (columns * page_size < num_slots[:, None]) & (new >= 0)
        return old.shape == new.shape and bool((old == new)[is_needed].all())
