"""The engine's step: schedule, run, commit."""

from collections.abc import Iterable

from autodeploy.runtime.batch import Batch, ScheduledSequence
from autodeploy.runtime.model_runner import ModelRunner
from autodeploy.runtime.request import Sequence, SequenceUpdate
from autodeploy.runtime.scheduler import Scheduler
from autodeploy.runtime.statistics import Statistics
from autodeploy.runtime.step_inputs import build_inputs
from autodeploy.runtime.step_results import SequenceResult, read_results


class Engine:
    """Synchronous, and for one thread at a time. `EngineClient` gives it a thread of its own."""

    def __init__(self, runner: ModelRunner, scheduler: Scheduler) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.kv_cache = scheduler.kv_cache
        self.spec_decode = scheduler.spec_decode
        self.statistics = Statistics()
        # These two are replaced and never changed, so any thread may read them.
        self.in_flight: list[Sequence] = []  # Those in the step that is running.
        self.fault: BaseException | None = None  # What failed a step, until another succeeds.

    @property
    def has_unfinished(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, sequences: Iterable[Sequence]) -> None:
        if unfinished := [sequence for sequence in sequences if not sequence.finished]:
            self.statistics.count_arrivals(unfinished)
            self.scheduler.waiting += unfinished

    def step(self) -> list[SequenceUpdate]:
        """Runs the target once, and returns what that added to each sequence."""
        batch, failures = self.scheduler.schedule()
        updates = [self._end(sequence, error) for sequence, error in failures]
        sequences = self.in_flight = [scheduled.sequence for scheduled in batch]
        try:
            if batch:
                inputs = build_inputs(batch, self.kv_cache.page_tables(sequences))
                outputs = self.runner.execute(inputs)
                self.fault = None
                self._commit(batch, read_results(batch, outputs), updates)
        except BaseException as error:  # It reaches the callers whose sequences were in the step; the rest go on.
            if not isinstance(error, InterruptedError | MemoryError | Warning):
                self.fault = error
            updates += self._abort(sequences, None if isinstance(error, InterruptedError) else error)
        self.in_flight = []
        self.scheduler.remove_finished()
        self.statistics.count_updates(updates, sum(scheduled.num_prefill for scheduled in batch))
        return updates

    def abort(self, sequences: Iterable[Sequence], error: BaseException | None = None) -> list[SequenceUpdate]:
        updates = self._abort(sequences, error)
        self.statistics.count_updates(updates)
        return updates

    def abort_all(self, error: BaseException | None = None) -> list[SequenceUpdate]:
        return self.abort([*self.scheduler.running, *self.scheduler.waiting], error)

    def _abort(self, sequences: Iterable[Sequence], error: BaseException | None) -> list[SequenceUpdate]:
        updates = [self._end(sequence, error) for sequence in sequences if not sequence.finished]
        self.scheduler.remove_aborted()
        return updates

    def _commit(self, batch: Batch, results: list[SequenceResult], updates: list[SequenceUpdate]) -> None:
        for scheduled, result in zip(batch, results, strict=True):
            try:
                if update := self._commit_sequence(scheduled, result):
                    updates.append(update)
            except BaseException as error:  # Such as logits that are not finite, or a panic in a grammar's library.
                updates.append(self._end(scheduled.sequence, error))
        if self.spec_decode:
            self.spec_decode.finish_step(batch)

    def _commit_sequence(self, scheduled: ScheduledSequence, result: SequenceResult) -> SequenceUpdate | None:
        """Takes the accepted tokens, keeps their KV cache entries, and prepares the next drafts."""
        sequence = scheduled.sequence
        if sequence.request.on_hidden_states and result.hidden_states is not None:
            sequence.request.on_hidden_states(scheduled.num_cached, result.hidden_states)
        sequence.prompt_logprobs += result.prompt_logprobs
        update = sequence.accept(scheduled.tree, result.verified) if scheduled.tree.tokens else None
        num_new = len(update.token_ids) if update else 0
        self.kv_cache.advance(sequence, scheduled.num_cached + scheduled.num_prefill + num_new)
        if self.spec_decode:
            if update and update.trace:
                update.trace.sources.extend(self.spec_decode.sources(scheduled))
            self.spec_decode.commit(scheduled, result, num_new)
        if sequence.has_outgrown_rope and not sequence.finished:
            self.scheduler.restart(sequence)
            if self.spec_decode:
                self.spec_decode.forget(sequence)
        return update

    def _end(self, sequence: Sequence, error: BaseException | None) -> SequenceUpdate:
        update = sequence.abort(error)
        if self.spec_decode:
            self.spec_decode.forget(sequence)
        return update
