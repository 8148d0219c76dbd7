"""Defines an op from its PyTorch reference: schema, fake and native kernels."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from autodeploy.kernels import native
from autodeploy.kernels.cuda import launch

_LIBRARY = torch.library.Library("autodeploy", "FRAGMENT")

REFERENCES: dict[OpOverload, Callable[..., Any]] = {}
NATIVE_OPS: set[OpOverload] = {torch.ops.aten.narrow.default}
CUDA_FAKES: dict[OpOverload, Callable[..., Any]] = {}
"""The ops that are written in CUDA, each with the fake that allocates its outputs."""
TOKEN_MIXERS: list[OpOverload] = []
"""The markers through which a row depends on earlier rows. Every other op of a model treats each row alone."""


def _declare(function: Callable[..., Any], writes: Sequence[str]) -> OpOverload:
    _LIBRARY.define(function.__name__ + torch.library.infer_schema(function, mutates_args=writes))
    return getattr(torch.ops.autodeploy, function.__name__).default


def _in_triton(op: OpOverload, *args: Any) -> Any:
    from autodeploy.kernels.triton import KERNELS  # Only a CUDA build of torch comes with Triton.

    if op not in KERNELS:
        raise ValueError(f"{op._opname} runs on the host: give it CPU tensors")
    with torch.cuda.device(args[0].device):
        return KERNELS[op](*args)


def define(
    fake: Callable[..., Any],
    *,
    writes: Sequence[str] = (),
    marker: bool = False,
    mixes_tokens: bool = False,
    cuda: bool = False,
    complete: Callable[[dict[str, Any]], None] | None = None,
) -> Callable[[Callable[..., Any]], Any]:
    """Turns a reference into the op `torch.ops.autodeploy.<its name>`, run by the kernel of that name.

    A marker has no kernel: passes replace it before the graph runs. `complete` fills in arguments that the
    kernel needs and a caller may leave out.
    """

    def register(reference: Callable[..., Any]) -> OpOverload:
        op = _declare(reference, writes)
        signature = inspect.signature(reference)

        def run(kernel: Callable[..., Any], *args: Any) -> Any:
            bound = signature.bind(*args)
            bound.apply_defaults()  # The dispatcher drops trailing arguments that equal their defaults.
            if complete:
                complete(bound.arguments)
            return kernel(*bound.args)

        on_cpu = reference if marker else functools.partial(run, functools.partial(native.call, op))
        _LIBRARY.impl(op, on_cpu, "CPU")
        if cuda:
            CUDA_FAKES[op] = fake
        on_gpu = functools.partial(launch.call, op, fake) if cuda else functools.partial(_in_triton, op)
        _LIBRARY.impl(op, reference if marker else functools.partial(run, on_gpu), "CUDA")
        torch.library.register_fake(op, fake, lib=_LIBRARY)
        REFERENCES[op] = reference
        if not marker:
            NATIVE_OPS.add(op)
        if mixes_tokens:
            TOKEN_MIXERS.append(op)
        return op

    return register


def compose(*, writes: Sequence[str]) -> Callable[[Callable[..., None]], Any]:
    """Turns a function that calls other ops, and only writes to its arguments, into an op for every device."""

    def register(function: Callable[..., None]) -> OpOverload:
        op = _declare(function, writes)
        _LIBRARY.impl(op, function, "CompositeExplicitAutograd")
        torch.library.register_fake(op, nothing, lib=_LIBRARY)
        return op

    return register


def nothing(*_: Any) -> None:
    return None


def like_first(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


def unknown_size() -> torch.SymInt:
    """For fakes: a size that depends on the data."""
    return torch.library.get_ctx().new_dynamic_size()
