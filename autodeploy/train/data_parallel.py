"""Data parallel training: over one process, those that torchrun started, or the caller's process group."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import distributed

from autodeploy.base.log import logger

T = TypeVar("T")

# A process that has finished its share of the data waits for the others, however long they take.
_TIMEOUT = datetime.timedelta(days=30)


class DataParallelGroup:
    """The collectives of a training run. Without a process group, they act on this process alone."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank = distributed.get_rank(group) if group else 0
        self.world_size = distributed.get_world_size(group) if group else 1

    def owns(self, number: int) -> bool:
        return number % self.world_size == self.rank

    def run_on_all(self, work: Callable[[], T]) -> T:
        """Runs `work` on every rank. All return rank 0's result, or raise if any rank failed."""
        if self._group is None:
            return work()
        outcomes: list[Any] = [None] * self.world_size
        try:
            result = work()
            local_error = None
        except Exception as error:
            logger.warning("Process %d has failed, and waits for the others: %s", self.rank, error)
            result = None
            local_error = error
        distributed.all_gather_object(outcomes, (result if self.rank == 0 else None, local_error), self._group)
        if failure := local_error or next((error for _, error in outcomes if error), None):
            raise failure
        return outcomes[0][0]

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 only. All ranks return its result, or raise its error."""
        result: Any = self.run_on_all(lambda: work() if self.rank == 0 else None)
        return result

    def all_reduce_max(self, value: float) -> float:
        shared = torch.tensor(value, dtype=torch.float64)
        if self._group is not None:
            distributed.all_reduce(shared, distributed.ReduceOp.MAX, self._group)
        return float(shared)

    def all_reduce_sum(self, tensors: Sequence[torch.Tensor]) -> None:
        if self._group is None:
            return
        for tensor in tensors:
            distributed.all_reduce(tensor, group=self._group)

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        if self._group is None:
            return
        for tensor in tensors:
            distributed.broadcast(tensor, 0, self._group)


@contextlib.contextmanager
def data_parallel_group() -> Iterator[DataParallelGroup]:
    if distributed.is_available() and distributed.is_initialized():
        group = distributed.new_group(backend="gloo", timeout=_TIMEOUT)  # The caller's may not take CPU tensors.
    elif int(os.environ.get("WORLD_SIZE", 1)) > 1:
        distributed.init_process_group("gloo", timeout=_TIMEOUT)
        group = distributed.group.WORLD
    else:
        group = None
    try:
        yield DataParallelGroup(group)
    finally:
        if group is not None:
            distributed.destroy_process_group(group)
