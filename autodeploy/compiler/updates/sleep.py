"""Gives the memory of one rank's weights and caches back, while its graphs keep their tensors."""

import contextlib
import os
import tempfile
from collections.abc import Collection, Iterable, Mapping
from typing import IO

import torch
from torch import Tensor
from torch.fx import GraphModule

from autodeploy.base import device
from autodeploy.base.log import logger
from autodeploy.compiler.placement import Placement
from autodeploy.kernels import memory
from autodeploy.runtime.gpu.runner import explaining_memory
from autodeploy.runtime.weight_changes import KV_CACHE, WEIGHTS
from autodeploy.transforms.ir.graph import stored_arguments

_CACHE_ARGUMENTS = "k_cache", "v_cache", "states", "drafts"


class _OnHost:
    """Tensors keep their addresses, and lose their pages. What must last is written to a temporary file."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Tensor, IO[bytes], int]] = {}

    def save(self, tensors: Iterable[Tensor]) -> bool:
        try:
            with contextlib.ExitStack() as on_failure:
                file = on_failure.enter_context(tempfile.TemporaryFile())
                saved = {}
                for tensor in tensors:
                    saved[id(tensor)] = tensor, file, file.tell()
                    file.write(memory.bytes_of(tensor))
                file.flush()
                if saved:
                    on_failure.pop_all()
        except OSError as error:
            logger.warning("The weights stay in memory, since no temporary file can hold them: %s", error)
            return False
        self._saved |= saved
        return True

    def free(self, tensors: Iterable[Tensor]) -> None:
        memory.release(tensors)

    def restore(self, tensor: Tensor) -> None:
        """Forked processes share the file's position, so it is not used."""
        if id(tensor) not in self._saved:
            return
        _, file, start = self._saved[id(tensor)]
        data, done = memory.bytes_of(tensor), 0
        while done < len(data):
            if not (count := os.preadv(file.fileno(), [data[done:]], start + done)):
                raise OSError("the temporary file that holds the sleeping weights has been cut short")
            done += count

    def forget(self, tensors: Iterable[Tensor]) -> None:
        files = {self._saved.pop(id(tensor))[1] for tensor in tensors if id(tensor) in self._saved}
        for file in files - {file for _, file, _ in self._saved.values()}:
            file.close()


class _OnGpu:
    """Tensors lose their storage, so they come back at other addresses. What must last is copied to the host."""

    def __init__(self) -> None:
        self._saved: dict[int, Tensor] = {}
        self._sizes: dict[int, int] = {}

    def save(self, tensors: Iterable[Tensor]) -> bool:
        self._saved |= {id(tensor): _whole_storage(tensor).to("cpu", copy=True) for tensor in tensors}
        return True

    def free(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._sizes.setdefault(id(tensor), tensor.untyped_storage().nbytes())
            tensor.untyped_storage().resize_(0)

    def restore(self, tensor: Tensor) -> None:
        if id(tensor) not in self._sizes:
            return
        if not tensor.untyped_storage().nbytes():
            tensor.untyped_storage().resize_(self._sizes[id(tensor)])
        if (saved := self._saved.get(id(tensor))) is None:
            _whole_storage(tensor).zero_()
        else:
            _whole_storage(tensor).copy_(saved)

    def forget(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._saved.pop(id(tensor), None)


def _whole_storage(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class Sleeper:
    """A call that was cut short may be made again."""

    def __init__(self, models: Mapping[str, GraphModule], placement: Placement) -> None:
        self._models = models
        self._placement = placement
        self._memory = _OnGpu() if placement.gpu else _OnHost()
        self._away: dict[str, list[Tensor]] = {}

    def sleep(self, discarded: Collection[int]) -> None:
        """`discarded` has the `id` of each weight that need not last."""
        with self._placement.active():
            self._placement.wait()
            self._placement.forget_addresses()
            self._leave(discarded)
            self._memory.forget(tensor for tensor in self._away[WEIGHTS] if id(tensor) in discarded)
            device.release_memory()

    def wake(self, tags: Collection[str]) -> None:
        with self._placement.active(), explaining_memory("while waking up", "Free some of it, and call wake_up again"):
            device.release_memory()
            for tag in self._away.keys() & tags:
                for tensor in self._away[tag]:
                    self._memory.restore(tensor)
                self._placement.wait()
                self._memory.forget(self._away.pop(tag))

    def _leave(self, discarded: Collection[int]) -> None:
        caches, weights = self._tensors()
        if KV_CACHE not in self._away:
            self._away[KV_CACHE] = caches
            self._memory.free(caches)
        away = self._away.setdefault(WEIGHTS, [])
        gone = set(map(id, away))
        present = [tensor for tensor in weights if id(tensor) not in gone]  # An earlier sleep may have had no room.
        is_saved = self._memory.save(tensor for tensor in present if id(tensor) not in discarded)
        leaving = [tensor for tensor in present if is_saved or id(tensor) in discarded]
        away += leaving
        self._memory.free(leaving)

    def _tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """The caches and all the rest, with one tensor for each storage."""
        modules = self._models.values()
        operands = [stored_arguments(node) for module in modules for node in module.graph.nodes]
        caches = [given[name] for given in operands for name in _CACHE_ARGUMENTS if name in given]
        stored = (tensor for module in modules for tensor in module.buffers())
        by_storage = {tensor.untyped_storage().data_ptr(): tensor for tensor in stored if self._can_leave(tensor)}
        of_caches = {tensor.untyped_storage().data_ptr() for tensor in caches} & by_storage.keys()
        weights = [tensor for storage, tensor in by_storage.items() if storage not in of_caches]
        return [by_storage[storage] for storage in of_caches], weights

    def _can_leave(self, tensor: Tensor) -> bool:
        if gpu := self._placement.gpu:
            return tensor.device == gpu and tensor.untyped_storage().resizable()
        return tensor.is_contiguous() and tensor.numel() > 0
