"""Decides what the drafter reads and drafts in a step, and finds it the pages for that."""

from autodeploy.core.interfaces import Drafter
from autodeploy.runtime.batch import Batch, DraftPlan, ScheduledSequence
from autodeploy.runtime.cache.manager import KVCacheManager, Model
from autodeploy.runtime.request import Sequence
from autodeploy.runtime.spec_decode.planner import Planner, Reader

NAMED_RULE_DEPTH = 4
_USUAL_ANSWER = 128  # Tokens.


def is_exact(sequence: Sequence) -> bool:
    """Whether any drafts give the same output. Under a named rule, drafts must depend on the sequence alone."""
    return sequence.params.acceptance_rule == "exact"


class DrafterScheduler:
    """With `may_pause`, a drafter that needs no hidden states sits out the steps in which it does not draft."""

    def __init__(self, drafter: Drafter, kv_cache: KVCacheManager, max_num_tokens: int, *, may_pause: bool) -> None:
        self.shape = drafter.shape
        self.max_seq_len = drafter.max_seq_len
        self.most_draft_slots = max(drafter.num_lookahead_slots, 1 + drafter.shape.fed)  # Beyond the target's.
        self._drafter = drafter
        self._kv_cache = kv_cache
        self._max_backlog = max_num_tokens
        self._may_lag = may_pause and drafter.reads_tokens_alone

    def may_read(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) < self._max_draft_seq_len(sequence)

    def must_read(self, sequence: Sequence) -> bool:
        """Whether the drafter reads the sequence in every step, since it cannot catch up later."""
        return not (self._may_lag and is_exact(sequence)) and self.may_read(sequence)

    def allocate(self, scheduled: ScheduledSequence, more_rows: int = 0) -> bool:
        """Tries for the pages that reading a step, with `more_rows` added, and drafting from it may write."""
        most = scheduled.sequence.request.max_length + self._drafter.spare_nodes
        num_slots = min(scheduled.num_slots + more_rows + self._drafter.num_lookahead_slots, most)
        return self._kv_cache.allocate(scheduled.sequence, num_slots, Model.DRAFTER)

    def add_plans(self, batch: Batch, max_depth: int, planner: Planner | None) -> None:
        readable = [scheduled for scheduled in batch if self.may_read(scheduled.sequence)]
        depths = self._depths([scheduled.sequence for scheduled in readable], max_depth, planner)
        backlog_budget = self._max_backlog
        for scheduled in readable:
            depth = depths.get(scheduled.sequence, 0)
            if depth or self.must_read(scheduled.sequence):
                scheduled.draft_plan = self._plan(scheduled, depth, backlog_budget, planner)
                backlog_budget -= scheduled.draft_plan.num_backlog

    def commit(self, scheduled: ScheduledSequence, length_after: int) -> None:
        """Keeps what the drafter has read. `length_after` counts all verified tokens, even those after a stop."""
        sequence = scheduled.sequence
        plan = scheduled.draft_plan
        if length_after < plan.max_draft_seq_len:
            # A head cannot read the new root, whose hidden state the target has yet to compute.
            has_read_root = bool(scheduled.tree.tokens) and self._drafter.reads_tokens_alone
            self._kv_cache.advance(sequence, self._kv_cache.num_cached(sequence) + has_read_root, Model.DRAFTER)
        elif plan.num_backlog:
            self._kv_cache.advance(sequence, plan.num_cached + plan.num_backlog, Model.DRAFTER)

    def _max_draft_seq_len(self, sequence: Sequence) -> int:
        """The length at which the drafter stops reading. It reads past its last draft for the prefix cache's sake."""
        if not sequence.params.speculate:
            return 0
        end = sequence.request.max_length + (1 if self._kv_cache.enable_prefix_caching else -1)
        return min(end, self.max_seq_len)

    def _depths(self, sequences: list[Sequence], max_depth: int, planner: Planner | None) -> dict[Sequence, int]:
        named_rule_depth = min(self.shape.depth, NAMED_RULE_DEPTH) if planner else self.shape.depth
        depths = {sequence: named_rule_depth for sequence in sequences if not is_exact(sequence)}
        exact = [sequence for sequence in sequences if is_exact(sequence)] if max_depth else []
        if planner:
            exact = planner.choose_readers(exact, self._as_reader)
        return depths | dict.fromkeys(exact, min(self.shape.depth, max_depth))

    def _as_reader(self, sequence: Sequence) -> Reader:
        length = len(sequence.tokens)
        num_unread = length - self._kv_cache.num_cached(sequence, Model.DRAFTER) if self._may_lag else 0
        num_generated = length - len(sequence.request.prompt)
        num_to_come = min(sequence.request.max_length - length, max(num_generated, _USUAL_ANSWER))
        return Reader(num_unread, num_to_come, is_prefilling=not num_generated)

    def _plan(
        self, scheduled: ScheduledSequence, depth: int, backlog_budget: int, planner: Planner | None
    ) -> DraftPlan:
        """Pages beyond those that the scheduler has found are taken at nobody's expense, or done without."""
        sequence = scheduled.sequence
        num_cached = self._kv_cache.num_cached(sequence, Model.DRAFTER)
        num_missed = max(scheduled.num_cached - num_cached, 0)
        if num_missed > backlog_budget:
            has_pages = self._kv_cache.allocate(sequence, num_cached + backlog_budget, Model.DRAFTER)
            return DraftPlan(num_cached, backlog_budget) if has_pages else DraftPlan()
        if not self.allocate(scheduled):
            return DraftPlan()
        plan = DraftPlan(num_cached, num_missed, self._max_draft_seq_len(sequence), depth)
        if not (planner and depth):
            return plan
        if not is_exact(sequence):
            return plan._replace(is_chain=True)
        may_branch = self._kv_cache.allocate(sequence, scheduled.num_slots + 1 + self.shape.fed, Model.DRAFTER)
        return plan._replace(min_score=planner.min_score, is_chain=not may_branch)
