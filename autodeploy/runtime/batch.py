"""What the scheduler decides for one step: a table with a plan for each sequence."""

import ctypes
import enum
import functools
import itertools
import math
from collections.abc import Iterable
from typing import Self

import numpy as np

from autodeploy.kernels.native import HostFunction, packed
from autodeploy.runtime.constraint import Masks
from autodeploy.runtime.request import Sequence
from autodeploy.runtime.row import DRAFT, NEVER, SequenceRow

_open_plans = HostFunction("open_plans")
_LAYOUT_SIZES = packed(ctypes.sizeof(SequenceRow), DRAFT.itemsize)
_column_numbers = itertools.count()


class Ending(enum.IntEnum):
    GOES_ON = 0
    ENDS = 1
    NOT_FINITE = 2


class _Column:
    """Gives a view of the next column of a batch's plans."""

    def __init__(self) -> None:
        self._number = next(_column_numbers)

    def __get__(self, batch: "Batch", owner: type) -> np.ndarray:
        return batch.plans[:, self._number]

    def __set__(self, batch: "Batch", values: np.ndarray | int) -> None:
        batch.plans[:, self._number] = values


def addresses_of(sequences: Iterable[Sequence]) -> np.ndarray:
    return np.array([ctypes.addressof(sequence.row) for sequence in sequences], np.int64)


class Batch:
    """A sequence's rows in the step are `num_prefill` known tokens, then its tree if those reach the last token.

    A sequence *follows on* if the step before is still running, and will give it tokens. Its plan is written as if that
    gave one. The device corrects that, and chooses its drafts; see `kernels/ops/follow_on.py`.

    `Plan` in `kernels/host/rows.h` mirrors the columns.
    """

    # From the sequence's row.
    address = _Column()
    epoch = _Column()
    seat = _Column()
    length = _Column()
    num_generated = _Column()
    max_length = _Column()
    num_ranked = _Column()
    is_named = _Column()
    is_watched = _Column()

    # The target's part.
    is_prefilling = _Column()  # Or it has yet to run.
    start = _Column()  # The cache index of its first row.
    lead = _Column()  # How much later than `start` that may turn out to be, if it follows on.
    source = _Column()  # Its place in the step that it follows on from, or -1.
    num_prefill = _Column()
    num_nodes = _Column()  # Of its tree, or 0 for none. If it follows on, the most.
    tree_depth = _Column()  # Of a fixed tree, or of what the step that it follows on from drafts.
    num_offers = _Column()  # The drafts from which the planner may choose.
    first_scored = _Column()  # The positions whose logits give the prompt's logprobs.
    num_scored = _Column()
    target_slots = _Column()  # The row's `num_slots`.
    drafter_slots = _Column()
    target_is_ahead = _Column()  # Whether the model runs on the sequence in the step before, which is still running.
    drafter_is_ahead = _Column()

    # The drafter's part. By default it does nothing.
    read_limit = _Column()
    draft_cached = _Column()  # The entries in its KV cache, or -1 if it has missed tokens that the host has yet to see.
    draft_backlog = _Column()  # The earlier tokens that it missed, and reads first.
    draft_limit = _Column()  # It reads the step's tokens if the sequence stays shorter than this.
    draft_depth = _Column()
    is_chain = _Column()
    most_drafts = _Column()  # Of a fixed tree that it drafts.

    # What became of the step.
    token_limit = _Column()  # The tokens after which the sequence's grammar or a stop string ends it.
    first_node = _Column()
    num_new = _Column()
    ending = _Column()
    only_streams = _Column()  # Whether Python has only to send its new tokens,
    has_event = _Column()  # or has more to do for it.
    has_looked = _Column()  # Whether a source has looked for drafts to offer to the planner.

    def __init__(self, sequences: list[Sequence], plans: np.ndarray) -> None:
        self.sequences = sequences
        self.plans = plans
        self.packed = packed(plans)  # For native calls.
        self.min_score = -math.inf  # The least log-probability at which a draft gets children.
        self.started = 0.0, 0, 0  # For `StepTimer`: the clock, the step's rows and the runner's `num_captures`.
        self.prefilled_pages: set[bytes] = set()  # Their hashes.
        self.adapter_slots: np.ndarray | None = None  # Each sequence's, if the engine takes adapters by request.
        self.masks: dict[int, Masks | BaseException] = {}  # By place, if they were computed before the step started.

    @classmethod
    def open(
        cls,
        sequences: list[Sequence],
        addresses: np.ndarray | None = None,
        running: "Batch | None" = None,
        max_nodes: int = NEVER,
        drafter_reads_roots: bool = False,
    ) -> Self:
        """Plans in which each sequence gets all of its prompt that `running` leaves, and its fixed tree."""
        batch = cls(sequences, np.empty((len(sequences), _NUM_COLUMNS), np.int64))
        addresses = addresses_of(sequences) if addresses is None else addresses
        _open_plans(
            batch.packed, addresses, (running or NO_BATCH).packed, max_nodes, drafter_reads_roots, _LAYOUT_SIZES
        )
        return batch

    @classmethod
    def joined(cls, parts: list["Batch"]) -> Self:
        sequences = [sequence for part in parts for sequence in part.sequences]
        return cls(sequences, np.concatenate([part.plans for part in parts]))

    def __len__(self) -> int:
        return len(self.sequences)

    def only(self, places: np.ndarray) -> "Batch":
        return Batch([self.sequences[place] for place in places.tolist()], self.plans[places])

    def is_current(self, place: int) -> bool:
        """Whether that sequence has been running ever since its plan was made."""
        return self.sequences[place].row.epoch == self.epoch[place]

    def are_current(self) -> np.ndarray:
        return self.epoch == [sequence.row.epoch for sequence in self.sequences]

    @property
    def num_rows(self) -> np.ndarray:
        return self.num_prefill + self.num_nodes

    @property
    def num_slots(self) -> np.ndarray:
        """The leading entries of the target's KV cache that the step may read or write."""
        return self.start + self.lead + self.num_prefill + self.num_nodes

    @functools.cached_property
    def watched(self) -> list[tuple[int, Sequence]]:
        """The sequences that take Python in every step, and their places."""
        return [(place, self.sequences[place]) for place in places_of(self.is_watched)]

    def set_rows(self, place: int, num_prefill: int, num_nodes: int) -> None:
        """Gives one sequence these rows, with logits for those of them that its prompt's logprobs still need."""
        wanted = self.sequences[place].unscored_prompt
        start = int(self.start[place])
        scored = range(max(wanted.start, start), min(wanted.stop, start + num_prefill))
        self.num_prefill[place], self.num_nodes[place] = num_prefill, num_nodes
        self.first_scored[place], self.num_scored[place] = scored.start, len(scored)

    def scored_prompt(self, place: int) -> range:
        return range(self.first_scored[place], self.first_scored[place] + self.num_scored[place])


def places_of(condition: np.ndarray) -> list[int]:
    return condition.nonzero()[0].tolist()


_NUM_COLUMNS = next(_column_numbers)
NO_BATCH = Batch([], np.empty((0, _NUM_COLUMNS), np.int64))
