"""Finds the slots that a program of the experts' product takes: a tile of those that have chosen one expert.

- "shared": all rows have made the same choices, so a tile is one slot of some rows.
- "searched": there are few slots, and each has a program. The first of each tile gathers the others.
- "sorted": `ops.route_slots` has sorted them, and a large group is cut into several tiles.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels import ops
from autodeploy.kernels.ops.routes import FEW_SLOTS
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.launch import Count, Value, cdiv, implements, kernel, launch, stride
from triton.language import constexpr

_FEW_SLOTS = constexpr(FEW_SLOTS)
_SORTED_AT_ONCE = 2048


class Choices(NamedTuple):
    """The shape of `chosen`, but for its rows."""

    slots: int
    row_stride: int
    experts: int

    @classmethod
    def of(cls, chosen: Tensor, experts: int) -> "Choices":
        return cls(chosen.shape[-1], stride(chosen), experts)


@triton.jit
def group_of(chosen: Value, slots: Value, count: Value, CHOICES: constexpr) -> Value:
    """Each slot's expert. For a choice that names none, and beyond the `count` slots, it is the number of experts."""
    choice = tl.load(chosen + slots // CHOICES.slots * CHOICES.row_stride + slots % CHOICES.slots, slots < count, -1.0)
    return tl.where((choice >= 0) & (choice < CHOICES.experts), choice, CHOICES.experts).to(tl.int32)


@triton.jit
def slots_at(routes: Value, places: Value, is_place: Value, CHOICES: constexpr) -> Value:
    """In the order of their experts."""
    return tl.load(routes + CHOICES.experts + 1 + places, is_place, 0)


@kernel
def _sort(routes: Value, chosen: Value, count: Count, CHOICES: constexpr, BLOCK: constexpr) -> None:
    """A program takes one group."""
    wait_for_inputs()
    group, end = tl.program_id(0), 0
    for start in range(0, count, BLOCK):
        end += tl.sum((group_of(chosen, start + tl.arange(0, BLOCK), count, CHOICES) < group).to(tl.int32))
    for start in range(0, count, BLOCK):
        slots = start + tl.arange(0, BLOCK)
        is_member = (group_of(chosen, slots, count, CHOICES) == group) & (slots < count)
        tl.store(routes + CHOICES.experts + end + tl.cumsum(is_member.to(tl.int32), 0), slots, is_member)
        end += tl.sum(is_member.to(tl.int32))
    tl.store(routes + group, end)


def sorted_routes(chosen: Tensor, count: int, experts: int) -> Tensor:
    """Of `count` slots, however few."""
    routes = chosen.new_empty(experts + 1 + count, dtype=torch.int32)
    launch(_sort, (experts + 1,), routes, chosen, count, Choices.of(chosen, experts), _SORTED_AT_ONCE, num_warps=8)
    return routes


@implements(ops.route_slots)
def route_slots(chosen: Tensor, experts: int) -> Tensor:
    count = chosen.numel()
    return sorted_routes(chosen, count, experts) if count > FEW_SLOTS else chosen.new_empty(0, dtype=torch.int32)


def way_for(chosen: Tensor) -> str:
    return "shared" if chosen.ndim == 1 else "searched" if chosen.numel() <= FEW_SLOTS else "sorted"


def count_tiles(way: str, rows: int, tile_rows: int, choices: Choices) -> int:
    """The most that there can be."""
    count = rows * choices.slots
    if way == "shared":
        return cdiv(rows, tile_rows) * choices.slots
    return count if way == "searched" else min(count // tile_rows + choices.experts + 1, count)


@triton.jit
def _search(chosen: Value, slot: Value, count: Value, ROWS: constexpr, CHOICES: constexpr) -> tuple[Value, ...]:
    at = tl.arange(0, _FEW_SLOTS)
    group = group_of(chosen, slot, count, CHOICES)
    is_member = (group_of(chosen, at, count, CHOICES) == group) & (at < count)
    rank = tl.sum((is_member & (at < slot)).to(tl.int32))
    is_later = is_member & (at >= slot)
    places = tl.where(is_later, tl.cumsum(is_later.to(tl.int32), 0), 0) - 1
    slots = tl.max(tl.where(places[None, :] == tl.arange(0, ROWS)[:, None], at[None, :], -1), 1)
    return rank % ROWS == 0, group, tl.maximum(slots, 0), slots >= 0


@triton.jit
def _look_up(routes: Value, tile: Value, ROWS: constexpr, CHOICES: constexpr) -> tuple[Value, ...]:
    groups = tl.arange(0, triton.next_power_of_2(CHOICES.experts + 1))
    is_group = groups <= CHOICES.experts
    ends = tl.load(routes + groups, is_group, 0)
    firsts = tl.load(routes + groups - 1, is_group & (groups > 0), 0)
    tiles = tl.cdiv(ends - firsts, ROWS)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    is_here = (within >= 0) & (within < tiles)
    group = tl.max(tl.where(is_here, groups, -1))
    places = tl.max(tl.where(is_here, firsts + within * ROWS, 0)) + tl.arange(0, ROWS)
    is_place = places < tl.load(routes + group, group >= 0, 0)
    return group >= 0, group, slots_at(routes, places, is_place, CHOICES), is_place


@triton.jit
def find_tile(
    chosen: Value, routes: Value, tile: Value, count: Value, WAY: constexpr, ROWS: constexpr, CHOICES: constexpr
) -> tuple[Value, Value, Value, Value]:
    """Whether there is such a tile; its group; each lane's slot; and whether it has one."""
    if WAY == "shared":
        slots = (tile // CHOICES.slots * ROWS + tl.arange(0, ROWS)) * CHOICES.slots + tile % CHOICES.slots
        return tile >= 0, group_of(chosen, tile % CHOICES.slots, count, CHOICES), slots, slots < count
    elif WAY == "searched":
        return _search(chosen, tile, count, ROWS, CHOICES)
    else:
        return _look_up(routes, tile, ROWS, CHOICES)
