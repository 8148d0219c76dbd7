"""Adds a LoRA branch to a layer of transformers' model, as PEFT does. An engine's `add_lora` is checked against it."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.core.interfaces import ADAPTER_PREFIX

DOWN, UP, MAGNITUDE = (ADAPTER_PREFIX + name for name in ("A", "B", "magnitude"))


class Branch(NamedTuple):
    """The adapter's keys for one layer. `kind` is "linear", "embedding", or "transposed" for GPT-2's Conv1D."""

    kind: str
    scaling: float
    down: str
    up: str
    magnitude: str | None  # DoRA's.

    @property
    def keys(self) -> list[str]:
        return [self.down, self.up, *filter(None, [self.magnitude])]


def kind_of(layer: torch.nn.Module) -> str | None:
    if isinstance(layer, torch.nn.Embedding):
        return "embedding"
    if isinstance(layer, torch.nn.Linear):
        return "linear"
    return "transposed" if type(layer).__name__ == "Conv1D" else None


def as_linear(weight: Tensor, kind: str) -> Tensor:
    """A layer's weight as `[outputs, inputs]`."""
    return weight if kind == "linear" else weight.T


def low_rank_term(layer: Any, x: Tensor, down: Tensor, up: Tensor, scaling: float = 1.0) -> Tensor:
    """What the factors, `[rank, inputs]` and `[outputs, rank]`, add to the layer's result for `x`."""
    if kind_of(layer) == "embedding":  # Gemma's scales what it looks up.
        low_rank = functional.embedding(x, down.T) * getattr(layer, "embed_scale", 1.0)
    else:
        low_rank = functional.linear(x, down)
    return functional.linear(low_rank * scaling, up)


def _add_branch(branch: Branch, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    down, up = getattr(layer, DOWN), getattr(layer, UP)
    output = output + low_rank_term(layer, inputs[0], down, up, branch.scaling)
    if branch.magnitude is None:
        return output
    adapted = as_linear(layer.weight, branch.kind) + branch.scaling * torch.mm(up, down)
    gain = getattr(layer, MAGNITUDE) / adapted.square().sum(1).sqrt()
    bias = getattr(layer, "bias", None)
    return output * gain if bias is None else output * gain + bias * (1 - gain)


def attach(layer: Any, branch: Branch, rank: int, *, runs: bool) -> None:
    """Gives a layer on the meta device the branch's parameters, and if it `runs`, a hook that does so."""
    outputs, inputs = as_linear(layer.weight, branch.kind).shape
    shapes: dict[str, tuple[int, ...]] = {DOWN: (rank, inputs), UP: (outputs, rank)}
    if branch.magnitude is not None:
        shapes[MAGNITUDE] = (outputs,)
    for name, shape in shapes.items():
        setattr(layer, name, torch.nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False))
    if runs:
        layer.register_forward_hook(functools.partial(_add_branch, branch))
