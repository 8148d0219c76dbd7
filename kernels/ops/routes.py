"""Sorts the slots of a MoE layer by expert, once for all its products on a GPU. A *slot* is one choice of one row."""

import torch
from torch import Tensor

from autodeploy.kernels.ops.registry import define

FEW_SLOTS = 128
"""Up to so many need no sorting: each program of a product looks through them all."""


def count_routes(slots: int, experts: int) -> int:
    return 0 if slots <= FEW_SLOTS else experts + 1 + slots


@define(lambda x, experts: x.new_empty(count_routes(x.numel(), experts), dtype=torch.int32), marker=True)
def route_slots(chosen: Tensor, experts: int) -> Tensor:
    """Where each expert's slots end, and then the slots in that order. For few slots, nothing.

    Choices that name no expert form one more group, which comes last.
    """
    groups = chosen.where((chosen >= 0) & (chosen < experts), experts).long().flatten()
    ends = (groups <= torch.arange(experts + 1, device=chosen.device)[:, None]).sum(1)
    return torch.cat([ends, groups.argsort(stable=True)]).int()[: count_routes(len(groups), experts)]
