"""Hollow models: models that appear to be on the CPU, but whose weights are placeholders that take no memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from autodeploy.base import private_transformers
from autodeploy.factories.target.streamed_products import StreamedProducts
from autodeploy.kernels.private_torch import pytree
from autodeploy.kernels.quantized_tensor import as_plain

_PRODUCTS = functional.linear, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__


def _assign(module: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(owner), attribute, tensor)


def hollow_out(model: Any, groups: list[list[str]]) -> dict[torch.Tensor, str]:
    """Prepares a meta-device model for tracing, and returns the weight name of each placeholder.

    Buffers that are not in the checkpoint get their real values. A placeholder is one NaN broadcast to the weight's
    shape, so reading one by mistake shows in the result.
    """
    stored = {name for group in groups for name in group}
    _restore_buffers(model, model, "", stored)
    names = {}
    meta_tensors = model.state_dict(keep_vars=True)
    for group in groups:
        meta_tensor = meta_tensors[group[0]]
        placeholder = torch.full((), torch.nan if meta_tensor.is_floating_point() else 0, dtype=meta_tensor.dtype)
        placeholder = placeholder.expand(meta_tensor.shape)
        if isinstance(meta_tensor, torch.nn.Parameter):
            placeholder = torch.nn.Parameter(placeholder, requires_grad=False)
        for name in group:
            _assign(model, name, placeholder)
        names[placeholder] = group[0]
    return names


def _restore_buffers(module: torch.nn.Module, initialiser: Any, prefix: str, stored: set[str]) -> None:
    """Fills the buffers that are not in the checkpoint, with the nearest enclosing model's initialiser.

    That is given the buffer's own module, and then the enclosing model, which may fill those of its layers.
    """
    initialiser = module if private_transformers.can_fill_weights(module) else initialiser
    _fill_buffers(module, initialiser, prefix, stored, recurse=False)
    for name, child in module.named_children():
        _restore_buffers(child, initialiser, f"{prefix}{name}.", stored)
    if module is initialiser:
        _fill_buffers(module, initialiser, prefix, stored, recurse=True)


def _fill_buffers(module: torch.nn.Module, initialiser: Any, prefix: str, stored: set[str], *, recurse: bool) -> None:
    """Runs twice, on zeros and on ones. A buffer whose results differ was not initialised, and stays on meta."""
    buffers = module.named_buffers(recurse=recurse, remove_duplicate=False)
    empty = {name: buffer for name, buffer in buffers if buffer.is_meta and prefix + name not in stored}
    if not empty:
        return
    attempts = []
    for fill in (0, 1):
        for name, meta_tensor in empty.items():
            _assign(module, name, torch.full(meta_tensor.shape, fill, dtype=meta_tensor.dtype))
        with torch.no_grad():
            private_transformers.fill_weights(initialiser, module)
        attempts.append({name: module.get_buffer(name) for name in empty})
    for name, meta_tensor in empty.items():
        if not torch.equal(attempts[0][name], attempts[1][name]):
            _assign(module, name, meta_tensor)


class StreamWeights(TorchFunctionMode):
    """Runs a hollow model by reading each weight for just the call that uses it.

    With `products`, no matrix or table is converted whole.
    """

    _METADATA = frozenset({"shape", "dtype", "device", "ndim", "size", "dim"})

    def __init__(
        self,
        names: dict[torch.Tensor, str],
        read: Callable[[str], torch.Tensor],
        products: StreamedProducts | None = None,
    ) -> None:
        super().__init__()
        self._names = names
        self._readers: dict[torch.Tensor, Callable[[], torch.Tensor]] = {
            placeholder: functools.partial(read, name) for placeholder, name in names.items()
        }
        self._read_stack = functools.lru_cache(4)(read)
        self._products = products

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__ and args[0] in self._names and args[0].ndim == 3:
            return self._experts(*args)
        attribute = getattr(func, "__self__", func)  # A property arrives as its descriptor's `__get__`.
        if getattr(attribute, "__name__", None) in self._METADATA:
            return func(*args, **(kwargs or {}))
        if (result := self._streamed(func, args, kwargs or {})) is not None:
            return result
        args, kwargs = pytree.tree_map_only(torch.Tensor, self._real, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def _real(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._readers[tensor]().to(tensor.dtype) if tensor in self._readers else tensor

    def _experts(self, stack: torch.Tensor, index: Any) -> torch.Tensor:
        """One expert gets a placeholder of its own."""
        if isinstance(index, torch.Tensor) and not index.ndim and index.dtype == torch.int64:
            index = int(index)

        def read() -> torch.Tensor:
            return self._read_stack(self._names[stack])[index]

        if not isinstance(index, int):
            return read().to(stack.dtype)
        self._readers[placeholder := stack[index]] = read
        return placeholder

    def _streamed(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
        """The result of a call that multiplies with a stored matrix, or looks rows up in one. Else `None`."""
        if func is torch.addmm and len(args) == 3:
            args = *args[1:], args[0]
        elif func is not functional.embedding and func not in _PRODUCTS:
            return None
        if self._products is None or len(args) < 2 or args[1] not in self._readers or args[1].ndim != 2:
            return None
        x, weight, *rest = args
        if func is functional.embedding:
            if rest or kwargs.get("max_norm") is not None:
                return None
            rows = self._readers[weight]().index_select(0, self._real(x).flatten().long())
            return as_plain(rows).to(weight.dtype).view(*x.shape, weight.shape[1])
        if kwargs or x.dtype != weight.dtype:
            return None
        matrix = self._readers[weight]()
        result = self._products.linear(self._real(x), matrix if func is functional.linear else matrix.T)
        return result + self._real(rest[0]) if rest and rest[0] is not None else result
