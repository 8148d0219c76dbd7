"""The step graph's inputs, each declared once with its type, axes and padding; see docs/internals/architecture.md.

The graph's arguments, the host's arrays, the GPU's buckets and the messages between ranks all follow from that.
"""

# ruff: noqa: RUF009
import dataclasses
import enum
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from autodeploy.core.adapters import NO_ADAPTER
from autodeploy.core.step import Array


class Span(NamedTuple):
    """A row of `spans`: where one sequence's rows lie in the step, and in the KV cache."""

    first_row: int
    num_rows: int
    first_index: int  # The cache index of its first row.
    tree_start: int  # The cache index of its tree's root.


class DraftRow(NamedTuple):
    """A row of `draft_plans`, which `begin_draft` reads."""

    num_cached: int  # The entries in the drafter's KV cache.
    depth: int
    max_draft_end: int  # No draft may take the sequence past this length.
    max_draft_seq_len: int  # The drafter reads the step's tokens if the sequence stays shorter than this.
    next_token: int  # The token after the rows that are prefilled.
    num_backlog: int  # Its tokens in `draft_backlog`.


class DraftLimits(NamedTuple):
    """A row of `draft_limits`, which `grow_trees` reads."""

    min_score: float
    is_chain: bool


class Axis(enum.IntEnum):
    """A size that changes from step to step."""

    ROWS = enum.auto()  # The tokens that the target runs on.
    SEQUENCES = enum.auto()
    NODES = enum.auto()  # The nodes of all trees.
    PROMPT_ROWS = enum.auto()  # The rows that give a prompt's logprobs.
    LOGIT_ROWS = enum.auto()  # NODES, then PROMPT_ROWS.
    TREE_SIZE = enum.auto()
    TREE_DEPTH = enum.auto()
    PAGES = enum.auto()
    LISTED_TOKENS = enum.auto()
    BIASES = enum.auto()
    MASKS = enum.auto()
    TESTED_DRAFTS = enum.auto()  # The drafts under rejection sampling.
    BACKLOG = enum.auto()
    IMAGE_ROWS = enum.auto()


class InputSpec(NamedTuple):
    """An input's type, and its axes, of which `None` is one that no step changes. `padding` is a value, or a row."""

    dtype: type
    axes: tuple[Axis | None, ...]
    padding: int | tuple[int, ...] = 0

    def array(self, values: Any) -> np.ndarray:
        """From an array, or from lists. Rows of different lengths are padded to the longest."""
        if not len(values):
            width = len(self.padding) if isinstance(self.padding, tuple) else 1
            return np.empty((0, width)[: len(self.axes)], self.dtype)
        if isinstance(values, list) and self.axes[-1] and len(self.axes) == 2:
            width = max(1, *map(len, values))
            values = [row + [self.padding] * (width - len(row)) for row in values]
        return np.ascontiguousarray(values, self.dtype)


def _input(dtype: type, *axes: Axis | None, padding: int | tuple[int, ...] = 0) -> Any:
    return dataclasses.field(metadata={"spec": InputSpec(dtype, axes, padding)})


NO_NODE = (-1, 0, 0, -1, -1, -1, 0)
"""A row of `nodes` that belongs to no sequence."""
_PAGE_TABLE = InputSpec(np.int64, (Axis.SEQUENCES, Axis.PAGES), padding=-1)


@dataclass(slots=True)
class StepInputs:
    """One form serves prefill, decode and verify. On the host they are numpy arrays."""

    tokens: Array = _input(np.int64, Axis.ROWS)
    positions: Array = _input(np.int64, Axis.ROWS)
    # For each row, a length in its sequence's `RopeRange`. It stays the same while the sequence grows within that.
    rope_lengths: Array = _input(np.int64, Axis.ROWS)
    spans: Array = _input(np.int64, Axis.SEQUENCES, None)
    parents: Array = _input(np.int64, Axis.SEQUENCES, Axis.TREE_SIZE, padding=-1)
    logit_rows: Array = _input(np.int64, Axis.LOGIT_ROWS)
    # The rows that stand for parts of images, and their hidden states.
    image_rows: Array = _input(np.int64, Axis.IMAGE_ROWS, padding=-1)
    image_states: Array = _input(np.float32, Axis.IMAGE_ROWS, None)
    adapter_slots: Array = _input(np.int64, Axis.SEQUENCES, padding=NO_ADAPTER)

    # Sampling. `kernels/ops/sampling.py` and `relaxed.py` name the columns.
    nodes: Array = _input(np.int64, Axis.NODES, None, padding=NO_NODE)
    node_paths: Array = _input(np.int64, Axis.NODES, Axis.TREE_DEPTH, padding=-1)
    settings: Array = _input(np.int64, Axis.SEQUENCES, None)
    factors: Array = _input(np.float32, Axis.SEQUENCES, None)
    token_lists: Array = _input(np.int64, Axis.LISTED_TOKENS)
    biases: Array = _input(np.float32, Axis.BIASES)
    masks: Array = _input(np.int32, Axis.MASKS, None)
    asd_limits: Array = _input(np.float32, Axis.SEQUENCES, None)
    draft_probs: Array = _input(np.float32, Axis.TESTED_DRAFTS, None)

    # How many of the best tokens to return for each row of logits, and the token after each prompt row.
    logprob_counts: Array = _input(np.int64, Axis.LOGIT_ROWS)
    prompt_tokens: Array = _input(np.int64, Axis.PROMPT_ROWS)

    # What the drafter does, and the earlier tokens that it has yet to read.
    draft_plans: Array = _input(np.int64, Axis.SEQUENCES, None)
    draft_limits: Array = _input(np.float32, Axis.SEQUENCES, None)
    draft_backlog: Array = _input(np.int64, Axis.BACKLOG)

    page_tables: dict[str, Array] = dataclasses.field(default_factory=dict)  # Under each `CacheSpec`'s name.

    follows: Array | None = None  # For `follow_on`, if it must complete them before the graph runs.

    def values(self) -> tuple[Array, ...]:
        """The graph's arguments, in order."""
        return *_declared_inputs(self), *self.page_tables.values()

    def named(self) -> dict[str, Array]:
        """Every tensor, under the name of the graph's argument for it."""
        return {name: getattr(self, name) for name in INPUT_SPECS} | self.page_tables

    def to(self, device: torch.device | None) -> "StepInputs":
        """The host's arrays as tensors."""
        return self.from_named({name: torch.from_numpy(array).to(device) for name, array in self.named().items()})

    @classmethod
    def from_named(cls, tensors: Mapping[str, Any]) -> "StepInputs":
        page_tables = dict(tensors)
        declared = {name: page_tables.pop(name) for name in INPUT_SPECS}
        return cls(**declared, page_tables=page_tables)

    @classmethod
    def from_lists(cls, values: Mapping[str, Sequence[Any] | np.ndarray]) -> "StepInputs":
        return cls.from_named({name: spec_of(name).array(value) for name, value in values.items()})

    def column(self, table: str, columns: Any, name: str) -> np.ndarray:
        """One column of a table on the host. `columns` is the named tuple of its rows."""
        return getattr(self, table)[:, columns._fields.index(name)]


INPUT_SPECS: dict[str, InputSpec] = {
    field.name: field.metadata["spec"] for field in dataclasses.fields(StepInputs) if field.metadata
}
_declared_inputs = operator.attrgetter(*INPUT_SPECS)


def spec_of(name: str) -> InputSpec:
    return INPUT_SPECS.get(name, _PAGE_TABLE)
