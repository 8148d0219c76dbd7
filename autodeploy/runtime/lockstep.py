"""Rank 0 schedules, samples and drafts. The others run their share of each pass, and commit what it has accepted."""

import atexit
import contextlib
import pickle
import queue
import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from autodeploy.core.errors import RankError
from autodeploy.core.step import StepInputs, StepOutputs
from autodeploy.runtime.engine import Step
from autodeploy.runtime.ranks import Ranks

T = TypeVar("T")

_SECONDS_PER_PING = 1.0


def _arrays(**tensors: torch.Tensor) -> dict[str, Any]:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def _run(executor: Any, arrays: dict[str, Any], **options: Any) -> None:
    executor(*(torch.from_numpy(arrays[name]) for name in executor.input_names), **options)


class Leader:
    """Steps cannot be interrupted, since the other ranks would be left in the middle of theirs.

    On GPUs, `graph_key` names the CUDA graph of a step.
    """

    def __init__(
        self, ranks: Ranks, step: Step, *, commits: bool, graph_key: Callable[[StepInputs], Hashable] | None = None
    ) -> None:
        self._ranks, self._step, self._commits, self._graph_key = ranks, step, commits, graph_key
        self._accepted: dict[str, Any] | None = None  # It travels with the next step.
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._pinger = threading.Thread(target=self._ping, name="autodeploy-ranks", daemon=True)
        self._pinger.start()

    def step(self, inputs: StepInputs, threads: int) -> StepOutputs:
        share = max(threads // self._ranks.size, 1) if self._ranks.is_spawned else None
        arrays = _arrays(**inputs.target._asdict(), image_rows=inputs.image_rows, image_states=inputs.image_states)
        with contextlib.ExitStack() as turn:
            turn.enter_context(self._lock)
            self._ranks.on_pass_end = turn.close  # Pings go on while the drafter runs, however long that takes.
            try:
                options = {"key": self._graph_key(inputs)} if self._graph_key else {}
                self._ranks.send(("step", self._accepted, arrays, share, options))
                if options:  # Only a ping can tell that a rank has died, while the GPU waits for it.
                    turn.close()
                outputs = self._step(inputs, share or threads)
                if options:
                    self._ranks.check()
            except BaseException as error:
                self._ranks.close(f"The ranks were shut down when a step failed: {error}")
                raise
        if self._commits:
            self._accepted = _arrays(paths=outputs.accepted.paths, spans=inputs.target.spans, pages=inputs.target.pages)
        return outputs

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
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            error = RuntimeError(repr(error))
        with self._lock, contextlib.suppress(RankError):
            self._ranks.send(("answer", question, result, error))

    def _ping(self) -> None:
        with contextlib.suppress(RankError):
            while not self._closing.wait(_SECONDS_PER_PING):
                with self._lock:
                    self._ranks.send(("ping",))
            with self._lock:
                self._ranks.send(("stop",))
                self._ranks.gather(torch.zeros(1))  # Closing sooner could cut the message off.
        with self._lock:
            self._ranks.close()


class Follower:
    """Serves rank 0 from a thread, until that shuts down."""

    def __init__(self, ranks: Ranks, forward: Any, commit: Any) -> None:
        self._ranks, self._threads = ranks, torch.get_num_threads()
        self._answers: queue.SimpleQueue[tuple[Any, Any, BaseException | None] | None] = queue.SimpleQueue()
        self._is_listening, self._is_leaving = True, False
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
        self._is_listening, self._is_leaving = False, sys.exc_info()[0] is not None or hasattr(sys, "last_value")
        self._server.join()
        atexit.unregister(self.close)
        if failure := None if self._is_leaving else self.failure:
            self.failure = None
            raise failure

    def _serve(self, forward: Any, commit: Any) -> None:
        try:
            while not self._is_leaving:
                match self._ranks.receive():
                    case ("step", accepted, arrays, threads, options):
                        if accepted:
                            _run(commit, accepted, threads=threads or self._threads)
                        _run(forward, arrays, threads=threads or self._threads, **options)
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
