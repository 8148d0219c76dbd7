"""Sets aside what the caller has configured in torch, which would otherwise end up in a graph or a result."""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autodeploy.base import disk_cache, private_transformers
from autodeploy.base.log import filtered
from autodeploy.kernels.private_torch import GLOBAL_HOOKS, without_modes

# torch.export keeps its state in globals. So one thread has them at a time.
_lock = threading.RLock()
_plain_threads: list[int] = []  # Those within `plain_torch`, once for each time that they have entered it.
_plain_threads_changed = threading.Condition()
_process_settings = contextlib.ExitStack()


def _forget_other_threads() -> None:
    global _lock, _plain_threads_changed
    _lock, _plain_threads_changed = threading.RLock(), threading.Condition()
    _plain_threads[:] = [thread for thread in _plain_threads if thread == threading.get_ident()]
    if not _plain_threads:
        _process_settings.close()


os.register_at_fork(after_in_child=_forget_other_threads)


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


def _unless_plain(hook: Callable[..., Any], *args: Any) -> Any:
    return None if threading.get_ident() in _plain_threads else hook(*args)


@contextlib.contextmanager
def _without_global_hooks(hooks: dict[int, Any]) -> Iterator[None]:
    """Hooks on all modules go on running for other threads."""
    originals = dict(hooks)
    hooks.update({key: functools.partial(_unless_plain, hook) for key, hook in originals.items()})
    try:
        yield
    finally:
        hooks.update({key: hook for key, hook in originals.items() if key in hooks})


def _make_process_plain() -> None:
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    _process_settings.enter_context(_set_to(torch.float32, torch.get_default_dtype(), torch.set_default_dtype))
    if matmul.fp32_precision not in ("none", "ieee"):
        set_precision = functools.partial(setattr, matmul, "fp32_precision")
        _process_settings.enter_context(_set_to("ieee", matmul.fp32_precision, set_precision))
    for hooks in GLOBAL_HOOKS:
        _process_settings.enter_context(_without_global_hooks(hooks))


@contextlib.contextmanager
def _plain_process() -> Iterator[None]:
    """The settings that all threads share. The first thread to come changes them, and the last to go restores them."""
    with _lock, _plain_threads_changed:
        if not _plain_threads:
            _make_process_plain()
        _plain_threads.append(threading.get_ident())
    try:
        yield
    finally:
        with _plain_threads_changed:
            _plain_threads.remove(threading.get_ident())
            if not _plain_threads:
                _process_settings.close()
            _plain_threads_changed.notify_all()


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Torch as it is after its import. The caller's settings come back at the end. Threads may be in it together."""
    with _plain_process(), contextlib.ExitStack() as stack:
        stack.enter_context(without_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        set_gpu_autocast = functools.partial(torch.set_autocast_enabled, "cuda")
        stack.enter_context(_set_to(False, torch.is_autocast_enabled("cuda"), set_gpu_autocast))
        flushes_denormals = not torch.tensor(torch.finfo(torch.float32).tiny) / 2
        stack.enter_context(_set_to(False, flushes_denormals, torch.set_flush_denormal))
        yield


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Waits for other threads to leave `plain_torch`, and keeps them out."""
    with _lock:
        with _plain_threads_changed:
            _plain_threads_changed.wait_for(lambda: set(_plain_threads) <= {threading.get_ident()})
        yield


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    with _lock, private_transformers.context_variables_per_thread():
        yield


def _is_not_about_speed(record: logging.LogRecord) -> bool:
    """Transformers warns that its own recurrences are slow, and the engine only traces and checks against them."""
    return "falling back to its reference PyTorch implementation" not in record.getMessage()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """A compile depends on nothing that the caller has set, and goes into the compile cache only if it succeeds."""
    without_advice = filtered(logging.getLogger("transformers.integrations.hub_kernels"), _is_not_about_speed)
    with _alone(), plain_torch(), without_advice, disk_cache.deferred_writes():
        yield
