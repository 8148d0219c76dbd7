"""Keeps a CUDA graph for each bucket, with static buffers: one copy takes its inputs in, and one its results out."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autodeploy.core.device import release_memory
from autodeploy.core.errors import summary
from autodeploy.core.progress import logger
from autodeploy.runtime.gpu.card import CudaDevice

_ALIGNMENT = 16  # Triton compiles apart for pointers that are not so aligned.
_MOST_GRAPHS = 512

Work = Callable[[list[Tensor]], tuple[list[Tensor], Any]]
"""Queues kernels on the static inputs. Returns the results, and a note that is kept with the graph."""


class _Layout:
    """Tensors side by side in a block of bytes, those of the widest type first."""

    def __init__(self, tensors: Sequence[Tensor], alignment: int = 1) -> None:
        self.order = sorted(range(len(tensors)), key=lambda index: -tensors[index].itemsize)
        self._places: list[Any] = [None] * len(tensors)
        self.size = 0
        for index in self.order:
            x = tensors[index]
            self._places[index] = (
                self.size,
                x.nbytes,
                tuple(x.shape),
                x.dtype,
                torch.empty(0, dtype=x.dtype).numpy().dtype,
            )
            self.size += -(-x.nbytes // alignment) * alignment

    def tensors(self, block: Tensor) -> list[Tensor]:
        return [block[start : start + size].view(dtype).view(shape) for start, size, shape, dtype, _ in self._places]

    def arrays(self, block: np.ndarray) -> list[np.ndarray]:
        return [np.ndarray(shape, dtype, block, start) for start, _, shape, _, dtype in self._places]


class Recording:
    """The work of one bucket. Its first run is a real one, after which it is captured."""

    def __init__(self, card: CudaDevice, inputs: Sequence[Tensor], work: Work, owner: "Recordings") -> None:
        self._card, self._work, self._room, self._has_ranks = card, work, owner.room, owner.has_ranks
        self._layout = _Layout(inputs, _ALIGNMENT)
        self._block = self._room("inputs", self._layout.size)
        self._inputs = self._layout.tensors(self._block)
        self._replay: Callable[[], None] | None = None
        self.note: Any = None

    @property
    def is_captured(self) -> bool:
        return self._replay is not None

    def upload(self, inputs: Sequence[Tensor]) -> None:
        staging = self._card.staging(self._layout.size)
        for place, tensor in zip(self._layout.arrays(staging.numpy()), inputs, strict=True):
            place[...] = tensor.numpy()
        self._block.copy_(staging, non_blocking=True)

    def upload_one(self, index: int, tensor: Tensor) -> None:
        staging = self._card.staging(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
        self._inputs[index].copy_(staging.copy_(tensor), non_blocking=True)

    def start(self) -> Callable[[], list[Tensor]]:
        """Queues it on the inputs that are on the device, and returns what waits for its results."""
        if self._replay is None:
            self._queue()
            self._capture()
        else:
            self._replay()
        wait, layout = self._card.download(self._results), self._result_layout
        return lambda: [torch.from_numpy(array) for array in layout.arrays(wait())]

    def _capture(self) -> None:
        """The step has run, so a failure costs only speed. Ranks cannot go on, since they must capture alike."""
        try:
            self._replay = self._card.capture(self._queue)
        except RuntimeError as error:
            if self._has_ranks:
                raise
            logger.warning("A step stays slow, since it could not be captured as a CUDA graph: %s", summary(error))
            release_memory()

    def _queue(self) -> None:
        results, self.note = self._work(self._inputs)
        self._result_layout = _Layout(results)
        self._results = self._room("results", self._result_layout.size)
        if parts := [results[i].flatten().view(torch.uint8) for i in self._result_layout.order if results[i].numel()]:
            torch.cat(parts, out=self._results)


class Recordings:
    """All share their buffers, since a step's results are copied out before the next step starts."""

    def __init__(self, card: CudaDevice, *, has_ranks: bool) -> None:
        self._card, self.has_ranks = card, has_ranks
        self._recordings: OrderedDict[Hashable, Recording] = OrderedDict()
        self._buffers: dict[str, Tensor] = {}

    def get(self, inputs: Sequence[Tensor], variant: Hashable, work: Work) -> Recording:
        if (key := (variant, *(x.shape for x in inputs))) not in self._recordings:
            self._recordings[key] = Recording(self._card, inputs, work, self)
            if len(self._recordings) > _MOST_GRAPHS:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(key)
        return self._recordings[key]

    def room(self, purpose: str, size: int) -> Tensor:
        """A graph that was captured before a buffer grew keeps the old one."""
        if purpose not in self._buffers or len(self._buffers[purpose]) < size:
            self._buffers[purpose] = torch.empty(max(2 * size, 2**16), dtype=torch.uint8, device=self._card.device)
        return self._buffers[purpose][:size]
