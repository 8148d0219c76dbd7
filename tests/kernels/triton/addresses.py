"""Makes the interpreter refuse the addresses at which a GPU would fault, or spoil a neighbouring tensor.

On the host, a load that strays from its tensor seldom crashes, and one that is misaligned never does.
"""

import torch
from triton.runtime.interpreter import InterpreterBuilder

_extents = []  # The first byte and the end of each tensor that the running kernel was given.


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def confine_to(args):
    _extents[:] = [_extent(arg) for arg in args if isinstance(arg, torch.Tensor) and arg.numel()]


def _check(pointers, mask):
    addresses = pointers.data[mask.data.astype(bool, copy=False)]
    if addresses.size:
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        low, high = int(addresses.min()), int(addresses.max()) + size
        assert any(start <= low and high <= end for start, end in _extents), "an address lies outside its tensor"
        assert low % size == 0, "an address is misaligned"


def _checked(name, pointers_at, mask_at):
    plain = getattr(InterpreterBuilder, name)

    def access(self, *args):
        _check(args[pointers_at], args[mask_at])
        return plain(self, *args)

    setattr(InterpreterBuilder, name, access)


def install():
    _checked("create_masked_load", 0, 1)
    _checked("create_masked_store", 0, 2)
    _checked("create_atomic_rmw", 1, 3)
