"""The engine's end of the channel: it carries out the server's commands, and sends one message for each step."""

import functools
import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from autodeploy.base.allowance import Allowance
from autodeploy.base.errors import portable, summary
from autodeploy.runtime.client import EngineClient
from autodeploy.runtime.output import processor
from autodeploy.runtime.request import Sequence, SequenceUpdate
from autodeploy.serve.remote.messages import (
    Abort,
    AskMetrics,
    Call,
    Channel,
    EngineState,
    Prepare,
    Refusal,
    Reply,
    Row,
    Shutdown,
    Step,
    Submit,
)

_SECONDS_BETWEEN_HEALTH_CHECKS = 0.1


def _summary(error: BaseException | None) -> str | None:
    return None if error is None else summary(error)


@dataclass(slots=True)
class _Hosted:
    number: int
    preparation: Allowance | None = None  # Until it is submitted, if it is prepared on a thread.
    sequences: list[Sequence] = field(default_factory=list)
    num_finished: int = 0


class Host:
    """Calls, and the preparing of grammars and images, get threads of their own. The server limits how many."""

    def __init__(self, client: EngineClient, channel: Channel) -> None:
        self._client = client
        self._channel = channel
        self._requests: dict[int, _Hosted] = {}
        self._rows: list[Row] = []  # Of the step that is being delivered.
        self._reporting = threading.Lock()
        self._reported_state = EngineState()
        self._has_stopped = threading.Event()
        client.deliver_by(self._send_step)

    def serve(self) -> None:
        """Returns when the server asks for a shutdown, and raises `EOFError` if it has gone."""
        threading.Thread(target=self._watch_health, name="autodeploy-health", daemon=True).start()
        try:
            while True:
                for command in self._channel.receive():
                    match command:
                        case Submit():
                            self._submit(command)
                        case Prepare():
                            self._start_preparing(command)
                        case Abort(number):
                            self._abort(number)
                        case AskMetrics(number, model):
                            self._channel.send(Reply(number, self._client.metrics(model)))
                        case Call():
                            self._start_calling(command)
                        case Shutdown():
                            return
        finally:
            self._has_stopped.set()

    def _admitted(self, order: Prepare) -> _Hosted:
        hosted = self._requests[order.number] = _Hosted(order.number)
        return hosted

    def _make_sequences(self, hosted: _Hosted, order: Prepare) -> None:
        deliver = functools.partial(self._add_row, hosted)
        hosted.sequences = self._client.input_processor.sequences(pickle.loads(order.pickled), deliver)

    def _start_preparing(self, order: Prepare) -> None:
        hosted = self._admitted(order)
        allowance = hosted.preparation = Allowance(seconds=0)  # It is only there to be revoked.

        self._answer_on_a_thread(order.number, lambda: allowance.run(lambda: self._make_sequences(hosted, order)))

    def _start_calling(self, call: Call) -> None:
        self._answer_on_a_thread(call.number, lambda: call.work(self._client))

    def _answer_on_a_thread(self, number: int, work: Callable[[], Any]) -> None:
        def reply(value: Any, error: BaseException | None = None) -> None:
            if error is not None:
                self._forget(number)
            self._report([])  # The server must know the state that the work has left, before it goes on.
            self._channel.send(Reply(number, value, None if error is None else portable(error)))

        def answer() -> None:
            try:
                value = work()
            except BaseException as error:
                reply(None, error)
            else:
                reply(value)

        try:
            threading.Thread(target=answer, name="autodeploy-answer", daemon=True).start()
        except RuntimeError as error:
            reply(None, error)

    def _submit(self, command: Submit) -> None:
        sequences = []
        try:
            for order in command.requests:
                if isinstance(order, Prepare):
                    self._make_sequences(hosted := self._admitted(order), order)
                else:
                    hosted = self._requests[order]
                    hosted.preparation = None
                sequences += hosted.sequences
            self._client.submit(sequences, command.arrived_at)
        except Exception as error:
            self._report([])
            for order in command.requests:
                self._forget(number := order.number if isinstance(order, Prepare) else order)
                self._channel.send(Refusal(number, portable(error)))
            self._client.abort(sequences)  # Last, or a step could report their ends before the refusal.

    def _abort(self, number: int) -> None:
        if (hosted := self._requests.get(number)) is None:
            return
        if hosted.preparation:
            hosted.preparation.is_revoked = True
            self._forget(number)
        else:
            self._client.abort(hosted.sequences)

    def _forget(self, number: int) -> None:
        if hosted := self._requests.pop(number, None):
            hosted.sequences = []  # They refer back to it, and their images should not wait for the garbage collector.

    def _add_row(self, hosted: _Hosted, update: SequenceUpdate) -> None:
        details = None
        if update.finish or update.logprobs or update.trace or update.prompt_logprobs is not None:
            details = {
                "metrics": update.metrics,
                "logprobs": update.logprobs,
                "prompt_logprobs": update.prompt_logprobs,
                "trace": update.trace,
                "finish": update.finish,
                "error": None if update.error is None else portable(update.error),
            }
        elif update.metrics:
            details = {"metrics": update.metrics}
        self._rows.append((hosted.number, update.index, update.token_ids, update.text, update.weights_version, details))
        if update.finish:
            hosted.num_finished += 1
            if hosted.num_finished == len(hosted.sequences):
                self._forget(hosted.number)

    def _send_step(self, updates: list[SequenceUpdate]) -> None:
        processor.deliver(updates)
        rows, self._rows = self._rows, []
        self._report(rows)

    def _watch_health(self) -> None:
        """A rank may be lost while no step runs."""
        while not self._has_stopped.wait(_SECONDS_BETWEEN_HEALTH_CHECKS):
            self._report([])

    def _report(self, rows: list[Row]) -> None:
        with self._reporting:
            client = self._client
            state = EngineState(_summary(client.failure), _summary(client.refusal), client.is_sleeping)
            has_changed = state != self._reported_state
            if rows or has_changed:
                self._reported_state = state
                self._channel.send(Step(rows, state if has_changed else None))
