"""Every private name of torch that we use. None is read with a default, so one that is missing fails by name."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch._C import _disabled_torch_function_impl as no_torch_function
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

GLOBAL_HOOKS = _global_forward_pre_hooks, _global_forward_hooks
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass


def op_name(target: Any) -> str:
    """Without its namespace and overload. Empty for a node's target that is no op."""
    return target._opname if isinstance(target, OpOverload) else ""


def schema_of(target: Any) -> Any:
    """`None` for a node's target that is no op."""
    return target._schema if isinstance(target, OpOverload) else None


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Sets this thread's function and dispatch modes aside. A default device is one of these."""
    modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with _disable_current_modes():
            yield
    finally:
        for mode in reversed(modes):
            torch.overrides._push_mode(mode)


def core_decompositions() -> dict[Any, Any]:
    from torch._decomp import core_aten_decompositions

    return dict(core_aten_decompositions().items())


def gloo_on_loopback(timeout: timedelta) -> Any:
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
    return options


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def start_all_gather(group: Any, everyones: torch.Tensor, part: torch.Tensor) -> Any:
    return group._allgather_base(everyones, part)


def scaled_matmul(
    a: torch.Tensor, b: torch.Tensor, row_scales: torch.Tensor, column_scales: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    return torch._scaled_mm(a, b, row_scales, column_scales, out_dtype=dtype, use_fast_accum=False)


def grouped_matmul(a: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return torch._grouped_mm(a, matrices, ends)


def remove_forward_hooks(module: torch.nn.Module) -> None:
    module._forward_hooks.clear()
