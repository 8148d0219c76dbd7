"""Keeps a CUDA graph for each bucket, with static buffers: one copy takes its inputs in, and one its results out."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autodeploy.base.device import release_memory
from autodeploy.base.errors import summary
from autodeploy.base.log import logger
from autodeploy.core.step import Array
from autodeploy.runtime.gpu.device import CudaDevice

_ALIGNMENT = 16  # Triton compiles apart for pointers that are not so aligned.
_MOST_GRAPHS = 512
MOST_CAPTURED_ROWS = 512  # A larger step takes longer than its launches do, and its graph would only hold memory.
_MASKS = "masks"


class Work(NamedTuple):
    """What a graph queues on its static inputs. With a `first_half`, it becomes two graphs."""

    queue: Callable[..., list[Tensor]]  # Takes the inputs, then what `first_half` returned. Returns the results.
    first_half: Callable[[dict[str, Tensor]], Any] | None = None


class _Layout:
    """Arrays or tensors side by side in a block of bytes, those of the widest type first."""

    def __init__(self, parts: Sequence[Array], alignment: int = 1) -> None:
        self.order = sorted(range(len(parts)), key=lambda index: -parts[index].itemsize)
        self._places: list[Any] = [None] * len(parts)
        self.size = 0
        for index in self.order:
            x = parts[index]
            sample = torch.empty(0, dtype=x.dtype) if isinstance(x, Tensor) else torch.from_numpy(np.empty(0, x.dtype))
            self._places[index] = self.size, x.nbytes, tuple(x.shape), sample.dtype, sample.numpy().dtype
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
        self.caches: weakref.WeakSet[CudaGraphCache] = weakref.WeakSet()
        self._has_ranks = has_ranks

    def forget_graphs(self) -> None:
        """For when weights or caches move. Each bucket is captured again when a step next needs it."""
        for cache in self.caches:
            cache.clear()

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
    """The CUDA graph of one bucket. Its first run is a real one, after which it is captured, or else stays eager.

    The masks of grammars have a buffer of their own, since they may come after the first half has been queued.
    """

    def __init__(
        self, capturer: Capturer, inputs: Mapping[str, np.ndarray], work: Work, cache: "CudaGraphCache"
    ) -> None:
        self.has_run = False
        self.results: list[Tensor] = []  # Where they stay on the device, until the next step ends.
        self._capturer = capturer
        self._device = capturer.device
        self._work = work
        self._buffer = cache.buffer
        self._is_worth_a_graph = len(inputs.get("tokens", ())) <= MOST_CAPTURED_ROWS
        self._names = [name for name in inputs if name != _MASKS]
        self._layout = _Layout([inputs[name] for name in self._names], _ALIGNMENT)
        self._block = self._buffer("inputs", self._layout.size)
        tensors = dict(zip(self._names, self._layout.tensors(self._block), strict=True))
        if _MASKS in inputs:
            self._mask_block = self._buffer(_MASKS, inputs[_MASKS].nbytes)
            [tensors[_MASKS]] = _Layout([inputs[_MASKS]]).tensors(self._mask_block)
        self.inputs = {name: tensors[name] for name in inputs}
        self._halfway: list[Any] = []  # What the first half has returned, until the second takes it.
        self._replay_first_half: Callable[[], None] | None = None
        self._replay: Callable[[], None] | None = None

    @property
    def is_captured(self) -> bool:
        return self._replay is not None

    def upload(self, inputs: Mapping[str, np.ndarray]) -> None:
        """All but the masks."""
        staging = self._device.staging(self._layout.size)
        for place, name in zip(self._layout.arrays(staging.numpy()), self._names, strict=True):
            place[...] = inputs[name]
        self._block.copy_(staging, non_blocking=True)

    def upload_masks(self, masks: np.ndarray) -> None:
        """They need no padding, since no node names a row beyond them."""
        staging = self._device.staging(masks.nbytes)
        staging.numpy()[:] = masks.reshape(-1).view(np.uint8)
        self._mask_block[: masks.nbytes].copy_(staging, non_blocking=True)

    def start_first_half(self) -> None:
        """No other graph may run between this and `start`, since the graphs share their memory."""
        if self._replay and self._replay_first_half:
            self._replay_first_half()
        else:
            self._queue_first_half()

    def start(self) -> Callable[[], list[np.ndarray]]:
        """Queues it, or its second half, on the inputs that are on the device. Returns what waits for its results."""
        if self._replay:
            self._replay()
        else:
            self._queue()
            if self._is_worth_a_graph:
                self._capture()
        self.has_run = True
        wait = self._device.download(self._result_block)
        layout = self._result_layout
        # Results outlive the step, and pinned memory that another thread frees during a capture would spoil it.
        return lambda: layout.arrays(wait().copy())

    def _capture(self) -> None:
        if self._work.first_half:
            self._replay_first_half = self._capturer.capture(self._queue_first_half)
        self._replay = self._capturer.capture(self._queue)

    def _queue_first_half(self) -> None:
        assert self._work.first_half is not None
        self._halfway = [self._work.first_half(self.inputs)]

    def _queue(self) -> None:
        halfway, self._halfway = self._halfway, []
        results = self._work.queue(self.inputs, *halfway)
        self._result_layout = _Layout(results)
        self._result_block = self._buffer("results", self._result_layout.size)
        self.results = self._result_layout.tensors(self._result_block)
        if parts := [results[i].flatten().view(torch.uint8) for i in self._result_layout.order if results[i].numel()]:
            torch.cat(parts, out=self._result_block)


class CudaGraphCache:
    """The graphs of all buckets. They share their buffers, since a step's results are copied out before the next."""

    def __init__(self, capturer: Capturer) -> None:
        self._capturer = capturer
        self._device = capturer.device
        self._graphs: OrderedDict[Hashable, CudaGraphRunner] = OrderedDict()
        self._buffers: dict[str, Tensor] = {}
        capturer.caches.add(self)

    def clear(self) -> None:
        self._graphs.clear()

    def get(self, inputs: Mapping[str, np.ndarray], variant: Hashable, work: Work) -> CudaGraphRunner:
        key = variant, *[array.shape for array in inputs.values()]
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
