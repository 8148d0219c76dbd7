"""How kernels are declared and started."""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels import table
from autodeploy.kernels.private_torch import OpOverload
from autodeploy.kernels.triton.features import DEPENDENT_LAUNCH, uses

F = TypeVar("F", bound=Callable[..., Any])

Value = tl.tensor
Count = tl.int32
Real = tl.float32


class Launch(NamedTuple):
    function: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]


_RECORDED: ContextVar[dict[Hashable, Launch] | None] = ContextVar("recorded", default=None)


def implements(op: OpOverload, **traits: Any) -> Callable[[F], F]:
    """Registers a launcher as the op's GPU kernel. `traits` are the other fields of `table.Kernel`."""

    def register(launcher: F) -> F:
        table.register(op, table.GPU, table.Kernel(launcher, **traits))
        return launcher

    return register


def kernel(function: Callable[..., None]) -> Any:
    """Triton would compile apart for a `Count` of 1 or a multiple of 16, and might then sum in another order."""
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation is Count])


def unaligned_kernel(*, aligned: tuple[str, ...]) -> Callable[[Callable[..., None]], Any]:
    """As `kernel`, and nor does it compile apart for the alignment of any tensor but those named."""

    def declare(function: Callable[..., None]) -> Any:
        parameters = inspect.signature(function).parameters.values()
        names = [p.name for p in parameters if p.annotation in (Count, Value) and p.name not in aligned]
        return triton.jit(function, do_not_specialize=names)

    return declare


def launch(function: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    if len(devices := {arg.device for arg in args if isinstance(arg, Tensor)}) > 1:
        raise ValueError(f"{function.__name__} was given tensors on {' and '.join(sorted(map(str, devices)))}")
    if 0 not in grid:
        # A compiler that fuses multiplies and adds may do so differently for each tile shape.
        fixed = {"enable_fp_fusion": False, "launch_pdl": uses(args[0].device, DEPENDENT_LAUNCH)}
        if (recorded := _RECORDED.get()) is None:
            start(function, grid, args, options | fixed)
        else:
            key = function, *map(_compiled_for, args), *options.items(), *fixed.items()
            recorded[key] = Launch(function, grid, args, options | fixed)


def start(function: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> None:
    if not args[0].is_meta:
        function[grid](*args, **options)


def _compiled_for(argument: Any) -> Hashable:
    return (argument.dtype, argument.data_ptr() % 16) if isinstance(argument, Tensor) else argument


@contextlib.contextmanager
def recording() -> Iterator[dict[Hashable, Launch]]:
    """This thread's launches are collected and not started. One stands for all that Triton could not tell apart."""
    recorded: dict[Hashable, Launch] = {}
    token = _RECORDED.set(recorded)
    try:
        yield recorded
    finally:
        _RECORDED.reset(token)


def lanes(count: int, least: int = 16) -> int:
    """The length of a block that holds `count` elements."""
    return max(1 << (count - 1).bit_length(), least)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def stride(x: Tensor) -> int:
    """From one row to the next. A vector serves every row."""
    if x.shape[-1] > 1 and x.stride(-1) != 1:
        raise ValueError("a GPU kernel needs each row to be contiguous")
    return x.stride(0) if x.ndim > 1 else 0
