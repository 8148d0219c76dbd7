"""Rank 0 schedules, samples and drafts. The others run their share of each pass, and commit what it has accepted."""

import atexit
import contextlib
import queue
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from autodeploy.base.errors import RankError, portable
from autodeploy.runtime.distributed.commands import CommandMessage, obey
from autodeploy.runtime.distributed.group import TensorParallelGroup

T = TypeVar("T")

_SECONDS_PER_PING = 1.0


class StepMessage(NamedTuple):
    """The arguments of a follower's two graphs, by name: the commit of the last step, and this step's pass."""

    commit: Mapping[str, Any]
    forward: Mapping[str, Any]
    threads: int | None
    graph_key: Hashable  # On GPUs, what names the step's CUDA graph.


def _run(executor: Any, arrays: Mapping[str, Any], **options: Any) -> None:
    executor(*(arrays[name] for name in executor.input_names), **options)


class Leader:
    """Rank 0's end of the messages. Between steps a thread pings the others, so that a lost rank is noticed."""

    def __init__(self, ranks: TensorParallelGroup) -> None:
        self._ranks = ranks
        self._closing = threading.Event()
        self._pinger = threading.Thread(target=self._ping, name="autodeploy-ranks", daemon=True)
        self._pinger.start()

    @contextlib.contextmanager
    def stepping(self, message: StepMessage) -> Iterator[None]:
        """Starts a step on the other ranks. This one runs its own share within."""
        is_on_gpu = message.graph_key is not None
        with contextlib.ExitStack() as turn:
            turn.enter_context(self._ranks.turn)
            self._ranks.on_pass_end = turn.close  # Pings go on while the drafter runs, however long that takes.
            try:
                self._ranks.send(message)
                if is_on_gpu:  # Only a ping can tell that a rank has died, while the GPU waits for it.
                    turn.close()
                yield
                if is_on_gpu:
                    self._ranks.check()
            except BaseException as error:
                self._ranks.close(f"The ranks were shut down when a step failed: {error}")
                raise

    def together(self, question: Any, work: Callable[[], T]) -> T:
        """Gives the result or the error to the ranks that run the caller's program too."""
        if self._ranks.is_spawned:
            return work()
        try:
            result = work()
        except BaseException as error:
            self._answer(question, None, error)
            raise
        self._answer(question, result, None)
        return result

    def close(self) -> None:
        self._closing.set()
        if threading.current_thread() is not self._pinger:  # The garbage collector may run anywhere.
            self._pinger.join()

    def _answer(self, question: Any, result: Any, error: BaseException | None) -> None:
        error = None if error is None else portable(error)
        with self._ranks.turn, contextlib.suppress(RankError):
            self._ranks.send(("answer", question, result, error))

    def _ping(self) -> None:
        with contextlib.suppress(RankError):
            while not self._closing.wait(_SECONDS_PER_PING):
                with self._ranks.turn:
                    self._ranks.send(("ping",))
            with self._ranks.turn:
                self._ranks.send(("stop",))
                self._ranks.gather(torch.zeros(1))  # Closing sooner could cut the message off.
        with self._ranks.turn:
            self._ranks.close()


class Follower:
    """Serves rank 0 from a thread, until that shuts down."""

    def __init__(self, ranks: TensorParallelGroup, forward: Any, commit: Any) -> None:
        self._ranks = ranks
        self._threads = torch.get_num_threads()
        self._answers: queue.SimpleQueue[tuple[Any, Any, BaseException | None] | None] = queue.SimpleQueue()
        self._is_listening = True
        self._is_leaving = False
        self.failure: BaseException | None = None
        self._server = threading.Thread(
            target=self._serve, args=(forward, commit), name="autodeploy-ranks", daemon=True
        )
        atexit.register(self.close)
        self._server.start()

    def together(self, question: Any, work: Callable[[], T]) -> T:
        """Waits for what `work` gives on rank 0."""
        if (answer := self._answers.get()) is None:
            self._answers.put(None)
            raise self.failure or RankError("Rank 0 has shut down, without making this call")
        asked, result, error = answer
        if asked != question:
            raise ValueError("This rank was given other input than rank 0. Ranks share one model, so give all the same")
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        """Returns when rank 0 has shut down too, unless this rank's program is failing."""
        self._is_listening = False
        self._is_leaving = sys.exc_info()[0] is not None or hasattr(sys, "last_value")
        self._server.join()
        atexit.unregister(self.close)
        if failure := None if self._is_leaving else self.failure:
            self.failure = None
            raise failure

    def _serve(self, forward: Any, commit: Any) -> None:
        try:
            while not self._is_leaving:
                match self._ranks.receive():
                    case StepMessage() as step:
                        threads = step.threads or self._threads
                        if step.commit:
                            _run(commit, step.commit, threads=threads)
                        on_gpu = {} if step.graph_key is None else {"key": step.graph_key}
                        _run(forward, step.forward, threads=threads, **on_gpu)
                    case CommandMessage() as command:
                        obey(self._ranks, command)
                    case ("answer", question, result, error) if self._is_listening:
                        self._answers.put((question, result, error))
                    case ("stop",):
                        with contextlib.suppress(RankError):
                            self._ranks.gather(torch.zeros(1))
                        break
        except BaseException as error:
            self.failure = error
        finally:
            self._ranks.close()
            self._answers.put(None)
