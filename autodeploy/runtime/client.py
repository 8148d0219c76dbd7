"""The engine as other threads see it, and the thread that steps it."""

import abc
import atexit
import contextlib
import dataclasses
import os
import random
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch

from autodeploy.base.errors import RankError
from autodeploy.core.metrics import Metric
from autodeploy.core.sampling import SamplingParams
from autodeploy.runtime.distributed.lockstep import Follower, Leader
from autodeploy.runtime.engine import Engine
from autodeploy.runtime.input_processor import CheckedRequest, InputProcessor, PreparedRequest
from autodeploy.runtime.output import processor
from autodeploy.runtime.output.stream import RequestStream
from autodeploy.runtime.request import Sequence, SequenceUpdate
from autodeploy.runtime.scheduler import SchedulerStats
from autodeploy.runtime.statistics import Statistics
from autodeploy.runtime.weight_changes import (
    EngineMemory,
    MustFinish,
    WeightChanges,
    WeightState,
    check_level,
    checked_tags,
)
from autodeploy.text.prompts import Encoded

T = TypeVar("T")
S = TypeVar("S")
DeliverStep = Callable[[list[SequenceUpdate]], None]

SHUT_DOWN = "this LLM has been shut down"
_FORKED = (
    "this LLM cannot run in a forked process, since it was busy at the fork, or uses a GPU or several ranks: "
    "make the LLM in this process, or use multiprocessing's 'spawn' method"
)
_SECONDS_TO_SETTLE = 1
_CLIENTS: "weakref.WeakSet[EngineClient]" = weakref.WeakSet()


@atexit.register
def _shut_all_down() -> None:
    """A thread that is still inside torch when the interpreter ends would abort the process."""
    for client in list(_CLIENTS):
        client.shutdown()


def _before_fork() -> None:
    """An engine whose last request has just ended is given the moment that its threads need to end too."""
    for client in list(_CLIENTS):
        if (engine := client.engine) and not engine.has_unfinished and (thread := client._thread):
            thread.join(_SECONDS_TO_SETTLE)


def _after_fork() -> None:
    for client in list(_CLIENTS):
        client._survive_fork()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


@dataclasses.dataclass
class _Pause:
    """A caller's wish to have the engine to itself."""

    must_finish: MustFinish | None  # `None` stands for all sequences.
    held: list[Sequence] = dataclasses.field(default_factory=list)  # Those that have arrived since.
    has_begun: bool = False  # Whether the engine's thread is waiting for its end.

    def may_begin(self, engine: Engine) -> bool:
        sequences = *engine.scheduler.running, *engine.scheduler.waiting
        return self.must_finish is not None and not any(map(self.must_finish, sequences))


class Client(abc.ABC, Generic[S]):
    """What callers need of an engine, in this process or in another. `S` is what stands for a request's sequences."""

    def __init__(self, input_processor: InputProcessor) -> None:
        self.input_processor = input_processor
        self.encoder = input_processor.encoder
        self.token_text = input_processor.token_text
        self.has_suffix_drafts = input_processor.has_suffix_drafts
        self._seeds: random.Random | None = None
        self._closed_as: str | None = None  # Why it takes no more requests.

    def seed_requests(self, seed: int) -> None:
        """From now on, a request that samples without a seed takes the next of a series that this one fixes."""
        self._seeds = random.Random(int(seed))

    def prepare(
        self, prompt: Encoded, params: Any, *, streaming: bool, running_metrics: bool = True, lora_request: Any = None
    ) -> PreparedRequest[S]:
        """Checks a request. It may take seconds over a grammar or an image.

        Without `running_metrics`, an output's metrics may be out of date until the request has finished.
        """
        self.check_open()
        if self._seeds and isinstance(params, SamplingParams) and params.seed is None:
            params = dataclasses.replace(params)  # It checks the fields that have been assigned.
            params.seed = None if params._is_greedy else self._seeds.getrandbits(64)
        checked = self.input_processor.checked(
            prompt, params, streaming=streaming, running_metrics=running_metrics, lora_request=lora_request
        )
        return self._prepare(checked, prompt)

    def start(self, prompt: Encoded, params: Any, *, streaming: bool, lora_request: Any = None) -> RequestStream:
        prepared = self.prepare(prompt, params, streaming=streaming, lora_request=lora_request)
        self.submit(prepared.sequences)
        return prepared.stream

    @property
    def is_sleeping(self) -> bool:
        return False

    @property
    def refusal(self) -> BaseException | None:
        """Why `submit` would refuse a request for now: the engine is asleep, or lacks some of its weights."""
        return None

    def check_open(self) -> None:
        if self._closed_as:
            raise RuntimeError(self._closed_as)

    @abc.abstractmethod
    def submit(self, sequences: Iterable[S], arrived_at: float | None = None) -> None:
        """Adds sequences, which reach the scheduler together. Their latencies count from now, or from `arrived_at`."""

    @abc.abstractmethod
    def metrics(self, model: str) -> list[Metric]: ...

    @property
    @abc.abstractmethod
    def failure(self) -> BaseException | None:
        """Why it cannot serve: a shutdown, a lost rank, or a fault that no step has since got past."""

    @abc.abstractmethod
    def _prepare(self, checked: CheckedRequest, prompt: Encoded) -> PreparedRequest[S]: ...


class EngineClient(Client[Sequence]):
    """The client of an engine in this process. Any thread may call it, and no step blocks a call.

    Callers leave arrivals and aborts here, and the engine's thread takes them between steps. That thread lives while
    there are requests. With `overlap`, a second one makes and delivers the text. A follower rank has no `engine`.
    """

    def __init__(
        self,
        engine: Engine | None,
        input_processor: InputProcessor,
        *,
        overlap: bool = True,
        lockstep: Leader | Follower | None = None,
        memory: EngineMemory | None = None,
    ) -> None:
        super().__init__(input_processor)
        self.engine = engine
        self.is_follower = isinstance(lockstep, Follower)
        self._overlap = overlap
        self._deliver: DeliverStep = processor.deliver
        self._lockstep = lockstep
        self._statistics = engine.statistics if engine else Statistics()
        self._changes = WeightChanges(memory, engine, input_processor.image_cache) if memory else None

        self._lock = threading.RLock()  # Guards all that follows, and `_closed_as`.
        self._changed = threading.Condition(self._lock)
        self._pause: _Pause | None = None
        self._arrivals: list[Sequence] = []
        self._refused: list[tuple[list[Sequence], BaseException]] = []  # Among the arrivals.
        self._aborted: set[Sequence] = set()
        self._num_threads = 1
        self._thread: threading.Thread | None = None
        self._is_stepping = False
        _CLIENTS.add(self)

    def deliver_by(self, deliver: DeliverStep) -> None:
        """Before any request: the engine's thread is to give each step's updates to this, in place of their callers."""
        self._deliver = deliver
        self._overlap = False

    def submit(self, sequences: Iterable[Sequence], arrived_at: float | None = None) -> None:
        sequences = list(sequences)
        arrived_at = arrived_at or time.perf_counter()
        for sequence in sequences:
            sequence.arrived_at = arrived_at
        with self._lock:
            self.check_open()
            if self.engine is None:
                raise RuntimeError("only rank 0 can start a request alone: call generate or chat on every rank")
            if refusal := self.refusal:
                raise refusal
            self._num_threads = torch.get_num_threads()  # Read here, since torch keeps the setting per thread.
            if self._pause:
                self._pause.held += sequences
            else:
                self._arrivals += sequences
                self._keep_stepping(self.engine)

    def abort(self, sequences: Iterable[Sequence]) -> None:
        """Ends them before the next step. The running step is interrupted if it is now of use to nobody."""
        with self._lock:
            self._aborted.update(sequence for sequence in sequences if not sequence.finished)
            if self.engine and (in_flight := self.engine.in_flight) and self._aborted.issuperset(in_flight):
                self.engine.runner.interrupt()

    def on_all_ranks(self, question: Any, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 alone. The ranks that run the same program must ask the same, and get its result."""
        self.check_open()
        return self._lockstep.together(question, work) if self._lockstep else work()

    def metrics(self, model: str) -> list[Metric]:
        with self._lock:
            load = self.engine.scheduler.stats if self.engine else SchedulerStats()
            held = self._pause.held if self._pause else ()
            load = load._replace(num_waiting=load.num_waiting + len(self._arrivals) + len(held))
        return self._statistics.metrics(model, load)

    def reset_prefix_cache(self) -> None:
        with self._lock:
            self.check_open()
            if self.engine:
                self.engine.kv_cache.reset_prefix_cache()
            if image_cache := self.input_processor.image_cache:
                image_cache.clear()

    def update_weights(self, source: Any, drafter: bool = False) -> int:
        """Returns the target's version. What has been submitted runs on the old weights, and the rest waits."""
        if not isinstance(drafter, bool):
            raise ValueError(f"drafter must be True or False; got {drafter!r:.80}")
        if self.is_follower and self._changes and not isinstance(source, str | os.PathLike):
            with contextlib.suppress(ValueError):  # Rank 0's source counts, but reading it may take all ranks.
                self._changes.memory.open(source)
        question = "update_weights", drafter
        return self._change(question, lambda changes: changes.update(source, self._paused, drafter=drafter)).version

    def sleep(self, level: int = 1) -> None:
        """Waits for the requests that have been submitted. Later ones are refused until `wake_up`."""
        check_level(level)
        self._change(("sleep", level), lambda changes: changes.sleep(level, self._paused))

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        waking = checked_tags(tags)
        self._change(("wake_up", waking), lambda changes: changes.wake_up(waking))

    @property
    def is_sleeping(self) -> bool:
        return bool(self._changes and self._changes.state.asleep)

    @property
    def refusal(self) -> BaseException | None:
        return changes.refusal if (changes := self._changes) else None

    @property
    def weights_version(self) -> int:
        return self._changes.state.version if self._changes else 0

    @property
    def failure(self) -> BaseException | None:
        engine = self.engine
        if self._closed_as:
            return RuntimeError(self._closed_as)
        try:
            if engine:
                engine.runner.check_health()
        except RankError as error:
            return error
        if (changes := self._changes) and (failure := changes.failure):
            return failure
        return engine.fault if engine else None

    @property
    def drafter_warning(self) -> str | None:
        """Says so, if the acceptance rate so far suggests a drafter that does not fit its target."""
        spec_decode = self.engine.spec_decode if self.engine else None
        return spec_decode.monitor.warning if spec_decode else None

    def wait_until_idle(self) -> None:
        if (thread := self._thread) is not None:
            thread.join()

    def shutdown(self) -> None:
        """Aborts every request, and returns once the running kernel has ended."""
        with self._lock:
            self._closed_as = SHUT_DOWN
            engine = self.engine
            if engine:
                engine.runner.interrupt()
            self._changed.notify_all()
        if changes := self._changes:
            with changes.lock:  # Weights that are being written are not freed.
                self._changes = None
        self.wait_until_idle()
        self.engine = None  # Streams outlive the engine, and must not keep the weights.
        self.input_processor.image_cache = self.input_processor.adapters = None
        if engine:
            engine.runner.close()
        if isinstance(follower := self._lockstep, Follower):
            self._lockstep = None
            follower.close()

    def _prepare(self, checked: CheckedRequest, prompt: Encoded) -> PreparedRequest[Sequence]:
        return self.input_processor.process(checked, prompt, self.abort)

    def _change(self, question: Any, change: Callable[[WeightChanges], WeightState]) -> WeightState:
        changes = self._changes
        self.check_open()
        if changes is None:
            raise RuntimeError("this engine's weights cannot change")
        state = self.on_all_ranks(question, lambda: change(changes))
        if self.is_follower:
            changes.state = state
        return state

    @contextlib.contextmanager
    def _paused(self, must_finish: MustFinish | None) -> Iterator[None]:
        """No step is started within it. On a GPU, one may still be running, ahead of what is queued now."""
        engine = self.engine
        pause = _Pause(must_finish)
        try:
            with self._lock:
                self._pause = pause
                self._changed.wait_for(lambda: pause.has_begun or not self._is_stepping or self._closed_as)
                self.check_open()
            yield
        finally:
            with self._lock:
                self._pause = None
                self._arrivals += pause.held
                if pause.held and (refusal := self.refusal):
                    self._refused.append((pause.held, refusal))
                if engine and pause.held:
                    self._keep_stepping(engine)
                self._changed.notify_all()

    def _keep_stepping(self, engine: Engine) -> None:
        if not self._is_stepping:
            arguments = engine, self._thread
            thread = threading.Thread(target=self._run, args=arguments, name="autodeploy-engine", daemon=True)
            thread.start()
            self._thread = thread
            self._is_stepping = True

    def _survive_fork(self) -> None:
        """Only the forking thread lives on in a child. An engine that no other was using works there as it is."""
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._statistics.lock = threading.Lock()
        if adapters := self.input_processor.adapters:
            adapters.lock = threading.Lock()
        if image_cache := self.input_processor.image_cache:
            image_cache.lock = threading.Lock()
        self._thread = None
        is_changing = bool(self._changes and not self._changes.survive_fork())
        if self._is_stepping or is_changing or self._lockstep or (self.engine and not self.engine.runner.survives_fork):
            self._closed_as = self._closed_as or _FORKED
            # They still belong to the parent, so they are neither closed nor freed.
            self._inherited = self.engine, self._lockstep, self._changes
            self.engine = self._lockstep = self._changes = None

    def _run(self, engine: Engine, previous: threading.Thread | None) -> None:
        if previous:
            previous.join()  # It may still be delivering.
        output_thread = None
        deliver = self._deliver
        try:
            if self._overlap:
                output_thread = processor.OutputThread()
                deliver = output_thread.deliver
            while self._take_commands(engine, deliver):
                deliver(engine.step())
        except BaseException as error:  # Nobody may be left waiting, and the next request must start a new thread.
            with self._lock:
                engine.fault = error
                engine.add(self._arrivals)
                self._arrivals, self._refused = [], []
                self._is_stepping = False
                self._changed.notify_all()
                deliver(engine.abort_all(error))
        finally:
            if output_thread:
                output_thread.close()

    def _take_commands(self, engine: Engine, deliver: DeliverStep) -> bool:
        """Passes on what callers have asked for since the last step. Returns whether another step is needed."""
        with self._lock:
            if self._pause:
                self._attend_to_pause(self._pause, engine, deliver)
            if self._arrivals:
                self._take_arrivals(engine, deliver)
            aborted = list(self._aborted)
            self._aborted = set()
            if self._closed_as:
                deliver(engine.abort_all())
            elif aborted:
                deliver(engine.abort(aborted))
            engine.runner.interrupt(False)
            engine.runner.num_threads = self._num_threads
            self._is_stepping = engine.has_unfinished
            if not self._is_stepping:
                self._changed.notify_all()
            return self._is_stepping

    def _attend_to_pause(self, pause: _Pause, engine: Engine, deliver: DeliverStep) -> None:
        if aborted := self._aborted.intersection(pause.held):
            self._arrivals += aborted
            pause.held = [sequence for sequence in pause.held if sequence not in aborted]
        self._take_arrivals(engine, deliver)
        if pause.may_begin(engine):
            pause.has_begun = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._pause is not pause or self._closed_as)

    def _take_arrivals(self, engine: Engine, deliver: DeliverStep) -> None:
        arrivals, refused = self._arrivals, self._refused
        engine.add(arrivals)
        self._arrivals, self._refused = [], []
        if image_cache := self.input_processor.image_cache:
            for sequence in arrivals:
                try:
                    image_cache.refresh(sequence.request)
                except Exception as error:
                    refused.append(([sequence], error))
        for sequences, refusal in refused:
            deliver(engine.abort(sequences, refusal))
