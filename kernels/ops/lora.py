"""The ops that give each row its own LoRA adapter. An engine holds each adapter in a slot of the same few tables."""

import itertools
from typing import Any

import torch
from torch import Tensor

from autodeploy.kernels.ops.pointwise import ACTIVATIONS
from autodeploy.kernels.ops.registry import define, like_first


def _fake_outputs(y: Tensor, x: Tensor, slots: Any, bias: Any, gated: bool, *_: Any) -> Tensor:
    return y.new_empty(y.shape[0], y.shape[1] // 2 if gated else y.shape[1])


def _activated(y: Tensor, gated: bool, activation: str) -> Tensor:
    if not gated:
        return ACTIVATIONS[activation](y)
    gate, up = y.chunk(2, dim=1)
    return ACTIVATIONS[activation](gate) * up


@define(like_first)
def row_slots(tokens: Tensor, spans: Tensor, adapter_slots: Tensor) -> Tensor:
    """For each of `tokens`, its sequence's slot. That of a row beyond the spans is -1."""
    slots = torch.full_like(tokens, -1)
    for (first_row, num_rows, *_), slot in zip(spans.tolist(), adapter_slots.tolist(), strict=True):
        slots[first_row : first_row + num_rows] = slot
    return slots


@define(_fake_outputs, marker=True)
def lora_site(
    y: Tensor, x: Tensor, slots: Tensor | None, bias: Tensor | None, gated: bool, activation: str, segments: str
) -> Tensor:
    """`add_lora` before it has tables, which is the base model. `segments` says where the weights of `y` are stored."""
    return _activated(y.clone(), gated, activation)


@define(_fake_outputs)
def add_lora(
    y: Tensor,
    x: Tensor,
    slots: Tensor | None,
    bias: Tensor | None,
    gated: bool,
    activation: str,
    starts: Tensor,
    ranks: Tensor,
    down: Tensor,
    up: Tensor,
    has_gains: Tensor,
    gains: Tensor,
) -> Tensor:
    """Adds each row's adapter to `y = x @ weight.T + bias`. Then comes the activation, or `activation(gate) * up` for
    the two halves of a `gated` result.

    The columns of `y` are cut at `starts`, `[segments + 1]`, into segments such as q, k and v. `x` holds one input for
    all segments, or one for each; int64 ids stand for one-hot rows. In slot s, segment g has the rank `ranks[s, g]`,
    and only that many rows are read of `down[s, g]`, `[max rank, inputs]`, and of its columns of `up[s]`,
    `[max rank, outputs]`. Where `has_gains[s]`, DoRA's `gains[s]` then scale all but the bias.

    Without `slots`, every row takes slot 0. A row whose slot is -1 keeps its bits, as does a segment of rank 0.
    """
    adapted = y.clone()
    slots = y.new_zeros(len(y), dtype=torch.int64) if slots is None else slots
    for slot in slots[slots >= 0].unique().tolist():
        rows = slots == slot
        for segment, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
            if not (rank := int(ranks[slot, segment])):
                continue
            factor = down[slot, segment, :rank].float().T
            if x.is_floating_point():
                inputs = x[rows].float().unflatten(1, (-1, len(factor)))
                low_rank = inputs[:, segment % inputs.shape[1]] @ factor
            else:
                low_rank = factor[x[rows]]
            adapted[rows, start:end] += low_rank @ up[slot, :rank, start:end].float()
        if has_gains[slot]:
            scaled = adapted[rows] * gains[slot]
            adapted[rows] = scaled if bias is None else scaled + bias * (1 - gains[slot])
    return _activated(adapted, gated, activation)
