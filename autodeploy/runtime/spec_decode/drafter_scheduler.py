"""Decides what the drafter reads and drafts in a step, and finds it the pages for that."""

import itertools
from typing import TypeVar

import numpy as np

from autodeploy.core.interfaces import Drafter
from autodeploy.runtime.batch import Batch, places_of
from autodeploy.runtime.cache.manager import KVCacheManager
from autodeploy.runtime.request import Sequence
from autodeploy.runtime.row import Model
from autodeploy.runtime.spec_decode.planner import Planner

Flags = TypeVar("Flags", int, np.ndarray)

NAMED_RULE_DEPTH = 4
_USUAL_ANSWER = 128  # Tokens.


class DrafterScheduler:
    """With `may_pause`, a drafter that needs no hidden states sits out the steps in which it does not draft."""

    def __init__(self, drafter: Drafter, kv_cache: KVCacheManager, max_num_tokens: int, *, may_pause: bool) -> None:
        self.shape = drafter.shape
        self.max_seq_len = drafter.max_seq_len
        self.most_draft_slots = max(drafter.num_lookahead_slots, 1 + drafter.shape.fed)  # Beyond the target's.
        self.reads_roots = drafter.reads_tokens_alone
        self.awaits_tokens = False  # Whether it would resume, but has missed tokens that the host has yet to see.
        self._drafter = drafter
        self._kv_cache = kv_cache
        self._max_backlog = max_num_tokens
        self._may_lag = may_pause and drafter.reads_tokens_alone
        generated = itertools.accumulate(map(len, self.shape.levels), initial=0)
        self._most_drafts = np.minimum(list(generated), self.shape.drafts)  # By depth.

    def read_limit(self, sequence: Sequence) -> int:
        """The length at which the drafter stops reading. It reads past its last draft for the prefix cache's sake."""
        end = sequence.request.max_length + (1 if self._kv_cache.enable_prefix_caching else -1)
        return min(end, self.max_seq_len)

    def may_lag(self, is_named: Flags) -> Flags:
        """Whether it can sit a sequence's steps out, and catch up later."""
        return (1 - is_named) * self._may_lag

    def slots_required(self, batch: Batch, target_slots: np.ndarray) -> np.ndarray:
        """The slots without which each sequence cannot run, which are 0 where the drafter need not read it."""
        return self._slots_to_read(batch, target_slots) * self._must_read(batch)

    def add_plans(self, batch: Batch, max_depth: int, planner: Planner | None) -> None:
        """Pages beyond those that the scheduler has found are taken at nobody's expense, or done without."""
        depths = self._depths(batch, max_depth, planner)
        reads = (depths > 0) | self._must_read(batch)
        self.awaits_tokens = False
        if not np.count_nonzero(reads):
            return
        target_slots = batch.num_slots
        slots = self._slots_to_read(batch, target_slots)
        backlog_budget = self._max_backlog
        for place in places_of(reads & ((batch.draft_cached < batch.start) | (slots > batch.drafter_slots))):
            reads[place] = self._prepare_to_read(batch, place, int(slots[place]), backlog_budget)
            backlog_budget -= int(batch.draft_backlog[place])
        batch.draft_limit = batch.read_limit * reads
        batch.draft_depth = depths * reads
        if planner:
            batch.min_score = planner.min_score
            self._limit_branching(batch, target_slots + 1 + self.shape.fed)
        else:
            batch.most_drafts = self._most_drafts[batch.draft_depth]

    def _must_read(self, batch: Batch) -> np.ndarray:
        return (batch.length < batch.read_limit) & (self.may_lag(batch.is_named) == 0)

    def _slots_to_read(self, batch: Batch, target_slots: np.ndarray) -> np.ndarray:
        """Those that reading a step, and drafting from it, may write."""
        most = batch.max_length + self._drafter.spare_nodes
        return np.minimum(target_slots + self._drafter.num_lookahead_slots, most)

    def _depths(self, batch: Batch, max_depth: int, planner: Planner | None) -> np.ndarray:
        is_readable = batch.length < batch.read_limit
        named_rule_depth = min(self.shape.depth, NAMED_RULE_DEPTH) if planner else self.shape.depth
        depths = named_rule_depth * batch.is_named * is_readable
        if not max_depth or (planner and not planner.may_draft):
            return depths
        exact = (is_readable & (batch.is_named == 0)).nonzero()[0]
        if planner:
            exact = exact[planner.choose_readers(*(column[exact] for column in self._as_readers(batch)))]
        depths[exact] = min(planner.depth if planner else self.shape.depth, max_depth)
        return depths

    def _as_readers(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tokens that it has yet to read of each sequence, a guess at those to come, and whether none has come."""
        num_read = batch.draft_cached.copy()
        for place in places_of(num_read < 0):
            num_read[place] = batch.sequences[place].row.num_cached[Model.DRAFTER]
        num_unread = (batch.length - num_read) * self._may_lag
        num_to_come = np.minimum(batch.max_length - batch.length, np.maximum(batch.num_generated, _USUAL_ANSWER))
        return num_unread, num_to_come, (batch.num_generated == 0) & (batch.source < 0)

    def _prepare_to_read(self, batch: Batch, place: int, num_slots: int, backlog_budget: int) -> bool:
        """Plans the tokens that it missed, and finds pages. Returns whether it then reads the step's own tokens."""
        sequence = batch.sequences[place]
        num_cached = int(batch.draft_cached[place])
        if num_cached < 0:
            self.awaits_tokens = True
            return False
        num_missed = max(int(batch.start[place]) - num_cached, 0)
        catches_up = num_missed <= backlog_budget
        if not self._kv_cache.allocate(
            sequence, num_slots if catches_up else num_cached + backlog_budget, Model.DRAFTER
        ):
            return False
        batch.draft_backlog[place] = min(num_missed, backlog_budget)
        return catches_up

    def _limit_branching(self, batch: Batch, slots: np.ndarray) -> None:
        """The planner's trees branch only where the cache has room, and never under a named rule."""
        is_drafting = batch.draft_depth > 0
        batch.is_chain = batch.is_named * is_drafting
        for place in places_of(is_drafting & (slots > batch.drafter_slots) & (batch.is_named == 0)):
            batch.is_chain[place] = not self._kv_cache.allocate(
                batch.sequences[place], int(slots[place]), Model.DRAFTER
            )
