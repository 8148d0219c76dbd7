"""Large allocations. On the host, they take no memory until they are written."""

import contextlib
import ctypes
import math
import mmap
import sys
from collections.abc import Iterable, Sequence

import torch

_ALIGNMENT = 64
# Linux joins neighbouring mappings, and without this flag refuses to fork once one is larger than the memory, as two
# engines' unused KV caches can be. Python names the flag from 3.13 on.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


def allocate(
    specs: Sequence[tuple[Sequence[int], torch.dtype]],
    *,
    huge_pages: bool = False,
    on_meta: bool = False,
    gpu: torch.device | None = None,
) -> list[torch.Tensor]:
    """Zeroed tensors of the given shapes and types, side by side in one mapping, or on the meta device or a GPU.

    Huge pages speed up the streaming of weights, but would make a sparsely used cache resident.
    """
    if on_meta or gpu:
        return [torch.zeros(shape, dtype=dtype, device="meta" if on_meta else gpu) for shape, dtype in specs]
    sizes = [-(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for shape, dtype in specs]
    memory = mmap.mmap(-1, max(sum(sizes), 1), flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux takes the advice, and not every Linux.
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    tensors, offset = [], 0
    for (shape, dtype), size in zip(specs, sizes, strict=True):
        if size:
            tensors.append(torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=offset).view(*shape))
        else:  # frombuffer refuses a count of zero.
            tensors.append(torch.empty(shape, dtype=dtype))
        offset += size
    return tensors


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous tensor on the host, which must outlive the result."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def release(tensors: Iterable[torch.Tensor]) -> None:
    """Gives the system back the pages that lie wholly within these contiguous tensors, whose values are then lost.

    Neighbours go as one range, so that no huge page is split between them.
    """
    ranges: list[list[int]] = []
    for start, size in sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors):
        if ranges and ranges[-1][1] == start:
            ranges[-1][1] += size
        else:
            ranges.append([start, start + size])
    madvise = ctypes.CDLL(None).madvise
    for start, end in ranges:
        first = start + -start % mmap.PAGESIZE
        if (length := end - end % mmap.PAGESIZE - first) > 0:
            madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
