"""Chooses each step's rows. It works in plain integers, and knows nothing of models or tensors."""

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from autodeploy.core.rope_range import RopeRange
from autodeploy.core.step import Tree
from autodeploy.runtime.batch import Batch, ScheduledSequence
from autodeploy.runtime.cache.manager import KVCacheManager, Model
from autodeploy.runtime.constraint import masks_of, pruned
from autodeploy.runtime.request import Sequence
from autodeploy.runtime.spec_decode.manager import SpecDecodeManager

MAX_STEP_LOGPROBS = 2**24


class SchedulerStats(NamedTuple):
    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0.0


class Schedule(NamedTuple):
    """The next step, and the sequences whose grammar failed while it was being made."""

    batch: Batch
    failures: list[tuple[Sequence, BaseException]]


class _LogprobTable:
    """A step returns as many logprobs for each row of logits as its widest request asks for."""

    def __init__(self) -> None:
        self._rows = 0
        self._width = 1

    def add(self, scheduled: ScheduledSequence) -> None:
        self._rows += scheduled.num_logit_rows
        self._width = max(self._width, scheduled.num_logprobs)

    def spare_rows(self, width: int = 0) -> int:
        return max(MAX_STEP_LOGPROBS // max(self._width, width) - self._rows, 0)


class Scheduler:
    """Continuous batching with chunked prefill, first come, first served.

    Sequences get pages as they grow. When none is left the youngest is preempted: it waits at the head of the queue,
    and resumes by running its tokens again, or from the prefix cache. The oldest is never preempted, and the pools hold
    any one sequence, so every sequence ends.

    `run_ahead_slots` are held beyond a step's needs, where there is room, so that a GPU can start the next one early.
    `rope_switches` are the lengths beyond which a model changes its RoPE frequencies.
    """

    def __init__(
        self,
        kv_cache: KVCacheManager,
        spec_decode: SpecDecodeManager | None = None,
        *,
        max_batch_size: int,
        max_num_tokens: int,
        run_ahead_slots: int = 0,
        rope_switches: Collection[int] = (),
    ) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.stats = SchedulerStats()  # It is replaced and never changed, so any thread may read it.
        self.kv_cache = kv_cache
        self.spec_decode = spec_decode
        self._drafter = spec_decode.drafter if spec_decode else None
        self._max_batch_size = max_batch_size
        self._max_num_tokens = max_num_tokens
        self._run_ahead_slots = run_ahead_slots
        self._rope_switches = rope_switches

    def schedule(self) -> Schedule:
        """The final batch, with its drafts, its grammar masks and all the pages that it writes."""
        logprobs = _LogprobTable()
        batch = self._pick_rows(logprobs)
        if self.spec_decode:
            spare_rows = self._max_num_tokens - sum(scheduled.num_rows for scheduled in batch)
            # Those that wait only for their turn to prefill will soon be decoding too.
            expected = len(self.running) + (0 if spare_rows else len(self.waiting))
            spare_rows = min(spare_rows, logprobs.spare_rows())
            self.spec_decode.add_drafts(batch, spare_rows, len(self.running), min(expected, self._max_batch_size))
        schedule = _with_grammars(batch)
        for scheduled in schedule.batch:
            scheduled.sequence.metrics.on_scheduled(scheduled.num_cached)
            if self._run_ahead_slots:
                self._allocate_ahead(scheduled)
        self._update_stats()
        return schedule

    def restart(self, sequence: Sequence) -> None:
        """Has a running sequence prefill all its tokens again. It goes last, so that the others keep decoding."""
        self.kv_cache.free(sequence)
        self.running.remove(sequence)
        self._start(sequence)

    def remove_finished(self) -> None:
        """Frees all that the finished sequences held."""
        for sequence in self.running:
            if sequence.finished:
                self.kv_cache.free(sequence)
                sequence.release()
        self.running = [sequence for sequence in self.running if not sequence.finished]
        self._update_stats()

    def remove_aborted(self) -> None:
        """As `remove_finished`, for sequences that may still have been waiting."""
        self.waiting = deque(sequence for sequence in self.waiting if not sequence.finished)
        self.remove_finished()

    def _pick_rows(self, logprobs: _LogprobTable) -> Batch:
        batch: Batch = []
        pages_in_batch: set[bytes] = set()  # The hashes of the pages that this step prefills.
        budget = self._max_num_tokens
        index = 0
        while budget and (index < len(self.running) or self._admit()):
            sequence = self.running[index]
            index += 1
            if self.kv_cache.num_cached(sequence) < len(sequence.tokens) - 1:
                self._reuse_prefix(sequence)
                if pages_in_batch.intersection(self._next_page_hashes(sequence, 1, sequence.max_reusable_tokens)):
                    continue  # It is cheaper to share that page in the next step.
            scheduled = self._fit(sequence, budget)
            if scheduled.num_logit_rows > (spare_rows := logprobs.spare_rows(scheduled.num_logprobs)):
                if (shorter := self._fit(sequence, spare_rows)).num_rows:
                    scheduled = shorter
                elif batch:
                    continue
            if not scheduled.num_rows or not self._allocate_or_preempt(scheduled):
                break
            batch.append(scheduled)
            logprobs.add(scheduled)
            budget -= scheduled.num_rows
            if scheduled.num_prefill:
                pages_in_batch.update(self._next_page_hashes(sequence, scheduled.num_prefill, len(sequence.tokens) - 1))
        return batch

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) == self._max_batch_size:
            return False
        self._start(self.waiting.popleft())
        return True

    def _start(self, sequence: Sequence) -> None:
        sequence.rope_range = RopeRange.around(len(sequence.tokens), self._rope_switches)
        self.running.append(sequence)
        self.kv_cache.add(sequence)

    def _reuse_prefix(self, sequence: Sequence) -> None:
        """A drafter that cannot lag must skip with the target. One that can skips as far as its own pages go."""
        if self._drafter and self._drafter.must_read(sequence):
            self.kv_cache.reuse_prefix(sequence, sequence.max_reusable_tokens, [Model.TARGET, Model.DRAFTER])
            return
        self.kv_cache.reuse_prefix(sequence, sequence.max_reusable_tokens, [Model.TARGET])
        if self._drafter and self._drafter.may_read(sequence):
            self.kv_cache.reuse_prefix(sequence, self.kv_cache.num_cached(sequence), [Model.DRAFTER])

    def _next_page_hashes(self, sequence: Sequence, num_tokens: int, max_tokens: int) -> list[bytes]:
        start = self.kv_cache.num_cached(sequence)
        return self.kv_cache.page_hashes(sequence, start, start + num_tokens, max_tokens)

    def _fit(self, sequence: Sequence, budget: int) -> ScheduledSequence:
        """As many rows as fit. A tree waits for a step with room, so that its size never depends on its neighbours."""
        num_cached = self.kv_cache.num_cached(sequence)
        num_prefill = len(sequence.tokens) - 1 - num_cached
        tree = self.spec_decode.fixed_tree(sequence) if self.spec_decode else None
        tree = tree.first(self._max_num_tokens) if tree else Tree.root(sequence.tokens[-1])
        if num_prefill + len(tree.tokens) <= budget:
            return ScheduledSequence(sequence, num_cached, num_prefill, tree)
        return ScheduledSequence(sequence, num_cached, min(num_prefill, budget), tree.first(0))

    def _allocate_or_preempt(self, scheduled: ScheduledSequence) -> bool:
        """Preempts younger sequences until this one has its pages. Returns False if it had to go itself."""
        while not self._allocate(scheduled):
            youngest = self.running.pop()
            youngest.metrics.on_preempted()
            self.kv_cache.free(youngest)
            self.waiting.appendleft(youngest)
            if youngest is scheduled.sequence:
                return False
        return True

    def _allocate(self, scheduled: ScheduledSequence) -> bool:
        sequence = scheduled.sequence
        if not self.kv_cache.allocate(sequence, scheduled.num_slots):
            return False
        if self._drafter and self._drafter.must_read(sequence):
            return self._drafter.allocate(scheduled)
        return True

    def _allocate_ahead(self, scheduled: ScheduledSequence) -> None:
        num_slots = scheduled.num_slots + self._run_ahead_slots
        self.kv_cache.allocate(scheduled.sequence, num_slots)
        if scheduled.draft_plan.max_draft_seq_len:
            self.kv_cache.allocate(scheduled.sequence, num_slots, Model.DRAFTER)

    def _update_stats(self) -> None:
        self.stats = SchedulerStats(len(self.running), len(self.waiting), self.kv_cache.usage)


def _with_grammars(batch: Batch) -> Schedule:
    """Drops the drafts that a sequence's grammar rules out, and gives the remaining nodes their masks."""
    constraints = {each.sequence: each.sequence.constraint for each in batch if each.tree.tokens}
    held = {sequence: constraint for sequence, constraint in constraints.items() if constraint}
    trees = [scheduled.tree for scheduled in batch if scheduled.sequence in held]
    results = dict(zip(held, masks_of(list(held.values()), trees, may_drop=True), strict=True))
    schedule = Schedule([], [])
    for scheduled in batch:
        sequence = scheduled.sequence
        masks = results.get(sequence)
        if isinstance(masks, BaseException):
            schedule.failures.append((sequence, masks))
            continue
        if masks:
            ratio_test = sequence.params.ratio_test
            scheduled.tree, scheduled.masks = pruned(scheduled.tree, masks, keep_first_forbidden=ratio_test)
        schedule.batch.append(scheduled)
    return schedule
