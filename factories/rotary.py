"""Pins the RoPE frequencies that transformers would otherwise choose by the longest sequence in each batch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def short_lengths(config: Any) -> list[int]:
    """The lengths beyond which a model switches to its long-context RoPE frequencies or scales."""
    given = getattr(config, "rope_parameters", None) or {}
    parameter_sets = [rope for rope in (given, *given.values()) if isinstance(rope, Mapping)]
    return [
        rope.get("original_max_position_embeddings", 0)
        for rope in parameter_sets
        if rope.keys() & {"long_factor", "long_mscale"}
    ]


def scaled_length(config: Any, stated: int) -> int:
    """The context that RoPE scaling gives a model whose config states `stated` positions.

    Adding YaRN or linear scaling to a config leaves that number as it was. The configs of the other kinds, and those
    with RoPE by layer type, state the full length.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    unscaled = {"yarn": rope.get("original_max_position_embeddings") or stated, "linear": stated}
    return max(stated, int(unscaled.get(rope.get("rope_type", ""), 0) * (rope.get("factor") or 1)))


class _LastPosition(TorchFunctionMode):
    """Makes `torch.max` of the position ids return a fixed position, whatever the batch holds."""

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
    """Makes every sequence use the RoPE frequencies of one of `length` tokens.

    Dynamic RoPE changes no frequency within the model's context length.
    """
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
        kinds = {key: "default" if kind in ("longrope", "dynamic") else kind for key, kind in kinds.items()}
        module.rope_type = kinds.get(None, kinds)
        module.forward = _at_length(module.forward, length)
