"""Adds a LoRA branch to a layer. Its own weight stays as stored, since merging would have to round it again."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.base.threads import one_thread
from autodeploy.core.interfaces import ADAPTER_PREFIX

DOWN, UP, GAIN = (ADAPTER_PREFIX + name for name in ("A", "B", "gain"))


class Branch(NamedTuple):
    """The adapter's keys for one layer. `kind` is "linear", "embedding", or "transposed" for GPT-2's Conv1D."""

    kind: str
    scaling: float
    down: str
    up: str
    magnitude: str | None  # DoRA's.


def kind_of(layer: torch.nn.Module) -> str | None:
    if isinstance(layer, torch.nn.Embedding):
        return "embedding"
    if isinstance(layer, torch.nn.Linear):
        return "linear"
    return "transposed" if type(layer).__name__ == "Conv1D" else None


def as_linear(weight: Tensor, kind: str) -> Tensor:
    """A layer's weight as `[outputs, inputs]`."""
    return weight if kind == "linear" else weight.T


def _add_branch(branch: Branch, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    down = getattr(layer, DOWN)
    if branch.kind == "embedding":  # Gemma's scales what it looks up.
        low_rank = functional.embedding(inputs[0], down) * getattr(layer, "embed_scale", 1.0)
    else:
        low_rank = functional.linear(inputs[0], down)
    output = output + functional.linear(low_rank * branch.scaling, getattr(layer, UP))
    if branch.magnitude is None:
        return output
    gain = getattr(layer, GAIN)
    bias = getattr(layer, "bias", None)
    return output * gain if bias is None else output * gain + bias * (1 - gain)


def attach(layer: Any, branch: Branch, rank: int) -> None:
    """Gives a layer on the meta device the branch's parameters, and a hook that runs it."""
    outputs, inputs = as_linear(layer.weight, branch.kind).shape
    shapes: dict[str, tuple[int, ...]] = {UP: (outputs, rank)}
    shapes[DOWN] = (inputs, rank) if branch.kind == "embedding" else (rank, inputs)
    if branch.magnitude is not None:
        shapes[GAIN] = (outputs,)
    for name, shape in shapes.items():
        setattr(layer, name, torch.nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False))
    layer.register_forward_hook(functools.partial(_add_branch, branch))


def dora_gain(weight: Tensor, down: Tensor, up: Tensor, magnitude: Tensor, scaling: float) -> Tensor:
    """What scales each row of the adapted weight to its trained length."""
    with one_thread():
        adapted = torch.addmm(weight.float(), up.float(), down.float(), alpha=scaling)
        return magnitude.flatten().float() / adapted.norm(dim=1)
