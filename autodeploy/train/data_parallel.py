"""The processes of a run: one, those that torchrun started, or the caller's process group."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import distributed

from autodeploy.core.progress import logger

T = TypeVar("T")

# A process that has finished its share of the data waits for the others, however long they take.
_PATIENCE = datetime.timedelta(days=30)


class Ranks:
    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank, self.count = (distributed.get_rank(group), distributed.get_world_size(group)) if group else (0, 1)

    def owns(self, number: int) -> bool:
        return number % self.count == self.rank

    def each(self, work: Callable[[], T]) -> T:
        """Runs `work` in every process, and gives all of them the first one's result, or any one's error."""
        if self._group is None:
            return work()
        outcomes: list[Any] = [None] * self.count
        try:
            result, own_error = work(), None
        except Exception as error:
            logger.warning("Process %d has failed, and waits for the others: %s", self.rank, error)
            result, own_error = None, error
        distributed.all_gather_object(outcomes, (result if self.rank == 0 else None, own_error), self._group)
        if failure := own_error or next((error for _, error in outcomes if error), None):
            raise failure
        return outcomes[0][0]

    def first(self, work: Callable[[], T]) -> T:
        """As `each`, for work that only the first process does."""
        result: Any = self.each(lambda: work() if self.rank == 0 else None)
        return result

    def largest(self, value: float) -> float:
        shared = torch.tensor(value, dtype=torch.float64)
        if self._group is not None:
            distributed.all_reduce(shared, distributed.ReduceOp.MAX, self._group)
        return float(shared)

    def add_up(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors if self._group is not None else ():
            distributed.all_reduce(tensor, group=self._group)

    def copy_from_first(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors if self._group is not None else ():
            distributed.broadcast(tensor, 0, self._group)


@contextlib.contextmanager
def joined_ranks() -> Iterator[Ranks]:
    if distributed.is_available() and distributed.is_initialized():
        group = distributed.new_group(backend="gloo", timeout=_PATIENCE)  # The caller's may not take CPU tensors.
    elif int(os.environ.get("WORLD_SIZE", 1)) > 1:
        distributed.init_process_group("gloo", timeout=_PATIENCE)
        group = distributed.group.WORLD
    else:
        group = None
    try:
        yield Ranks(group)
    finally:
        if group is not None:
            distributed.destroy_process_group(group)
