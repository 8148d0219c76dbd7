"""The server's end of the channel: the client of an engine in another process."""

import functools
import itertools
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar

from autodeploy.base.allowance import OverAllowance, until_revoked
from autodeploy.base.errors import NotReadyError, frames_of, summary
from autodeploy.base.log import logger
from autodeploy.core.metrics import Metric
from autodeploy.runtime.client import SHUT_DOWN, Client, EngineClient
from autodeploy.runtime.input_processor import CheckedRequest, Deliver, InputProcessor, PreparedRequest
from autodeploy.runtime.output.stop_checker import Finish
from autodeploy.runtime.request import Request, SequenceUpdate
from autodeploy.serve.remote.messages import (
    Abort,
    AskMetrics,
    Call,
    Channel,
    Command,
    EngineState,
    Prepare,
    Refusal,
    Reply,
    Row,
    Shutdown,
    Step,
    Submit,
)
from autodeploy.text.prompts import Encoded

T = TypeVar("T")

_SECONDS_BETWEEN_LOOKS = 0.05


@dataclass
class Ticket:
    """Stands for all the sequences of a request, which are in the engine's process."""

    number: int
    order: Prepare | int  # What submits it.
    request: Request
    deliver: Deliver
    unfinished: set[int]  # The indexes of its sequences.


class RemoteClient(Client[Ticket]):
    """Any thread may call it. One thread of its own sends the commands, and another makes and delivers the text.

    `describe_end` says how the engine's process has ended. `lost` gets that as its result, unless it was shut down.
    """

    def __init__(self, channel: Channel, input_processor: InputProcessor, describe_end: Callable[[], str]) -> None:
        super().__init__(input_processor)
        self.lost: futures.Future[str] = futures.Future()
        self._channel = channel
        self._describe_end = describe_end
        self._numbers = itertools.count()
        self._commands: SimpleQueue[Command] = SimpleQueue()
        self._state = EngineState()
        self._lock = threading.Lock()  # Nothing is added to these two once it is closed.
        self._running: dict[int, Ticket] = {}
        self._replies: dict[int, futures.Future[Any]] = {}
        self._sender = threading.Thread(target=self._send_commands, name="autodeploy-commands", daemon=True)
        self._receiver = threading.Thread(target=self._receive, name="autodeploy-output", daemon=True)
        self._sender.start()
        self._receiver.start()

    def submit(self, sequences: Iterable[Ticket], arrived_at: float | None = None) -> None:
        tickets = list(sequences)
        with self._lock:
            self.check_open()
            self._running.update((ticket.number, ticket) for ticket in tickets)
            self._commands.put(Submit([ticket.order for ticket in tickets], arrived_at or time.perf_counter()))

    def metrics(self, model: str) -> list[Metric]:
        return self._ask(AskMetrics(next(self._numbers), model)).result()

    def call(self, work: Callable[[EngineClient], T]) -> T:
        return self._ask(Call(next(self._numbers), work)).result()

    @property
    def is_sleeping(self) -> bool:
        return self._state.is_sleeping

    @property
    def refusal(self) -> BaseException | None:
        return NotReadyError(reason) if (reason := self._state.refusal) else None

    @property
    def failure(self) -> BaseException | None:
        reason = self._closed_as or self._state.failure
        return RuntimeError(reason) if reason else None

    def shutdown(self) -> None:
        """Aborts every request, and returns once the engine's process has let go of the channel."""
        with self._lock:
            self._closed_as = self._closed_as or SHUT_DOWN
            self._commands.put(Shutdown())
        self._receiver.join()

    def _prepare(self, checked: CheckedRequest, prompt: Encoded) -> PreparedRequest[Ticket]:
        request = checked.request
        order = Prepare(next(self._numbers), pickle.dumps(checked))
        abort = functools.partial(self._commands.put, Abort(order.number))
        deliver, stream = self.input_processor.stream(request, prompt, abort)
        ticket = Ticket(order.number, order, request, deliver, set(range(request.params.n)))
        if checked.is_costly:
            self._prepare_there(order)
            ticket.order = order.number
            weakref.finalize(ticket, abort)  # It may never be submitted.
        return PreparedRequest([ticket], stream)

    def _prepare_there(self, order: Prepare) -> None:
        """Keeps its thread until that work has ended, so that the server's threads limit the engine's."""
        reply = self._ask(order)
        try:
            for _ in until_revoked(itertools.count()):
                if futures.wait([reply], _SECONDS_BETWEEN_LOOKS).done:
                    return reply.result()
        except OverAllowance:
            self._commands.put(Abort(order.number))
            futures.wait([reply])
            raise

    def _ask(self, question: Prepare | AskMetrics | Call) -> futures.Future[Any]:
        with self._lock:
            self.check_open()
            reply = self._replies[question.number] = futures.Future()
            self._commands.put(question)
        return reply

    def _send_commands(self) -> None:
        has_shut_down = False
        while not has_shut_down:
            commands = [self._commands.get()]
            commands += [self._commands.get() for _ in range(self._commands.qsize())]
            has_shut_down = any(isinstance(command, Shutdown) for command in commands)
            self._channel.send(commands)

    def _receive(self) -> None:
        try:
            while True:
                match self._channel.receive():
                    case Step(rows, state):
                        self._state = state or self._state
                        self._deliver(rows)
                    case Reply(number, value, None):
                        self._replies.pop(number).set_result(value)
                    case Reply(number, _, error):
                        self._replies.pop(number).set_exception(error)
                    case Refusal(number, error):
                        self._fail(number, error)
        except EOFError:
            self._close(self._describe_end())
        except BaseException as error:  # Nobody may be left waiting.
            logger.error("A message from the engine's process could not be handled:\n%s", frames_of(error))
            self._close(f"a message from the engine's process could not be handled: {summary(error)}")

    def _deliver(self, rows: list[Row]) -> None:
        for number, index, token_ids, text, version, details in rows:
            if (ticket := self._running.get(number)) is None:  # It was refused.
                continue
            if details is None:
                ticket.deliver(SequenceUpdate(ticket.request, index, token_ids, text, weights_version=version))
                continue
            update = SequenceUpdate(ticket.request, index, token_ids, text, weights_version=version, **details)
            if update.finish:
                ticket.unfinished.remove(index)
                if not ticket.unfinished:
                    del self._running[number]
            ticket.deliver(update)

    def _fail(self, number: int, error: BaseException) -> None:
        ticket = self._running.pop(number)
        for index in ticket.unfinished:
            ticket.deliver(SequenceUpdate(ticket.request, index, [], finish=Finish("abort"), error=error))

    def _close(self, reason: str) -> None:
        with self._lock:
            is_lost = self._closed_as is None
            self._closed_as = self._closed_as or reason
        for number in list(self._running):
            self._fail(number, RuntimeError(reason))
        while self._replies:
            self._replies.popitem()[1].set_exception(RuntimeError(reason))
        if is_lost:
            self.lost.set_result(reason)


def beside_the_engine(client: Client[Any], work: Callable[[EngineClient], T]) -> T:
    """Runs `work` in the engine's process, and waits for it. It and its result may have to be pickled."""
    if isinstance(client, RemoteClient):
        return client.call(work)
    assert isinstance(client, EngineClient)
    return work(client)
