"""Limits Mamba-2's time step on transformers' one-token path, which is the one that is exported.

Transformers applies `time_step_limit` in training and in prefill, and leaves it out when it decodes.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class _Clamped(TorchFunctionMode):
    """A mixer's time step is the result of its only softplus."""

    def __init__(self, low: float, high: float) -> None:
        super().__init__()
        self._bounds = {"min": low if low > 0 else None, "max": high if high < math.inf else None}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.clamp(**self._bounds) if func is functional.softplus else result


def _limited(forward: Callable[..., Any], low: float, high: float) -> Callable[..., Any]:
    def limited(*args: Any, **kwargs: Any) -> Any:
        with _Clamped(low, high):
            return forward(*args, **kwargs)

    return limited


def limit_time_steps(model: torch.nn.Module) -> None:
    module: Any
    for module in model.modules():
        low, high = map(float, getattr(module, "time_step_limit", None) or (0, math.inf))
        if low > 0 or high < math.inf:
            module.forward = _limited(module.forward, low, high)
