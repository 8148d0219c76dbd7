"""A sequence's row: the numbers that native code reads and changes in every step, so that Python need not.

`kernels/host/rows.h` mirrors these layouts. A pointer is an integer here, and whoever sets one keeps its array alive.
"""

import ctypes
import enum

import numpy as np

from autodeploy.core.tree import MAX_DEPTH, MAX_DRAFTS
from autodeploy.kernels.ops.sampling import Factors

NEVER = 2**62  # A length that no sequence reaches.
MAX_NODES = 2 * (1 + MAX_DRAFTS)  # Of a drafter's tree and a suffix tree together.

DRAFT = np.dtype(
    [
        ("token", np.int64),
        ("parent", np.int64),
        ("depth", np.int64),
        # The probability that each source gave it if its parent is right, or -1 if that source did not propose it.
        ("model_prob", np.float32),
        ("suffix_prob", np.float32),
        # The calibrated probability of its whole path, then the same by the suffix index alone.
        ("accept_prob", np.float32),
        ("suffix_accept_prob", np.float32),
        # What the drafter, the index and both together claimed, and the bins of `AcceptanceStats` that corrected that.
        ("claims", np.float32, 3),
        ("bins", np.int32, 3),
    ]
)
"""A node of a sequence's next tree."""


class Model(enum.IntEnum):
    """Whose KV cache is meant. The drafter's may lag behind the target's, or be one token ahead."""

    TARGET = 0
    DRAFTER = 1


_Int = ctypes.c_int64
_ForEachModel = _Int * len(Model)


class SequenceRow(ctypes.Structure):
    _fields_ = (
        # `Sequence` writes these.
        ("tokens", _Int),
        ("length", _Int),
        ("prompt_length", _Int),
        ("max_length", _Int),
        ("rope_shortest", _Int),
        ("rope_longest", _Int),
        ("epoch", _Int),  # It rises when the sequence stops running, which voids any step that is under way for it.
        ("place", _Int),  # In the latest step that had it.
        ("has_run", _Int),  # Whether a step has had it since it was last admitted.
        ("is_finished", _Int),
        # Its request's settings.
        ("seed", _Int),
        ("sample", _Int),
        ("rule", _Int),
        ("top_k", _Int),
        ("min_length", _Int),
        ("listed_tokens", _Int),  # The biased ids, then the stop ids.
        ("biases", _Int),
        ("num_biased", _Int),
        ("num_stops", _Int),
        ("has_penalties", _Int),
        ("num_ranked", _Int),  # For the logprobs of its answer,
        ("num_prompt_ranked", _Int),  # and of its prompt.
        ("has_grammar", _Int),  # Or a thinking budget that is nearly spent: its nodes get masks.
        ("is_named", _Int),  # Whether it has a named rule, under which drafts must depend on the sequence alone.
        ("is_watched", _Int),  # Whether it has a setting that takes Python in every step.
        ("has_more_outputs", _Int),  # Than tokens, so that each step's must be read.
        ("streams", _Int),  # Whether each step's tokens are to be sent at once.
        ("factors", ctypes.c_float * len(Factors._fields)),
        ("asd_limits", ctypes.c_float * 4),
        # `KVCacheManager` writes these, and the step moves `num_cached` on.
        ("seat", _Int),  # Its row of each page table.
        ("num_cached", _ForEachModel),
        ("num_slots", _ForEachModel),  # How far a step may write before the manager must be asked.
        ("next_event", _ForEachModel),  # The `num_cached` of which the manager must be told.
        ("reach", _Int),  # The most that the target may have cached after the step that is under way, if there is one.
        # `SpecDecodeManager` writes these.
        ("drafts", _Int),  # The root, then the drafts, as `DRAFT`s.
        ("num_candidates", _Int),  # Those nodes.
        ("num_offers", _Int),  # The leading drafts from which the planner may choose.
        ("num_fixed", _Int),  # The nodes that the next step must verify, or 0 if the planner chooses.
        ("fixed_depth", _Int),
        ("first_draft", _Int),  # The drafter's best guess at the next token, or -1.
        ("read_limit", _Int),  # The length at which the drafter stops reading it.
        ("is_monitored", _Int),
        ("has_prediction", _Int),
        ("index", _Int),  # Its suffix index, then its pool's.
        ("pool", _Int),
        ("index_rows", _Int),
        ("pool_rows", _Int),
        ("num_indexed", _Int),
        # The step counts these, for `RequestMetrics`.
        ("steps", _Int),
        ("drafted", _Int),
        ("accepted", _Int),
        ("deepest", _Int),
        ("drafted_per_position", _Int * MAX_DEPTH),
        ("accepted_per_position", _Int * MAX_DEPTH),
        ("first_token_at", ctypes.c_double),
        ("last_token_at", ctypes.c_double),
    )
