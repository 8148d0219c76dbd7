"""Keeps each sequence's drafts between steps, and gives a step those that it will verify."""

import numpy as np

from autodeploy.core.outputs import TraceEntry
from autodeploy.core.speculative import DecodingConfig
from autodeploy.core.step import Proposal, StepOutputs, Tree
from autodeploy.core.step_inputs import StepInputs
from autodeploy.core.tree import MAX_DEPTH
from autodeploy.runtime.batch import Batch, places_of
from autodeploy.runtime.cache.manager import KVCacheManager
from autodeploy.runtime.model_runner import ModelRunner
from autodeploy.runtime.request import Sequence
from autodeploy.runtime.spec_decode.acceptance import AcceptanceStats
from autodeploy.runtime.spec_decode.drafter_scheduler import DrafterScheduler
from autodeploy.runtime.spec_decode.drafts import Drafts, Findings, candidates_of, no_candidates
from autodeploy.runtime.spec_decode.monitor import DrafterMonitor, is_monitored
from autodeploy.runtime.spec_decode.planner import Planner
from autodeploy.runtime.spec_decode.step_timer import StepTimer
from autodeploy.runtime.spec_decode.suffixes import SuffixIndexes
from autodeploy.runtime.step_budget import StepBudget

# Waiting for a step's results leaves the device idle for about this share of a step.
_COST_OF_WAITING = 0.15
_EMPTY_LOOKUPS_PER_REPORT = 16
_NO_NODES = np.zeros(MAX_DEPTH, np.int64)


class SpecDecodeManager:
    """Drafts come from the drafter's passes at the end of a step, and from the suffix index between steps.

    So a step that is started before the last has ended verifies only the drafter's.
    """

    def __init__(
        self,
        config: DecodingConfig,
        drafter: DrafterScheduler | None,
        kv_cache: KVCacheManager,
        runner: ModelRunner,
        vocab_size: int,
    ) -> None:
        drafter_depth = drafter.shape.depth if drafter else 0
        self.drafter = drafter
        self.planner = Planner(drafter_depth, runner.row_buckets) if config.is_automatic else None
        self.timer = StepTimer(runner)
        self.monitor = DrafterMonitor()
        self.drafts = Drafts(config, drafter_depth, self.planner.acceptance if self.planner else AcceptanceStats())
        self._config = config
        self._kv_cache = kv_cache
        self._vocab_size = vocab_size
        self._suffixes = SuffixIndexes(config.suffixes) if config.suffixes else None
        self._draft_probs: dict[Sequence, np.ndarray] = {}  # What drafts were drawn from, under rejection sampling.
        self._findings = Findings()  # Of the last step that was committed.
        self._max_depth = MAX_DEPTH  # At the present load.
        self._num_steps = 0
        self._num_empty_lookups = 0  # Those of which the planner has yet to be told.

    def add(self, sequence: Sequence) -> None:
        """Call it on each admission. A sequence that was preempted still has its drafts."""
        if not sequence.params.speculate or sequence in self.drafts:
            return
        self.drafts.add(sequence)
        sequence.row.is_monitored = is_monitored(sequence)
        if self.drafter:
            sequence.row.read_limit = self.drafter.read_limit(sequence)
        if self._suffixes:
            self._suffixes.add(sequence)

    def forget(self, sequence: Sequence, *, shares_text: bool = False) -> None:
        """Drops what is kept for a sequence. With `shares_text`, later ones may draft from its text."""
        if self._suffixes:
            self._suffixes.forget(sequence)
            if shares_text and sequence in self.drafts:
                self._suffixes.share_text(sequence)
        self.drafts.forget(sequence)
        self._draft_probs.pop(sequence, None)

    def forget_drafter(self) -> None:
        """Drafts are judged afresh, as they must be once either model has new weights."""
        self.monitor.start_over()
        if self.planner:
            self.planner.start_over()

    def forget_texts(self) -> None:
        """No later sequence drafts from those that have finished."""
        if self._suffixes:
            self._suffixes.forget_pools()

    def needs_results(self, running: Batch) -> bool:
        """Whether the next step should wait for this one's tokens. The latest suffix drafts stand in for its own."""
        suffixes_pay = self._findings.suffix_gain > _COST_OF_WAITING * self._findings.expected_tokens
        if suffixes_pay and (not self.planner or self.planner.policy.drafts_pay):
            return True
        return bool((self.drafter and self.drafter.awaits_tokens) or np.count_nonzero(running.is_named))

    def add_drafts(self, batch: Batch, budget: StepBudget, num_running: int, expected_batch_size: int) -> None:
        """Completes a batch with the planner's drafts, which preempt nobody, and with the drafter's plans."""
        self._max_depth = int(min(self._config.depth_limit(num_running), MAX_DEPTH))
        if self._max_depth < MAX_DEPTH:
            self._cut_deep_trees(batch)
        if self.planner:
            self.planner.set_load(expected_batch_size)
            if self._max_depth:
                self._add_planned_drafts(self.planner, batch, budget.spent_rows, budget.spare_rows)
        if self.drafter:
            self.drafter.add_plans(batch, self._max_depth, self.planner)

    def tree_of(self, batch: Batch, place: int) -> Tree:
        """The tree of a sequence that has drafts in the batch, and does not follow on."""
        return self.drafts.tree(batch.sequences[place]).first(batch.num_nodes[place])

    def keep_nodes(self, batch: Batch, place: int, kept: list[int]) -> None:
        """Leaves only these nodes in that tree. They must rise, and include their parents."""
        if kept[-1] >= len(kept):
            self.drafts.put_first(batch.sequences[place], kept)
        batch.num_nodes[place] = len(kept)

    def start_step(self, batch: Batch, inputs: StepInputs) -> None:
        """Gives the inputs what the drafts under rejection sampling were drawn from, and starts the planner's clock."""
        if self._draft_probs:
            drawn = [(place, self._draft_probs.get(sequence)) for place, sequence in batch.watched]
            rows = [probs[: max(batch.num_nodes[place] - 1, 0)] for place, probs in drawn if probs is not None]
            if any(map(len, rows)):
                inputs.draft_probs = np.concatenate(rows)
        if self.planner:
            self.timer.start(batch, len(inputs.tokens))

    def sources(self, sequence: Sequence, trace: TraceEntry) -> list[dict[str, float]]:
        """The probability that each source gave each node of a step's tree. Call it before `commit`."""
        return self.drafts.sources(sequence, Tree(trace.tokens, trace.parents))

    def commit(self, batch: Batch, outputs: StepOutputs) -> None:
        """Learns from the tokens that the sequences have just gained, and prepares their next drafts."""
        self._num_steps += 1
        all_look = not self.planner or self.planner.policy.drafts_pay
        probe = None if all_look else self._num_steps % len(batch)
        self._findings = self.drafts.renew(batch, outputs.proposal, self._max_depth, probe)
        if batch.watched:
            self._keep_draft_probs(batch, outputs.proposal)
        if self.planner:
            self._teach(self.planner, batch)
        if self.drafter:
            self.monitor.add(self._findings)

    def _teach(self, planner: Planner, batch: Batch) -> None:
        fed_nodes = _NO_NODES if self.drafter else None
        if not self._findings.num_with_drafts:
            self._num_empty_lookups += int(self._findings.num_looked)
        if self._num_empty_lookups >= (1 if self._findings.num_with_drafts else _EMPTY_LOOKUPS_PER_REPORT):
            planner.observe_trees(*no_candidates(self._num_empty_lookups))
            self._num_empty_lookups = 0
        if self._findings.num_with_drafts:
            candidates = candidates_of(batch, batch.has_looked.nonzero()[0])
            planner.observe_trees(*candidates)
            fed_nodes = candidates.fed_nodes.sum(0) if self.drafter else None
        if cost := self.timer.stop(batch, fed_nodes):
            planner.observe_step(cost)

    def _cut_deep_trees(self, batch: Batch) -> None:
        """They may have been drafted in a smaller batch."""
        for place in places_of((batch.tree_depth > self._max_depth) & (batch.num_nodes > 1) & (batch.is_named == 0)):
            if batch.source[place] >= 0:
                batch.num_nodes[place] = 1
            else:
                depths = self.tree_of(batch, place).depths()
                self.keep_nodes(batch, place, [node for node, depth in enumerate(depths) if depth <= self._max_depth])

    def _add_planned_drafts(self, planner: Planner, batch: Batch, rows: int, spare_rows: int) -> None:
        """It chooses among the drafts that the host has. The device chooses the others, within a budget."""
        if self._findings.num_with_drafts and len(offering := (batch.num_offers * batch.num_nodes).nonzero()[0]):
            counts = planner.choose_drafts(candidates_of(batch, offering).accept_probs, rows, spare_rows)
            added = self._add_nodes(batch, offering, counts)
            rows, spare_rows = rows + added, spare_rows - added
        if self.drafter and len(awaiting := ((batch.source >= 0) & (batch.tree_depth > 0)).nonzero()[0]):
            count = min(planner.draft_budget(len(awaiting), rows, spare_rows), self.drafter.shape.drafts)
            self._add_nodes(batch, awaiting, np.full(len(awaiting), count))

    def _add_nodes(self, batch: Batch, places: np.ndarray, counts: np.ndarray) -> int:
        """Adds so many drafts to each of these trees, where there are pages for them. Returns how many were added."""
        if not np.count_nonzero(counts):
            return 0
        batch.num_nodes[places] += counts
        slots = batch.num_slots
        is_short = slots > batch.target_slots
        drafter_slots = self.drafter.slots_required(batch, slots) if self.drafter else np.zeros_like(slots)
        is_short |= drafter_slots > batch.drafter_slots
        for at in places_of(is_short[places] & (counts > 0)):
            place = places[at]
            if not self._kv_cache.allocate_both(batch.sequences[place], int(slots[place]), int(drafter_slots[place])):
                batch.num_nodes[place] -= counts[at]
                counts[at] = 0
        return sum(counts.tolist())

    def _keep_draft_probs(self, batch: Batch, proposal: Proposal | None) -> None:
        tested = [(place, sequence) for place, sequence in batch.watched if sequence.params.ratio_test]
        for number, (place, sequence) in enumerate(tested):
            if not (batch.num_new[place] and sequence in self.drafts):
                continue
            drafts = self.drafts.nodes(sequence)["token"][1:]
            if proposal and len(drafts):
                self._draft_probs[sequence] = np.split(proposal.probabilities, len(tested))[number]
            else:  # A suffix draft is certain.
                self._draft_probs[sequence] = (drafts[:, None] == np.arange(self._vocab_size)).astype(np.float32)
