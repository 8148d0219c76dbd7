"""What the server and its engine's process tell each other, and the channel that carries it."""

import contextlib
import pickle
import socket
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from autodeploy.serve.served_model import ServedModel

_BUFFER_BYTES = 2**18

Row = tuple[int, int, list[int], str, int, dict[str, Any] | None]
"""A request's number; its update's index, tokens, text and weights' version; and the other fields, if any is needed."""


class Prepare(NamedTuple):
    """Asks for a costly request's sequences to be made, and kept for a `Submit`. It gets a `Reply`."""

    number: int
    pickled: bytes  # A `CheckedRequest`.


class Submit(NamedTuple):
    """A number stands for a request that has been prepared already."""

    requests: list[Prepare | int]
    arrived_at: float  # By `time.perf_counter`, which all processes share.


class Abort(NamedTuple):
    """Ends a request at any stage. One that is over already is ignored."""

    number: int


class AskMetrics(NamedTuple):
    number: int
    model: str


class Call(NamedTuple):
    """Has `work` called with the engine's client, on a thread of its own. It gets a `Reply`."""

    number: int
    work: Callable[[Any], Any]


class Shutdown(NamedTuple):
    """The engine aborts its requests, sends their last updates and exits."""


Command = Prepare | Submit | Abort | AskMetrics | Call | Shutdown


class Ready(NamedTuple):
    """The engine's first message, unless that is the error that kept it from starting."""

    model: ServedModel
    seed: int | None
    pickled: bytes  # Its `InputProcessor`.
    import_path: list[str]  # A tokenizer's class may come from its checkpoint.


class EngineState(NamedTuple):
    """What its client's properties of these names say."""

    failure: str | None = None
    refusal: str | None = None
    is_sleeping: bool = False


class Step(NamedTuple):
    rows: list[Row]
    state: EngineState | None  # If it has changed.


class Reply(NamedTuple):
    number: int
    value: Any
    error: BaseException | None = None


class Refusal(NamedTuple):
    """A request that was submitted could not be started."""

    number: int
    error: BaseException


class Channel:
    """One end of a socket pair. That has no address, so nobody else can send what is unpickled here.

    `multiprocessing`'s pipes make two system calls for each message, and a busy process waits for the GIL after each.
    Here one call brings all the messages that have gathered.
    """

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._incoming = end.makefile("rb", _BUFFER_BYTES)
        self._sending = threading.Lock()

    def send(self, message: Any) -> None:
        """For any thread. That the other process has gone is left to `receive` to tell."""
        data = pickle.dumps(message)
        with self._sending, contextlib.suppress(ConnectionError):
            self._socket.sendall(data)

    def receive(self) -> Any:
        """Raises `EOFError` once the other process has gone, even in the middle of a message."""
        try:
            return pickle.load(self._incoming)
        except (ConnectionError, pickle.UnpicklingError) as error:
            raise EOFError from error

    def close(self) -> None:
        self._incoming.close()
        self._socket.close()
