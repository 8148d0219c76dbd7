"""Keeps each sequence's drafts between steps, and gives a step those that it will verify."""

import math
from collections import Counter
from collections.abc import Sequence as Items
from dataclasses import dataclass

import torch
from torch.nn import functional

from autodeploy.core.speculative import DecodingConfig
from autodeploy.core.step import ScoredTree, Tree
from autodeploy.core.tree import MAX_DEPTH
from autodeploy.runtime.batch import Batch, ScheduledSequence
from autodeploy.runtime.cache.manager import KVCacheManager
from autodeploy.runtime.model_runner import ModelRunner
from autodeploy.runtime.request import Sequence
from autodeploy.runtime.spec_decode.acceptance import Candidate, merge, tree_of
from autodeploy.runtime.spec_decode.drafter_scheduler import NAMED_RULE_DEPTH, DrafterScheduler, is_exact
from autodeploy.runtime.spec_decode.monitor import DrafterMonitor
from autodeploy.runtime.spec_decode.planner import Planner
from autodeploy.runtime.spec_decode.step_timer import StepTimer
from autodeploy.runtime.spec_decode.suffixes import SuffixDrafter
from autodeploy.runtime.step_results import Drafted, SequenceResult


@dataclass(slots=True)
class _Drafts:
    """What a sequence's next step may verify: a fixed tree, or the candidates that the planner chooses from."""

    tree: Tree | None = None
    draft_probs: torch.Tensor | None = None
    candidates: Items[Candidate] = ()
    model: ScoredTree | None = None  # What each source proposed.
    suffix: ScoredTree | None = None


class SpecDecodeManager:
    """Drafts come from the drafter's passes at the end of a step, and from the suffix index between steps."""

    def __init__(
        self,
        config: DecodingConfig,
        drafter: DrafterScheduler | None,
        kv_cache: KVCacheManager,
        runner: ModelRunner,
        vocab_size: int,
    ) -> None:
        self.drafter = drafter
        self.planner = Planner(drafter is not None, runner.row_buckets) if config.is_automatic else None
        self.timer = StepTimer(runner)
        self.monitor = DrafterMonitor()
        self._config = config
        self._kv_cache = kv_cache
        self._vocab_size = vocab_size
        self._suffixes = SuffixDrafter(config.suffixes) if config.suffixes else None
        self._suffix_depth = (config.suffixes and config.suffixes.max_draft_len) or config.max_draft_len
        if drafter and not config.is_automatic:
            self._suffix_depth = self._suffix_depth or drafter.shape.depth
        self._drafts: dict[Sequence, _Drafts] = {}
        self._max_depth = MAX_DEPTH  # At the present load.
        self._probe: Sequence | None = None  # The one sequence that looks for drafts even when they do not pay.
        self._num_steps = 0

    def fixed_tree(self, sequence: Sequence) -> Tree | None:
        """The tree that the sequence must verify next, unless the planner chooses it."""
        drafts = self._drafts.get(sequence)
        return drafts.tree if drafts else None

    def add_drafts(self, batch: Batch, spare_rows: int, num_running: int, expected_batch_size: int) -> None:
        """Completes a batch with the planner's drafts, which preempt nobody, and with the drafter's plans."""
        if not batch:
            return
        self._max_depth = int(min(self._config.depth_limit(num_running), MAX_DEPTH))
        verifying = [(s, self._drafts[s.sequence]) for s in batch if s.tree.tokens and s.sequence in self._drafts]
        for scheduled, drafts in verifying:
            scheduled.draft_probs = drafts.draft_probs
            if len(scheduled.tree.tokens) - 1 > self._max_depth and is_exact(scheduled.sequence):
                depths = scheduled.tree.depths()  # It may have been drafted in a smaller batch.
                scheduled.tree = scheduled.tree.only([n for n, depth in enumerate(depths) if depth <= self._max_depth])
        if self.planner:
            self.planner.set_load(expected_batch_size)
            self._num_steps += 1
            self._probe = batch[self._num_steps % len(batch)].sequence
            self._add_planned_drafts(self.planner, verifying, sum(s.num_rows for s in batch), spare_rows)
        if self.drafter:
            self.drafter.add_plans(batch, self._max_depth, self.planner)
        if self.planner:
            self.timer.start(batch)

    def sources(self, scheduled: ScheduledSequence) -> list[dict[str, float]]:
        """For a trace: the probability that each source gave each node of a step's tree. Call it before `commit`."""
        drafts = self._drafts[scheduled.sequence]
        sources: list[dict[str, float]] = [{} for _ in scheduled.tree.tokens]
        for name, scored in (("drafter", drafts.model), ("suffix", drafts.suffix)):
            for node, prob in scored.probs_in(scheduled.tree).items() if scored else ():
                sources[node][name] = 0.0 if math.isnan(prob) else prob
        return sources

    def commit(self, scheduled: ScheduledSequence, result: SequenceResult, num_new: int) -> None:
        """Learns from the `num_new` tokens that a sequence has just gained, and prepares its next drafts."""
        sequence = scheduled.sequence
        if self.drafter:
            self.drafter.commit(scheduled, len(sequence.tokens) - num_new + len(result.verified.tokens))
        self.monitor.is_finite &= result.drafted.is_finite
        if not (num_new and sequence.params.speculate):
            return
        new_tokens = sequence.tokens[-num_new:]
        if drafts := self._drafts.pop(sequence, None):
            if drafts.model and len(drafts.model.probs) > 1:
                self.monitor.add(sequence, drafts.model.tree.tokens[1], new_tokens[0])
            if drafts.candidates:
                drafts.candidates[0].learn(new_tokens)
        if sequence.finished:
            if self._suffixes:
                self._suffixes.finish(sequence, sequence.tokens, sequence.request.cache_salt)
            self.forget(sequence)
            return
        model = result.drafted.scored
        if self.planner and is_exact(sequence):
            drafts = self._candidates(self.planner, scheduled, model, num_new)
        else:
            drafts = self._fixed_drafts(sequence, result.drafted)
        if drafts:
            drafts.model = model
            self._drafts[sequence] = drafts

    def finish_step(self, batch: Batch) -> None:
        self._probe = None
        if self.planner and (cost := self.timer.stop(batch)):
            self.planner.observe_step(cost)
        self.monitor.warn_once()

    def forget(self, sequence: Sequence) -> None:
        """Drops what is kept for a sequence."""
        self._drafts.pop(sequence, None)
        if self._suffixes:
            self._suffixes.forget(sequence)

    def _add_planned_drafts(
        self, planner: Planner, verifying: list[tuple[ScheduledSequence, _Drafts]], rows: int, spare_rows: int
    ) -> None:
        offers = [
            (scheduled, [node for node in drafts.candidates if node.depth <= self._max_depth])
            for scheduled, drafts in verifying
            if drafts.candidates
        ]
        accept_probs = [[node.accept_prob for node in nodes[1:]] for _, nodes in offers]
        counts = planner.choose_drafts(accept_probs, rows, spare_rows)
        for (scheduled, nodes), count in zip(offers, counts, strict=True):
            if count and self._allocate_drafts(scheduled, count):
                scheduled.tree = tree_of(nodes[: 1 + count])

    def _allocate_drafts(self, scheduled: ScheduledSequence, count: int) -> bool:
        if self.drafter and self.drafter.must_read(scheduled.sequence) and not self.drafter.allocate(scheduled, count):
            return False
        return self._kv_cache.allocate(scheduled.sequence, scheduled.num_slots + count)

    def _candidates(
        self, planner: Planner, scheduled: ScheduledSequence, model: ScoredTree | None, num_new: int
    ) -> _Drafts | None:
        sequence = scheduled.sequence
        is_looking = planner.policy.drafts_pay or num_new > 1 or sequence is self._probe
        suffix = self._look_up(sequence) if is_looking or sequence.request.prediction else None
        if not (model or suffix):
            return None
        fed_nodes: Counter[int] = Counter()
        if model:
            depths = model.tree.depths()
            fed_nodes.update(depths[parent] for parent in {0, *model.tree.parents[1:]})
            self.timer.on_drafted(num_new, fed_nodes)
        candidates = merge(sequence.tokens[-1], model, suffix, planner.acceptance)
        planner.observe_tree(candidates, fed_nodes)
        return _Drafts(candidates=candidates, suffix=suffix)

    def _fixed_drafts(self, sequence: Sequence, drafted: Drafted) -> _Drafts:
        tree = drafted.scored.tree if drafted.scored else Tree.root(sequence.tokens[-1])
        if is_exact(sequence):
            suffix = self._look_up(sequence, num_drafted=len(tree.tokens) - 1)
            return _Drafts(tree.joined(suffix.tree) if suffix else tree, suffix=suffix)
        if self.drafter or not (suffix := self._look_up(sequence)):
            return _Drafts(tree, drafted.draft_probs)
        if not sequence.params.ratio_test:
            return _Drafts(suffix.tree, suffix=suffix)
        certain = functional.one_hot(torch.tensor(suffix.tree.tokens), self._vocab_size)[1:].float()
        return _Drafts(suffix.tree, certain, suffix=suffix)

    def _look_up(self, sequence: Sequence, num_drafted: int = 0) -> ScoredTree | None:
        """The sequence's suffix drafts. Under a named rule, they are a chain from its own text, whatever the load."""
        if not (self._suffixes and self._config.suffixes):
            return None
        depth = self._suffix_depth or (MAX_DEPTH if is_exact(sequence) else NAMED_RULE_DEPTH)
        # The last token needs no draft, and the KV cache need not have room beyond it.
        room = sequence.request.max_length - 1 - len(sequence.tokens) - num_drafted
        num_drafts = min(self._config.suffixes.max_total_draft_tokens or depth, room)
        if is_exact(sequence):
            depth = min(depth, self._max_depth)
        if not depth:
            return None
        capacity = sequence.request.max_length
        if prediction := sequence.request.prediction:
            self._suffixes.predict(sequence, sequence.request.prompt, prediction, capacity)
        alone = not is_exact(sequence)
        salt = sequence.request.cache_salt
        return self._suffixes.draft(sequence, sequence.tokens, capacity, num_drafts, depth, alone=alone, salt=salt)
