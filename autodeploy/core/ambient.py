"""Sets aside what the caller has configured in torch, which would otherwise end up in a graph or a result."""

import contextlib
import functools
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn.modules import module as nn_module
from torch.utils._python_dispatch import _disable_current_modes

from autodeploy.core import disk_cache

# torch.export keeps its state in globals, and so does `plain_torch`. So one thread has them at a time.
_lock = threading.RLock()


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)


@contextlib.contextmanager
def _set_to(wanted: Any, current: Any, change: Callable[[Any], object]) -> Iterator[None]:
    if current == wanted:
        yield
        return
    change(wanted)
    try:
        yield
    finally:
        change(current)


@contextlib.contextmanager
def _without_function_modes() -> Iterator[None]:
    """A default device is one of these."""
    modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch.overrides._push_mode(mode)


def _unless_on(thread: int, hook: Callable[..., Any], *args: Any) -> Any:
    return None if threading.get_ident() == thread else hook(*args)


@contextlib.contextmanager
def _without_global_hooks(hooks: dict[int, Any]) -> Iterator[None]:
    """Hooks on all modules go on running for other threads."""
    originals = dict(hooks)
    hooks.update({key: functools.partial(_unless_on, threading.get_ident(), hook) for key, hook in originals.items()})
    try:
        yield
    finally:
        hooks.update({key: hook for key, hook in originals.items() if key in hooks})


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Torch as it is after its import. The caller's settings come back at the end."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with _lock, contextlib.ExitStack() as stack:
        stack.enter_context(_without_function_modes())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(
            _set_to(False, torch.is_autocast_enabled("cuda"), functools.partial(torch.set_autocast_enabled, "cuda"))
        )
        stack.enter_context(_set_to(torch.float32, torch.get_default_dtype(), torch.set_default_dtype))
        if matmul.fp32_precision not in ("none", "ieee"):
            stack.enter_context(
                _set_to("ieee", matmul.fp32_precision, functools.partial(setattr, matmul, "fp32_precision"))
            )
        flushes_denormals = not torch.tensor(torch.finfo(torch.float32).tiny) / 2
        stack.enter_context(_set_to(False, flushes_denormals, torch.set_flush_denormal))
        for hooks in (nn_module._global_forward_pre_hooks, nn_module._global_forward_hooks):
            stack.enter_context(_without_global_hooks(hooks))
        yield


# The modules that have a class `CompileableContextVar`.
_CONTEXT_VARIABLE_MODULES = ("transformers.utils.output_capturing", "kernels._internals.layer.layer")


@contextlib.contextmanager
def context_variables_per_thread() -> Iterator[None]:
    """Keeps an export and the models that other threads run from overwriting each other's state.

    While one thread exports, `torch.compiler.is_compiling()` is true on all. Transformers and its `kernels` package
    then store their context variables in globals, which TorchDynamo needs and a non-strict export does not.
    """
    with _lock, contextlib.ExitStack() as stack:
        for name in _CONTEXT_VARIABLE_MODULES:
            if variable_class := getattr(sys.modules.get(name), "CompileableContextVar", None):
                stack.enter_context(
                    mock.patch.multiple(
                        variable_class,
                        get=lambda variable: variable.context_var.get(),
                        set=lambda variable, value: variable.context_var.set(value),
                        reset=lambda variable, token: variable.context_var.reset(token),
                    )
                )
        yield


def _is_not_about_speed(record: logging.LogRecord) -> bool:
    return "falling back to its reference PyTorch implementation" not in record.getMessage()


@contextlib.contextmanager
def _without_advice_on_kernels() -> Iterator[None]:
    """Transformers warns that its own recurrences are slow, and the engine only traces and checks against them."""
    logger = logging.getLogger("transformers.integrations.hub_kernels")
    logger.addFilter(_is_not_about_speed)
    try:
        yield
    finally:
        logger.removeFilter(_is_not_about_speed)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """A compile depends on nothing that the caller has set, and goes into the compile cache only if it succeeds."""
    with plain_torch(), _without_advice_on_kernels(), disk_cache.deferred_writes():
        yield
