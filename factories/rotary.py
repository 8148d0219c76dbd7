"""Fixes the rotary embeddings that transformers would choose by the longest sequence in each batch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def short_lengths(config: Any) -> list[int]:
    """The lengths beyond which a model changes to its frequencies or scales for long sequences."""
    given = getattr(config, "rope_parameters", None) or {}
    sets = [own for own in (given, *given.values()) if isinstance(own, Mapping)]
    return [
        own.get("original_max_position_embeddings", 0) for own in sets if own.keys() & {"long_factor", "long_mscale"}
    ]


class _LastPosition(TorchFunctionMode):
    """Answers for the largest position of a batch."""

    def __init__(self, position: int) -> None:
        super().__init__()
        self._position = position

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.max and len(args) == 1 and not kwargs and args[0].dtype == torch.int64:
            return self._position
        return func(*args, **(kwargs or {}))


def _at_length(forward: Callable[..., Any], length: int) -> Callable[..., Any]:
    def fixed(*args: Any, **kwargs: Any) -> Any:
        with _LastPosition(length - 1):
            return forward(*args, **kwargs)

    return fixed


def fix_rotary_length(model: torch.nn.Module, length: int) -> None:
    """Every sequence gets the frequencies of one this long. Dynamic RoPE changes none within the model's length."""
    module: Any
    for module in model.modules():
        stated = getattr(module, "rope_type", "default")
        kinds = stated if isinstance(stated, dict) else {None: stated}
        if set(kinds.values()) == {"default"}:
            continue
        for layer_type, kind in kinds.items():
            if kind == "longrope":
                last = torch.tensor([[length - 1]], device=next(module.buffers()).device)
                module(last.float(), last, *filter(None, [layer_type]))
        kinds = {own: "default" if kind in ("longrope", "dynamic") else kind for own, kind in kinds.items()}
        module.rope_type, module.forward = kinds.get(None, kinds), _at_length(module.forward, length)
