"""Work that rank 0 has every rank do between two steps, such as writing weights."""

import threading
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from autodeploy.base.errors import RankError, portable
from autodeploy.runtime.distributed.group import TensorParallelGroup

T = TypeVar("T")
Answer = Callable[[Any], Any]


class CommandMessage(NamedTuple):
    name: str
    args: tuple[Any, ...]
    is_collective: bool


class _Outcome(NamedTuple):
    result: Any = None
    error: BaseException | None = None


class _TensorFollows(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Command(Generic[T]):
    """Every rank makes it under one name, before its `Follower` starts. Rank 0 calls it, while no step is running.

    Without `ranks` it simply calls `work`. The other ranks get pickled copies of the arguments. Only work that
    `is_collective` may gather between the ranks, and they are shut down if it fails.
    """

    def __init__(
        self, ranks: TensorParallelGroup | None, name: str, work: Callable[..., T], *, is_collective: bool = False
    ) -> None:
        self._is_collective = is_collective
        self._ranks = ranks
        self._name = name
        self._work = work
        if ranks and ranks.rank:
            ranks.commands[name] = work

    def __call__(self, *args: Any, answer: Answer | None = None) -> list[T]:
        """Every rank's result. The first error is raised once all have ended, so the ranks stay in step.

        Meanwhile the others may `ask` for what only this one has, which `answer` gives from another thread.
        """
        if self._ranks is None:
            return [self._work(*args)]
        outcomes: list[_Outcome] = []
        # Ctrl-C does not reach this thread, so it cuts no message in two.
        message = CommandMessage(self._name, args, self._is_collective)
        arguments = self._ranks, message, self._work, answer, outcomes
        leading = threading.Thread(target=_lead, args=arguments, name="autodeploy-ranks", daemon=True)
        leading.start()
        try:
            own = [] if self._is_collective else [self._work(*args)]
        finally:
            leading.join()
        for outcome in outcomes:
            if outcome.error:
                raise outcome.error
        return [*own, *(outcome.result for outcome in outcomes)]


def _outcome(work: Callable[..., Any], *args: Any) -> _Outcome:
    try:
        return _Outcome(work(*args))
    except RankError:
        raise
    except Exception as error:
        return _Outcome(error=portable(error))


def _open_questions(said: list[Any]) -> list[Any]:
    return list(dict.fromkeys(question for question in said[1:] if not isinstance(question, _Outcome)))


def _lead(
    ranks: TensorParallelGroup, message: CommandMessage, work: Any, answer: Any, outcomes: list[_Outcome]
) -> None:
    """In each round, every other rank has a question or its outcome."""
    try:
        with ranks.turn:
            ranks.send(message)
            if message.is_collective:
                outcomes.append(_Outcome(work(*message.args)))
            while questions := _open_questions(said := ranks.exchange(None)):
                for question in questions:
                    _share(ranks, _outcome(answer, question))
        outcomes += said[1:]
    except BaseException as error:
        ranks.close(f"The ranks were shut down when a command failed: {error}")
        outcomes.append(_Outcome(error=error))


def _share(ranks: TensorParallelGroup, given: _Outcome) -> _Outcome:
    """Rank 0's answer. A plain tensor is spared the copies that pickling makes."""
    tensor = given.result.cpu().contiguous() if type(given.result) is torch.Tensor else None
    sent = ranks.exchange(given if tensor is None else _TensorFollows(tuple(tensor.shape), tensor.dtype))[0]
    if isinstance(sent, _Outcome):
        return sent
    tensor = torch.empty(sent.shape, dtype=sent.dtype) if tensor is None else tensor
    ranks.broadcast(tensor.view(-1).view(torch.uint8))
    return _Outcome(tensor)


def _round(ranks: TensorParallelGroup, said: Any) -> dict[Any, _Outcome]:
    return {question: _share(ranks, _Outcome()) for question in _open_questions(ranks.exchange(said))}


def ask(ranks: TensorParallelGroup, question: Any) -> Any:
    """On a later rank, within a command: what rank 0 answers. The question must be hashable."""
    result, error = _round(ranks, question)[question]
    if error:
        raise error
    return result


def obey(ranks: TensorParallelGroup, message: CommandMessage) -> None:
    work = ranks.commands[message.name]
    outcome = _Outcome(work(*message.args)) if message.is_collective else _outcome(work, *message.args)
    while _round(ranks, outcome):
        pass
