"""Copies a checkpoint's tensors to a GPU."""

import torch
from torch import Tensor

_STAGING_BYTES = 2**26
_LEAST_STAGED_BYTES = 2**20


def upload(tensor: Tensor, device: torch.device | None) -> Tensor:
    """As `tensor.to(device)`, in which CUDA would have one thread map the file's pages and copy them.

    Here all of torch's threads do that, into pinned memory, which the GPU reads at the speed of its bus.
    """
    is_staged = tensor.device.type == "cpu" and tensor.is_contiguous() and tensor.nbytes >= _LEAST_STAGED_BYTES
    if device is None or device.type == "cpu" or not is_staged:
        return tensor.to(device)
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    length = _STAGING_BYTES // tensor.itemsize
    staging = torch.empty(length, dtype=tensor.dtype, pin_memory=device.type == "cuda")
    pieces = (whole.detach().view(-1).split(length) for whole in (tensor, result))
    for source, destination in zip(*pieces, strict=True):
        destination.copy_(staging[: len(source)].copy_(source))
    return result
