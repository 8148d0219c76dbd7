"""Chooses each step's rows. It works in plain integers, and knows nothing of models or tensors."""

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from autodeploy.core.rope_range import RopeRange
from autodeploy.runtime.adapters.pool import AdapterPool
from autodeploy.runtime.batch import NO_BATCH, Batch, addresses_of, places_of
from autodeploy.runtime.cache.manager import KVCacheManager
from autodeploy.runtime.grammar_masks import drop_forbidden_drafts
from autodeploy.runtime.request import Sequence
from autodeploy.runtime.row import Model
from autodeploy.runtime.spec_decode.manager import SpecDecodeManager
from autodeploy.runtime.step_budget import StepBudget


class SchedulerStats(NamedTuple):
    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0.0


class _MustWaitError(Exception):
    """Pages are short, and whom to preempt depends on the results of the step that is running."""


class Scheduler:
    """Continuous batching with chunked prefill: decoding sequences first, and each kind first come, first served.

    Sequences get pages as they grow. When none is left the youngest is preempted: it waits at the head of the queue,
    and resumes by running its tokens again, or from the prefix cache. The oldest is never preempted, and the pools hold
    any one sequence, so every sequence ends.

    `rope_switches` are the lengths beyond which a model changes its RoPE frequencies.
    """

    def __init__(
        self,
        kv_cache: KVCacheManager,
        spec_decode: SpecDecodeManager | None = None,
        *,
        max_batch_size: int,
        max_num_tokens: int,
        rope_switches: Collection[int] = (),
        adapters: AdapterPool | None = None,
    ) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # The oldest first. Batches share it, so it is replaced and never changed.
        self.stats = SchedulerStats()  # So is this, and any thread may read it.
        self.kv_cache = kv_cache
        self.spec_decode = spec_decode
        self.adapters = adapters
        self.unstarted: list[tuple[Sequence, Exception]] = []  # Those whose adapter could not be written, and why.
        self._drafter = spec_decode.drafter if spec_decode else None
        self.drafter_reads_roots = bool(self._drafter and self._drafter.reads_roots)
        self._max_batch_size = max_batch_size
        self._max_num_tokens = max_num_tokens
        self._rope_switches = rope_switches
        self._addresses = addresses_of([])  # Of the running sequences' rows.
        self._finished: dict[Sequence, bool] = {}  # Those yet to be removed, and whether each was aborted.
        self._has_preempted = False  # In the step that is being scheduled.

    def schedule(self, ahead_of: Batch | None = None) -> Batch:
        """The next step, with its drafts and all the pages that it writes.

        `ahead_of` is the step before, if that is still running. The batch is empty if its results must be waited for.
        """
        if ahead_of and self.spec_decode and self.spec_decode.needs_results(ahead_of):
            return NO_BATCH
        budget = StepBudget(self._max_num_tokens)
        try:
            batch = self._pick_rows(budget, ahead_of)
        except _MustWaitError:
            batch = NO_BATCH
        if batch and self.spec_decode:
            # Those that wait only for their turn to prefill will soon be decoding too.
            expected = min(len(self.running) + (0 if budget.rows else len(self.waiting)), self._max_batch_size)
            self.spec_decode.add_drafts(batch, budget, len(self.running), expected)
            if batch.watched and not ahead_of:
                drop_forbidden_drafts(batch, self.spec_decode)
        if batch and self.adapters:
            batch.adapter_slots = self.adapters.slots_of(batch.sequences)
        self._update_stats()
        return batch

    def restart(self, sequence: Sequence) -> None:
        """Has a running sequence prefill all its tokens again. It goes last, so that the others keep decoding."""
        self._stop([sequence])
        if self.spec_decode:
            self.spec_decode.forget(sequence)
        self._start(sequence)

    def on_finished(self, sequence: Sequence, *, was_aborted: bool) -> None:
        self._finished[sequence] = was_aborted

    def remove_finished(self) -> None:
        """Frees all that the finished sequences held."""
        if not self._finished:
            return
        self._stop([sequence for sequence in self.running if sequence in self._finished])
        for sequence, was_aborted in self._finished.items():
            if self.spec_decode:
                self.spec_decode.forget(sequence, shares_text=not was_aborted)
            sequence.release()
        self._finished = {}
        self._update_stats()

    def remove_aborted(self) -> None:
        """As `remove_finished`, for sequences that may still have been waiting."""
        self.waiting = deque(sequence for sequence in self.waiting if not sequence.finished)
        self.remove_finished()

    def _pick_rows(self, budget: StepBudget, ahead_of: Batch | None) -> Batch:
        self._has_preempted = False
        everyone = Batch.open(self.running, self._addresses, ahead_of, self._max_num_tokens, self.drafter_reads_roots)
        prefilling = [everyone.sequences[place] for place in places_of(everyone.is_prefilling)]
        batch = budget.fit_decoding(everyone)
        parts = []
        prefilled_pages: set[bytes] = set()
        if self._allocate_or_preempt(batch) and budget.may_prefill and (prefilling or self.waiting):
            parts = self._pick_prefills(prefilling, budget, ahead_of, prefilled_pages)
        if parts:
            batch = Batch.joined([batch, *parts])
        if self._has_preempted:
            batch = batch.only(batch.are_current().nonzero()[0])
        if ahead_of and np.count_nonzero(batch.source < 0):  # Those that follow on must come last.
            batch = batch.only(np.argsort(batch.source >= 0, kind="stable"))
        for part in parts:
            if part.is_current(0):
                part.sequences[0].on_scheduled(int(part.start[0]))
        batch.prefilled_pages = prefilled_pages
        return batch

    def _pick_prefills(
        self, prefilling: list[Sequence], budget: StepBudget, ahead_of: Batch | None, prefilled_pages: set[bytes]
    ) -> list[Batch]:
        """A batch of one for each sequence that gets a chunk of its prompt."""
        parts = []
        queue = deque(prefilling)
        while budget.rows and (sequence := queue.popleft() if queue else self._admit()):
            if self._has_preempted and sequence not in self.running:
                continue
            if not sequence.row.reach and sequence.row.num_cached[Model.TARGET] < sequence.row.length - 1:
                self._reuse_prefix(sequence)
                start = self.kv_cache.num_cached(sequence)
                next_page = self.kv_cache.page_hashes(sequence, start, start + 1, sequence.max_reusable_tokens)
                if prefilled_pages.intersection(next_page) or (ahead_of or NO_BATCH).prefilled_pages & set(next_page):
                    continue  # It is cheaper to share that page in a later step.
            part = Batch.open([sequence], None, ahead_of, self._max_num_tokens, self.drafter_reads_roots)
            if not budget.fit_prefill(part):
                continue
            if not part.num_rows[0] or not self._allocate_or_preempt(part):
                break
            budget.spend(part)
            parts.append(part)
            start, end = int(part.start[0]), int(part.start[0] + part.num_prefill[0])
            if end > start:
                prefilled_pages.update(self.kv_cache.page_hashes(sequence, start, end, sequence.row.length - 1))
        return parts

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) == self._max_batch_size:
            return None
        if (place := self.adapters.first_to_start(self.waiting) if self.adapters else 0) is None:
            return None
        sequence = self.waiting[place]
        del self.waiting[place]
        return sequence if self._start(sequence) else None

    def _start(self, sequence: Sequence) -> bool:
        """Returns False if its adapter could not be written, which costs no other sequence."""
        try:
            if self.adapters:
                self.adapters.add(sequence)
        except Exception as error:
            self.unstarted.append((sequence, error))
            return False
        self.running = [*self.running, sequence]
        self._addresses = np.concatenate([self._addresses, addresses_of([sequence])])
        sequence.start(RopeRange.around(sequence.row.length, self._rope_switches))
        self.kv_cache.add(sequence)
        if self.spec_decode:
            self.spec_decode.add(sequence)
        return True

    def _stop(self, sequences: list[Sequence]) -> None:
        """Takes running sequences out of the batch, and frees their pages."""
        leaving = set(sequences)
        self._addresses = self._addresses[np.array([sequence not in leaving for sequence in self.running], bool)]
        self.running = [sequence for sequence in self.running if sequence not in leaving]
        for sequence in sequences:
            sequence.row.epoch += 1
            sequence.row.has_run = sequence.row.reach = 0
            self.kv_cache.free(sequence)
            if self.adapters:
                self.adapters.free(sequence)

    def _reuse_prefix(self, sequence: Sequence) -> None:
        """A drafter that cannot lag must skip with the target. One that can skips as far as its own pages go."""
        may_read = sequence.row.length < sequence.row.read_limit
        if may_read and self._drafter and not self._drafter.may_lag(sequence.row.is_named):
            self.kv_cache.reuse_prefix(sequence, sequence.max_reusable_tokens, [Model.TARGET, Model.DRAFTER])
            return
        self.kv_cache.reuse_prefix(sequence, sequence.max_reusable_tokens, [Model.TARGET])
        if may_read:
            self.kv_cache.reuse_prefix(sequence, self.kv_cache.num_cached(sequence), [Model.DRAFTER])

    def _allocate_or_preempt(self, batch: Batch) -> bool:
        """Preempts younger sequences until each of these has its pages. Returns False if one had to go itself."""
        num_slots = batch.num_slots
        is_short = num_slots > batch.target_slots
        drafter_slots = self._drafter.slots_required(batch, num_slots) if self._drafter else None
        if drafter_slots is not None:
            is_short |= drafter_slots > batch.drafter_slots
        for place in places_of(is_short):
            sequence = batch.sequences[place]
            wanted = int(num_slots[place]), 0 if drafter_slots is None else int(drafter_slots[place])
            while batch.is_current(place) and not self.kv_cache.allocate_both(sequence, *wanted):
                self._preempt_youngest()
            if not batch.is_current(place):
                return False
        return True

    def _preempt_youngest(self) -> None:
        youngest = self.running[-1]
        if youngest.row.reach:
            raise _MustWaitError
        youngest.on_preempted()
        self._stop([youngest])
        self.waiting.appendleft(youngest)
        self._has_preempted = True

    def _update_stats(self) -> None:
        self.stats = SchedulerStats(len(self.running), len(self.waiting), self.kv_cache.usage)
