"""Turns a scheduled batch into the step graph's inputs."""

import bisect
import functools
from typing import NamedTuple

import numpy as np
import torch

from autodeploy.core.adapters import NO_ADAPTER
from autodeploy.core.asd import AsdLimits
from autodeploy.core.step_inputs import INPUT_SPECS, DraftLimits, DraftRow, Span, StepInputs
from autodeploy.kernels.native import HostFunction, packed
from autodeploy.kernels.ops.follow_on import FOLLOWED_INPUTS, Follow
from autodeploy.kernels.ops.sampling import Factors, Row, Settings
from autodeploy.runtime.batch import Batch
from autodeploy.runtime.constraint import mask_words

_size_inputs = HostFunction("size_inputs")
_fill_inputs = HostFunction("fill_inputs")
_FILLED = *FOLLOWED_INPUTS, "factors", "asd_limits", "draft_limits", "biases", "prompt_tokens", "draft_backlog"
_KEPT_SIZES = 4
_NOTHING = {name: spec.array([]) for name, spec in INPUT_SPECS.items()}


class _Sizes(NamedTuple):
    rows: int
    nodes: int
    prompt_rows: int
    tree_size: int
    tree_depth: int
    listed_tokens: int
    biases: int
    backlog: int
    has_masks: int
    follows_on: int


def _allocated(sizes: _Sizes, num_sequences: int, vocab_size: int) -> dict[str, np.ndarray]:
    """An input without rows is always the same array, which the executor then need not bind again."""
    logit_rows = sizes.nodes + sizes.prompt_rows
    shapes = {
        "tokens": (sizes.rows,),
        "positions": (sizes.rows,),
        "rope_lengths": (sizes.rows,),
        "spans": (num_sequences, len(Span._fields)),
        "parents": (num_sequences, sizes.tree_size),
        "adapter_slots": (num_sequences,),
        "logit_rows": (logit_rows,),
        "logprob_counts": (logit_rows,),
        "prompt_tokens": (sizes.prompt_rows,),
        "nodes": (sizes.nodes, len(Row._fields)),
        "node_paths": (sizes.nodes, sizes.tree_depth),
        "settings": (num_sequences, len(Settings._fields)),
        "factors": (num_sequences, len(Factors._fields)),
        "token_lists": (sizes.listed_tokens,),
        "biases": (sizes.biases,),
        "masks": (sizes.nodes * sizes.has_masks, mask_words(vocab_size)),
        "asd_limits": (num_sequences, len(AsdLimits._fields)),
        "draft_plans": (num_sequences, len(DraftRow._fields)),
        "draft_limits": (num_sequences, len(DraftLimits._fields)),
        "draft_backlog": (sizes.backlog,),
    }
    return _NOTHING | {name: np.empty(shape, INPUT_SPECS[name].dtype) for name, shape in shapes.items() if shape[0]}


class _Buffers:
    """Arrays for the inputs of steps of one size."""

    def __init__(self, sizes: _Sizes, num_sequences: int, vocab_size: int) -> None:
        self.arrays = _allocated(sizes, num_sequences, vocab_size)
        self.arrays["adapter_slots"].fill(NO_ADAPTER)
        self.follows = np.empty((num_sequences, len(Follow._fields)), np.int64)
        self.arguments = packed(self.follows, *[self.arrays[name] for name in _FILLED])


class InputBuilder:
    """It reuses its arrays, so a step's inputs last only until the next step's are built."""

    def __init__(self, vocab_size: int) -> None:
        self._counts = np.empty((1, len(_Sizes._fields)), np.int64)
        self._buffers = functools.lru_cache(_KEPT_SIZES)(functools.partial(_Buffers, vocab_size=vocab_size))

    def build(self, batch: Batch, page_tables: dict[str, np.ndarray]) -> StepInputs:
        """All but the values of `masks`, which the grammars may fill in while the step is running."""
        _size_inputs(batch.packed, self._counts)
        sizes = _Sizes._make(*self._counts.tolist())
        buffers = self._buffers(sizes, len(batch))
        _fill_inputs(batch.packed, batch.min_score, buffers.arguments)
        follows = buffers.follows if sizes.follows_on else None
        inputs = StepInputs(**buffers.arrays, page_tables=page_tables, follows=follows)
        if batch.adapter_slots is not None:
            inputs.adapter_slots[:] = batch.adapter_slots
        if batch.watched:
            _add_images(batch, inputs)
        return inputs


def _add_images(batch: Batch, inputs: StepInputs) -> None:
    rows: list[int] = []
    states = []
    for place, sequence in batch.watched:
        for image in sequence.request.images:
            first_row, num_rows, start, _ = inputs.spans[place].tolist()
            first = bisect.bisect_left(image.positions, start)
            end = bisect.bisect_left(image.positions, start + num_rows)
            rows += [first_row + position - start for position in image.positions[first:end]]
            states.append(image.states[first:end])
    if rows:
        inputs.image_rows = INPUT_SPECS["image_rows"].array(rows)
        inputs.image_states = INPUT_SPECS["image_states"].array(torch.cat(states).numpy())
