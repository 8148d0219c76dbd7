"""Lets each row of a step have its own RoPE frequencies, where transformers picks them by the batch's longest."""

import contextlib
import contextvars
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autodeploy.base.scoped import holding
from autodeploy.kernels.private_torch import pytree

_ROPE_LENGTHS: contextvars.ContextVar[Tensor | None] = contextvars.ContextVar("rope_lengths", default=None)


def rope_switches(config: Any) -> list[int]:
    """The lengths beyond which a model changes to its long-context RoPE frequencies or scales."""
    given = getattr(config, "rope_parameters", None) or {}
    parameter_sets = [rope for rope in (given, *given.values()) if isinstance(rope, Mapping)]
    lengths = {
        rope.get("original_max_position_embeddings", 0)
        for rope in parameter_sets
        if any(rope.get(f"long_{name}") != rope.get(f"short_{name}") for name in ("factor", "mscale"))
    }
    return sorted(lengths)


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


def _rope_types(module: Any) -> dict[str | None, str]:
    """By layer type, or under `None` if the module serves all layers."""
    stated = getattr(module, "rope_type", "default")
    return stated if isinstance(stated, dict) else {None: stated}


def _at_length(rotary: Any, length: int) -> Callable[..., Any]:
    """The module's forward pass, with the frequencies of a sequence of `length` tokens.

    Dynamic RoPE changes no frequency within the model's context length.
    """
    pinned = copy.deepcopy(rotary)
    kinds = _rope_types(pinned)
    for layer_type, kind in kinds.items():
        if kind == "longrope":  # The call leaves the frequencies in the module's buffer.
            last = torch.tensor([[length - 1]])
            pinned(last.float(), last, *filter(None, [layer_type]))
    kinds = {key: "default" if kind in ("longrope", "dynamic") else kind for key, kind in kinds.items()}
    pinned.rope_type = kinds.get(None, kinds)

    def forward(*args: Any, **kwargs: Any) -> Any:
        with _LastPosition(length - 1):
            return pinned.forward(*args, **kwargs)

    return forward


def _switching(rotary: Any, switches: Sequence[int]) -> Callable[..., Any]:
    shortest = _at_length(rotary, 1)
    beyond = {switch: _at_length(rotary, switch + 1) for switch in switches}

    def forward(x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        tables = shortest(x, position_ids, *args, **kwargs)
        lengths = _ROPE_LENGTHS.get()
        for switch, longer in beyond.items():
            is_beyond = (position_ids + 1 if lengths is None else lengths).reshape(1, 1, 1) > switch
            tables = pytree.tree_map(
                functools.partial(torch.where, is_beyond), longer(x, position_ids, *args, **kwargs), tables
            )
        return tables

    return forward


def switch_rope_by_row(model: torch.nn.Module, switches: Sequence[int]) -> None:
    """Prepares a model for tracing one token, whose frequencies then follow from `given_rope_lengths`.

    Outside that context, the token is taken to be its sequence's last.
    """
    module: Any
    for module in model.modules():
        if set(_rope_types(module).values()) != {"default"}:
            module.forward = _switching(module, switches)


def given_rope_lengths(lengths: Tensor | None) -> contextlib.AbstractContextManager[None]:
    return holding(_ROPE_LENGTHS, lengths)
