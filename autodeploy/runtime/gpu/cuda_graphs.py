"""Keeps a CUDA graph for each bucket, with static buffers: one copy takes its inputs in, and one its results out."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autodeploy.base.device import release_memory
from autodeploy.base.errors import summary
from autodeploy.base.log import logger
from autodeploy.runtime.gpu.device import CudaDevice

_ALIGNMENT = 16  # Triton compiles apart for pointers that are not so aligned.
_MOST_GRAPHS = 512
MOST_CAPTURED_ROWS = 512  # A larger step takes longer than its launches do, and its graph would only hold memory.

Work = Callable[[dict[str, Tensor]], tuple[list[Tensor], Any]]
"""Queues kernels on the static inputs. Returns the results, and whatever else should be kept with the graph."""


class _Layout:
    """Tensors side by side in a block of bytes, those of the widest type first."""

    def __init__(self, tensors: Sequence[Tensor], alignment: int = 1) -> None:
        self.order = sorted(range(len(tensors)), key=lambda index: -tensors[index].itemsize)
        self._places: list[Any] = [None] * len(tensors)
        self.size = 0
        for index in self.order:
            x = tensors[index]
            numpy_dtype = torch.empty(0, dtype=x.dtype).numpy().dtype
            self._places[index] = self.size, x.nbytes, tuple(x.shape), x.dtype, numpy_dtype
            self.size += -(-x.nbytes // alignment) * alignment

    def tensors(self, block: Tensor) -> list[Tensor]:
        return [block[start : start + size].view(dtype).view(shape) for start, size, shape, dtype, _ in self._places]

    def arrays(self, block: np.ndarray) -> list[np.ndarray]:
        return [np.ndarray(shape, dtype, block, start) for start, _, shape, _, dtype in self._places]


class Capturer:
    """Captures steps, unless `enforce_eager` forbids it, and until that has failed.

    Before torch 2.13, a failed capture leaves the allocator as if it were still going on, so it is not tried again.
    """

    def __init__(self, device: CudaDevice, *, enforce_eager: bool, has_ranks: bool) -> None:
        self.device = device
        self.is_eager = enforce_eager
        self._has_ranks = has_ranks

    def capture(self, work: Callable[[], object]) -> Callable[[], None] | None:
        """What replays `work`, or `None`. Ranks cannot go on after a failure, since they must capture alike."""
        if self.is_eager:
            return None
        try:
            return self.device.capture(work)
        except RuntimeError as error:
            reason = f"A step could not be captured as a CUDA graph ({summary(error)})"
            if self._has_ranks:
                raise RuntimeError(f"{reason}. Pass enforce_eager=True") from error
            logger.warning("%s, so steps that have none yet will run as with enforce_eager=True.", reason)
        self.is_eager = True
        release_memory()
        return None


class CudaGraphRunner:
    """The CUDA graph of one bucket. Its first run is a real one, after which it is captured, or else stays eager."""

    def __init__(self, capturer: Capturer, inputs: Mapping[str, Tensor], work: Work, cache: "CudaGraphCache") -> None:
        self.has_run = False
        self.captured: Any = None  # What `work` returned beside its results.
        self._capturer = capturer
        self._device = capturer.device
        self._work = work
        self._buffer = cache.buffer
        self._is_worth_a_graph = len(inputs.get("tokens", ())) <= MOST_CAPTURED_ROWS
        self._layout = _Layout(list(inputs.values()), _ALIGNMENT)
        self._block = self._buffer("inputs", self._layout.size)
        self._inputs = dict(zip(inputs, self._layout.tensors(self._block), strict=True))
        self._replay: Callable[[], None] | None = None

    @property
    def is_captured(self) -> bool:
        return self._replay is not None

    def upload(self, inputs: Mapping[str, Tensor]) -> None:
        staging = self._device.staging(self._layout.size)
        for place, tensor in zip(self._layout.arrays(staging.numpy()), inputs.values(), strict=True):
            place[...] = tensor.numpy()
        self._block.copy_(staging, non_blocking=True)

    def upload_some(self, inputs: Mapping[str, Tensor]) -> None:
        for name, tensor in inputs.items():
            staging = self._device.staging(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
            self._inputs[name].copy_(staging.copy_(tensor), non_blocking=True)

    def start(self) -> Callable[[], list[Tensor]]:
        """Queues it on the inputs that are on the device, and returns what waits for its results."""
        if self._replay is None:
            self._queue()
            if self._is_worth_a_graph:
                self._replay = self._capturer.capture(self._queue)
        else:
            self._replay()
        self.has_run = True
        wait = self._device.download(self._results)
        layout = self._result_layout
        # Results outlive the step, and pinned memory that another thread frees during a capture would spoil it.
        return lambda: [torch.from_numpy(array) for array in layout.arrays(wait().copy())]

    def _queue(self) -> None:
        results, self.captured = self._work(self._inputs)
        self._result_layout = _Layout(results)
        self._results = self._buffer("results", self._result_layout.size)
        if parts := [results[i].flatten().view(torch.uint8) for i in self._result_layout.order if results[i].numel()]:
            torch.cat(parts, out=self._results)


class CudaGraphCache:
    """The graphs of all buckets. They share their buffers, since a step's results are copied out before the next."""

    def __init__(self, capturer: Capturer) -> None:
        self._capturer = capturer
        self._device = capturer.device
        self._graphs: OrderedDict[Hashable, CudaGraphRunner] = OrderedDict()
        self._buffers: dict[str, Tensor] = {}

    def get(self, inputs: Mapping[str, Tensor], variant: Hashable, work: Work) -> CudaGraphRunner:
        key = variant, *(tensor.shape for tensor in inputs.values())
        if key not in self._graphs:
            self._graphs[key] = CudaGraphRunner(self._capturer, inputs, work, self)
            if len(self._graphs) > _MOST_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def buffer(self, purpose: str, size: int) -> Tensor:
        """Static bytes on the device. A graph that was captured before a buffer grew keeps the old one."""
        if purpose not in self._buffers or len(self._buffers[purpose]) < size:
            self._buffers[purpose] = torch.empty(max(2 * size, 2**16), dtype=torch.uint8, device=self._device.device)
        return self._buffers[purpose][:size]
