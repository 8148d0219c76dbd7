"""Saves launches, by having a kernel do its neighbour's work. The graph stays as it is, and so does every bit."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from autodeploy.kernels import ops
from autodeploy.kernels.weight_format import WeightFormat

_ROUNDS_ITS_RESULT = ops.rms_norm, ops.layer_norm, ops.packed_linear, ops.paged_attention
_ROUNDS_ITS_FIRST_RESULT = ops.add_rms_norm, ops.add_layer_norm


class Call(NamedTuple):
    """A node's arguments, and the keywords that only its launcher takes. Either may hold nodes."""

    args: tuple[Any, ...]
    options: dict[str, Any]


def fuse_rotations(calls: dict[Node, Call]) -> None:
    """Attention rotates its own queries and keys, as it writes the cache."""
    for node in [node for node in calls if node.target is ops.paged_attention]:
        q, k, *rest = calls[node].args
        are_rotated = all(x.target is ops.rope and len(x.users) == 1 for x in (q, k))
        if are_rotated and q is not k and rest[0] not in (q, k) and q.args[1:] == k.args[1:]:
            calls[node] = Call((q.args[0], k.args[0], *rest), calls[node].options | {"angles": q.args[1:]})
            del calls[q], calls[k]


def fuse_rounding(calls: dict[Node, Call]) -> None:
    """A result that only products read is written in the type that they would round it to."""

    def read_as(value: Node) -> set[torch.dtype]:
        types = set()
        for user in value.users:
            if user.target is ops.packed_linear and user.args[0] is value:
                types.add(WeightFormat.of(user.args[2]).gpu_operand)
            elif user.target is ops.gather_rows or user.meta.get("only_moves_values"):
                types |= read_as(user)
            else:
                types.add(torch.float32)
        return types

    for node, call in calls.items():
        results = [node] if node.target in _ROUNDS_ITS_RESULT else []
        if node.target in _ROUNDS_ITS_FIRST_RESULT:
            results = [user for user in node.users if user.target is operator.getitem and user.args[1] == 0]
        if len(types := set().union(*map(read_as, results))) == 1:
            call.options["dtype"] = types.pop()
