"""The processes that share one target, as a gloo group of their own, beside NCCL for GPUs. Every wait has an end."""

import datetime
import functools
import itertools
import os
import pickle
import subprocess
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import distributed

from autodeploy.base.errors import RankError, summary
from autodeploy.kernels.private_torch import default_store, gloo_on_loopback

# A process that dies closes its sockets, which is seen at once. These are for one that is frozen or cut off.
STEP_TIMEOUT = datetime.timedelta(seconds=20)
GPU_TIMEOUT = datetime.timedelta(minutes=5)  # A step may have to compile a kernel.
START_TIMEOUT = datetime.timedelta(hours=1)

_JOINED = itertools.count()


class TensorParallelGroup:
    """Implements `RankGroup`. `children` are the other ranks, if this one started them, on the loopback interface."""

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        *,
        is_spawned: bool = False,
        children: Sequence[subprocess.Popen[Any]] = (),
    ) -> None:
        self.rank = rank
        self.size = size
        self.is_spawned = is_spawned
        self._children = children
        self.neighbours = size if is_spawned else min(int(os.environ.get("LOCAL_WORLD_SIZE", size)), size)
        self._failure = "The ranks have been shut down"
        self.on_pass_end: Callable[[], None] = lambda: None
        self.turn = threading.Lock()  # On rank 0, held by the thread that is sending.
        self.commands: dict[str, Callable[..., Any]] = {}  # On the others, the work of each `Command`.
        self._store = store
        self._link: Any = None
        self.store_folder: Any = None  # It must live as long as the store.
        gloo: Any = distributed.ProcessGroupGloo
        settings = gloo_on_loopback(STEP_TIMEOUT) if is_spawned else START_TIMEOUT
        try:
            self._group = gloo(store, rank, size, settings)
        except RuntimeError as error:
            raise RankError(f"The {size} ranks could not connect: {summary(error)}") from None

    def gather(self, part: torch.Tensor, timeout: datetime.timedelta | None = None) -> list[torch.Tensor]:
        parts = [torch.empty_like(part) for _ in range(self.size)]
        options = distributed.distributed_c10d.AllgatherOptions()
        options.timeout = timeout or self._timeout
        self._wait(lambda: self._group.allgather([parts], [part], options))
        return parts

    def link(self, connect: Callable[[Any, int, int], Any]) -> None:
        """Gathers columns between GPUs from now on."""
        self._link = connect(distributed.PrefixStore("gpus", self._store), self.rank, self.size)

    def gather_columns(self, part: torch.Tensor) -> Sequence[torch.Tensor]:
        if self._link is None:
            return self.gather(part)
        self.check()
        self._link.gather(everyones := part.new_empty(self.size * len(part), part.shape[1]), part.contiguous())
        return everyones.chunk(self.size)

    def check(self) -> None:
        """Raises if a rank has been lost. A GPU's gathers end without an error when they are aborted for that."""
        if self._group is None:
            raise RankError(self._failure)

    def end_pass(self) -> None:
        self.on_pass_end()

    def exchange(self, value: Any) -> list[Any]:
        data = pickle.dumps(value)
        longest = int(torch.cat(self.gather(torch.tensor([len(data)]), START_TIMEOUT)).max())
        return [pickle.loads(part.numpy().data) for part in self.gather(_as_tensor(data.ljust(longest)))]

    def send(self, message: Any) -> None:
        """From rank 0, to the others' `receive`."""
        data = pickle.dumps(message)
        self.broadcast(torch.tensor([len(data)]))
        self.broadcast(_as_tensor(data))

    def receive(self) -> Any:
        length = int(self.broadcast(torch.zeros(1, dtype=torch.int64)))
        return pickle.loads(self.broadcast(torch.empty(length, dtype=torch.uint8)).numpy().data)

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Fills it with rank 0's values."""
        options = distributed.BroadcastOptions()
        options.rootRank = 0
        options.timeout = self._timeout
        self._wait(lambda: self._group.broadcast([tensor], options))
        return tensor

    def close(self, failure: str | None = None) -> None:
        """Any later call raises. The other ranks learn of it from their sockets."""
        if was_open := self._group is not None:
            self._group = None
            self._failure = failure or self._failure
        for child in self._children:
            child.kill()
            child.wait()
        if was_open and self._link is not None:
            self._link.abort()

    @property
    def _timeout(self) -> datetime.timedelta:
        return STEP_TIMEOUT if self._link is None else GPU_TIMEOUT

    def _wait(self, start: Callable[[], Any]) -> None:
        failure = None
        if self._group is not None:
            try:
                start().wait()
                return
            except RuntimeError as error:
                failure = f"Rank {self.rank} has lost another rank, which died or does not answer: {summary(error)}"
        self.close(failure)
        raise RankError(self._failure)


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


@functools.cache
def _launchers_store() -> tuple[Any, int, int]:
    return next(distributed.rendezvous("env://"))


def join_launched(size: int) -> TensorParallelGroup | None:
    """In the caller's process group, or under torchrun, each `size` consecutive processes form a group."""
    if distributed.is_initialized() and distributed.get_world_size() > 1:
        store = default_store()
        rank = distributed.get_rank()
        count = distributed.get_world_size()
    elif int(os.environ.get("WORLD_SIZE", 1)) > 1:
        store, rank, count = _launchers_store()
    else:
        return None
    if count % size:
        fitting = ", ".join(str(divisor) for divisor in range(1, count + 1) if count % divisor == 0)
        raise ValueError(
            f"{count} processes were launched, and cannot form groups of {size}. These sizes work: {fitting}"
        )
    prefix = f"autodeploy/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_JOINED)}/{rank // size}"
    return TensorParallelGroup(distributed.PrefixStore(prefix, store), rank % size, size)
