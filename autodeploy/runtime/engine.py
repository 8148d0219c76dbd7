"""The engine's step: schedule, run, commit."""

from collections.abc import Iterable
from typing import NamedTuple

from autodeploy.core.step import StepOutputs
from autodeploy.core.step_inputs import StepInputs
from autodeploy.runtime.batch import Batch, Ending, places_of
from autodeploy.runtime.grammar_masks import fill_masks
from autodeploy.runtime.model_runner import ModelRunner, StartedStep, follow_on
from autodeploy.runtime.request import Sequence, SequenceUpdate
from autodeploy.runtime.scheduler import Scheduler
from autodeploy.runtime.statistics import Statistics
from autodeploy.runtime.step_inputs import InputBuilder
from autodeploy.runtime.step_results import Event, StepResults, not_finite_error


class _Step(NamedTuple):
    """A step that has been started, and not yet committed."""

    batch: Batch
    inputs: StepInputs
    started: StartedStep
    earlier_fault: BaseException | None


class Engine:
    """Synchronous, and for one thread at a time. `EngineClient` gives it a thread of its own."""

    def __init__(self, runner: ModelRunner, scheduler: Scheduler, vocab_size: int) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.kv_cache = scheduler.kv_cache
        self.spec_decode = scheduler.spec_decode
        self.statistics = Statistics()
        self.weights_version = 0  # It changes only while the engine has no sequence.
        # These two are replaced and never changed, so any thread may read them.
        self.in_flight: list[Sequence] = []  # Those in the latest step, while it is running.
        self.fault: BaseException | None = None  # What failed a step, until another succeeds.
        self._builders = InputBuilder(vocab_size), InputBuilder(vocab_size)  # Steps that overlap take them in turn.
        self._running: _Step | None = None
        self._updates: list[SequenceUpdate] = []

    @property
    def has_unfinished(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._running)

    def add(self, sequences: Iterable[Sequence]) -> None:
        if unfinished := [sequence for sequence in sequences if not sequence.finished]:
            self.statistics.count_arrivals(unfinished)
            for sequence in unfinished:
                sequence.weights_version = self.weights_version
            self.scheduler.waiting += unfinished

    def step(self) -> list[SequenceUpdate]:
        """Runs the target once. Returns the updates of the sequences that stream, ask for more than tokens, or end.

        A runner that `runs_ahead` is left running that step, and the updates are those of the step before.
        """
        earlier = self._running
        batch = self.scheduler.schedule(earlier and earlier.batch)
        while self.scheduler.unstarted:
            self._end(*self.scheduler.unstarted.pop())
        step = self._running = self._start(batch) if batch else None
        try:
            outputs = self._commit(earlier) if earlier else None
            if step:
                self._complete_inputs(step, outputs)
            if step and not self.runner.runs_ahead:
                self._running = None
                self._commit(step)
        except BaseException as error:  # The later step rests on the earlier one's results, so both are lost.
            self._running = None
            self._fail([lost.batch for lost in (earlier, step) if lost], error)
        self.in_flight = batch.sequences if self._running else []
        return self._take_updates()

    def abort(self, sequences: Iterable[Sequence], error: BaseException | None = None) -> list[SequenceUpdate]:
        for sequence in sequences:
            self._end(sequence, error)
        self.scheduler.remove_aborted()
        return self._take_updates()

    def abort_all(self, error: BaseException | None = None) -> list[SequenceUpdate]:
        self._running = None
        self.in_flight = []
        return self.abort([*self.scheduler.running, *self.scheduler.waiting], error)

    def _start(self, batch: Batch) -> _Step | None:
        self.in_flight = batch.sequences
        try:
            if self._running:
                self._builders = self._builders[1], self._builders[0]
            inputs = self._builders[0].build(batch, self.kv_cache.page_tables(batch))
            if self.spec_decode:
                self.spec_decode.start_step(batch, inputs)
            return _Step(batch, inputs, self.runner.start(inputs), self.fault)
        except BaseException as error:
            self._fail([batch], error)
            return None

    def _complete_inputs(self, step: _Step, earlier_outputs: StepOutputs | None) -> None:
        """Learns the trees that the device has chosen, and computes their masks while it runs the forward pass."""
        batch, inputs, started, _ = step
        if earlier_outputs and inputs.follows is not None:
            follow_on(inputs, earlier_outputs)
            batch.num_nodes = inputs.spans[:, 1] - batch.num_prefill
        if len(inputs.masks):
            for sequence, error in fill_masks(batch, inputs):
                self._end(sequence, error)
            started.send_masks()

    def _commit(self, step: _Step) -> StepOutputs:
        """Takes the accepted tokens, keeps their KV cache entries, and prepares the next drafts."""
        batch, inputs, started, earlier_fault = step
        outputs = started.wait()
        if self.fault is earlier_fault:  # One that came after this step had started may still be there.
            self.fault = None
        results = StepResults(batch, inputs, outputs)
        if batch.watched:
            for sequence, error in results.read_tokens():
                self._end(sequence, error)
        self.statistics.count_step(results.commit_tokens(drafter_reads_roots=self.scheduler.drafter_reads_roots))
        for place in places_of(batch.only_streams):
            self._updates.append(batch.sequences[place].update(has_ended=False))
        leaving = [event.sequence for event in results.events() if self._attend_to(event, results)]
        if self.spec_decode:
            self.spec_decode.commit(batch, outputs)
        if leaving:
            self.scheduler.remove_finished()
            for sequence in leaving:
                if not sequence.finished:
                    self.scheduler.restart(sequence)
        return outputs

    def _attend_to(self, event: Event, results: StepResults) -> bool:
        """Does what has come up for one sequence. Returns whether it has ended, or must start again."""
        place, sequence, num_new, ending = event
        row = sequence.row
        try:
            if ending == Ending.NOT_FINITE:
                raise not_finite_error(sequence)
            self.kv_cache.note_progress(sequence)
            if num_new and row.steps == 1:
                self.statistics.count_first_token(sequence)
            update = None
            if row.has_more_outputs:
                update = results.full_update(place)
            elif ending or (num_new and row.streams):
                update = sequence.update(has_ended=bool(ending))
            if update:
                self._send(sequence, update)
        except BaseException as error:  # It reaches this caller alone.
            self._end(sequence, error)
        return sequence.finished or sequence.has_outgrown_rope

    def _send(self, sequence: Sequence, update: SequenceUpdate) -> None:
        self._updates.append(update)
        if update.trace and self.spec_decode:
            update.trace.sources.extend(self.spec_decode.sources(sequence, update.trace))
        if update.finish:
            self.statistics.count_end(sequence, update)
            self.scheduler.on_finished(sequence, was_aborted=update.finish.finish_reason == "abort")

    def _end(self, sequence: Sequence, error: BaseException | None) -> None:
        if not sequence.finished:
            sequence.row.epoch += 1  # No step that is under way gives it anything more.
            self._send(sequence, sequence.abort(error))

    def _fail(self, batches: list[Batch], error: BaseException) -> None:
        """The error reaches the callers whose sequences were in those steps. The rest go on."""
        if not isinstance(error, InterruptedError | MemoryError | Warning):
            self.fault = error
        for batch in batches:
            for sequence in batch.sequences:
                self._end(sequence, None if isinstance(error, InterruptedError) else error)

    def _take_updates(self) -> list[SequenceUpdate]:
        self.scheduler.remove_finished()
        updates, self._updates = self._updates, []
        return updates
