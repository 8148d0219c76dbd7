"""Defines an op from its PyTorch reference: schema, fake and native CPU kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from autodeploy.kernels import native

_LIBRARY = torch.library.Library("autodeploy", "FRAGMENT")

REFERENCES: dict[OpOverload, Callable[..., Any]] = {}
NATIVE_OPS: set[OpOverload] = {torch.ops.aten.narrow.default}


def define(
    fake: Callable[..., Any], *, writes: Sequence[str] = (), marker: bool = False
) -> Callable[[Callable[..., Any]], Any]:
    """Turns a reference into the op `torch.ops.autodeploy.<its name>`, run by the kernel of that name.

    A marker has no kernel: passes replace it before the graph runs.
    """

    def register(reference: Callable[..., Any]) -> OpOverload:
        name = reference.__name__
        _LIBRARY.define(name + torch.library.infer_schema(reference, mutates_args=writes))
        op = getattr(torch.ops.autodeploy, name).default
        _LIBRARY.impl(name, reference if marker else functools.partial(native.call, op), "CPU")
        torch.library.register_fake(op, fake, lib=_LIBRARY)
        REFERENCES[op] = reference
        if not marker:
            NATIVE_OPS.add(op)
        return op

    return register


def like_first(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


def unknown_size() -> torch.SymInt:
    """For fakes: a size that depends on the data."""
    return torch.library.get_ctx().new_dynamic_size()
