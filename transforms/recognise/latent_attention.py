"""Weight absorption for multi-head latent attention (MLA), so that the KV cache holds the latent and not its expansion.

A head's key is `[W_uk c; r]` and its value `W_uv c`, for a latent `c` and a rotary key `r` that all heads share. With
`W_uk` applied to the queries and `W_uv` to the result, that is multi-query attention with key `[c; r]` and value `c`.
Prefill takes this form too, though it costs more there: the two forms round differently.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.kernels.attention_spec import AttentionSpec
from autodeploy.kernels.private_torch import op_name
from autodeploy.transforms.ir.attention import AttentionCall
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import as_row, emit, emit_range, replace, reshaped
from autodeploy.transforms.ir.graph import arguments, aten, call_with, calls, is_float_activation, numel, shape
from autodeploy.transforms.ir.rows import column_indices

# The ops that only copy elements.
_COPIES = {
    *("reshape", "narrow", "slice", "select", "transpose", "permute", "expand", "repeat", "cat", "stack"),
    *("copy", "slice_scatter", "select_scatter"),
}


class AbsorbedAttention(NamedTuple):
    """The operands of latent attention in its absorbed form. Activations are rows."""

    q_nope: Node  # The part of each head's query that meets the projected key.
    q_rope: Node  # The part that meets the shared key.
    key: Node  # The latent, then the shared key.
    key_up: Node  # `[heads, latent, q_nope's width per head]`
    value_up: Node  # `[heads, value width, latent]`
    spec: AttentionSpec

    def emit(self, before: Node) -> Node:
        """Inserts it, and returns the heads' outputs."""
        heads, latent_dim, _ = shape(self.key_up)
        each_head = emit_range(before, heads)
        q_latent = emit(before, ops.expert_linear, self.q_nope, each_head, self.key_up, None)
        q = _concat_per_head(before, q_latent, self.q_rope, heads)
        latent = emit(before, aten.narrow.default, self.key, 1, 0, latent_dim)
        attended = AttentionCall(q, self.key, latent, 1, self.spec).emit(before)
        return emit(before, ops.expert_linear, attended, each_head, self.value_up, None)


def find_absorbed(attention: Node) -> tuple[AbsorbedAttention, Node] | None:
    """The operands and the result of the `AbsorbedAttention.emit` that made this `ops.attention`, if one did."""
    call = AttentionCall.of(attention)
    q: Any = call.q
    if not call.is_latent or q.target is not ops.take_columns or q.args[0].target is not ops.concat:
        return None
    q_latent, q_rope = q.args[0].args
    result, *other_users = attention.users
    if other_users or q_latent.target is not ops.expert_linear or result.target is not ops.expert_linear:
        return None
    q_nope, _, key_up, _ = arguments(q_latent)
    value_up = arguments(result)[2]
    return AbsorbedAttention(q_nope, q_rope, call.k, key_up, value_up, call.spec), result


def _concat_per_head(before: Node, first: Node, second: Node, heads: int) -> Node:
    """Each head's columns of `first`, then its columns of `second`. In row ops, since `shard` follows lowering."""
    run = math.gcd(numel(first), numel(second)) // heads
    starts = []
    for offset, part in ((0, first), (numel(first), second)):
        on_meta = torch.empty(numel(part) // run, dtype=torch.int64, device="meta")
        part_starts = emit(before, aten.arange.start_step, offset, offset + numel(part), run, val=on_meta)
        starts.append(reshaped(before, part_starts, (heads, len(on_meta) // heads)))
    table = emit(before, aten.cat.default, starts, 1)
    joined = emit(before, ops.concat, first, second)
    return emit(before, ops.take_columns, joined, reshaped(before, table, [numel(table)]), run)


class _Provenance:
    """Numbers every computed element, and follows the numbers through the ops that only copy."""

    def __init__(self) -> None:
        self._numbers: dict[Node, Tensor] = {}
        self._first_numbers: dict[Node, int] = {}
        self._count = 0

    def numbers(self, node: Node) -> Tensor:
        if node in self._numbers:
            return self._numbers[node]
        if op_name(node.target) in _COPIES and all(map(_is_float, node.all_input_nodes)):
            self._numbers[node] = call_with(node, self.numbers)
        else:
            self._numbers[node] = column_indices(node, self._count)
            self._first_numbers[node] = self._count
            self._count += numel(node)
        return self._numbers[node]

    def source(self, number: int) -> tuple[Node, int]:
        """The node that computed an element, and the element's column there."""
        node = next(node for node, first in self._first_numbers.items() if first <= number < first + numel(node))
        return node, number - self._first_numbers[node]

    def holder(self, numbers: Tensor) -> Node | None:
        """The earliest node seen so far that holds just these elements, in this order."""
        return next((node for node, held in self._numbers.items() if torch.equal(held.flatten(), numbers)), None)


def _is_float(node: Node) -> bool:
    return getattr(node.meta["val"], "dtype", None) == torch.float32


class _UpProjection(NamedTuple):
    """The same `width` outputs, from `start` on, of each head's share of a linear layer."""

    latent: Node
    weight: Node
    start: int
    width: int

    def per_head(self, before: Node, heads: int) -> Node:
        """Its weights, as `[heads, width, latent]`."""
        outputs, latent_dim = shape(self.weight)
        weights = reshaped(before, self.weight, (heads, outputs // heads, latent_dim))
        return emit(before, aten.narrow.default, weights, 1, self.start, self.width)


def _find_up_projection(provenance: _Provenance, numbers: Tensor) -> _UpProjection | None:
    """The projection that gives these elements, `[heads, width]`, if it has no bias."""
    heads, width = numbers.shape
    linear, start = provenance.source(int(numbers[0, 0]))
    if linear.target is not ops.linear or numel(linear) % heads:
        return None
    latent, weight, bias, activation = arguments(linear)
    expected = provenance.numbers(linear).view(heads, -1)[:, start : start + width]
    if bias is not None or activation != "none" or not torch.equal(numbers, expected):
        return None
    return _UpProjection(latent, weight, start, width)


def _absorb(node: Node) -> bool:
    call = AttentionCall.of(node)
    q, k, v, heads = call.q, call.k, call.v, call.kv_heads
    if call.context_k or numel(q) != numel(k):
        return False
    provenance = _Provenance()
    keys = provenance.numbers(k).reshape(heads, -1)
    values = provenance.numbers(v).reshape(heads, -1)
    is_shared = (keys == keys[0]).all(0)
    rope_dim = int(is_shared.sum())
    nope_dim = len(is_shared) - rope_dim
    # Without a shared key, any attention that has no rotary embedding would match, with the hidden states as latent.
    if not rope_dim or not nope_dim:
        return False
    nope_start, rope_start = (rope_dim, 0) if is_shared[0] else (0, nope_dim)
    if not is_shared.narrow(0, rope_start, rope_dim).all():
        return False
    key_up = _find_up_projection(provenance, keys.narrow(1, nope_start, nope_dim))
    value_up = _find_up_projection(provenance, values)
    k_rope = provenance.holder(keys[0].narrow(0, rope_start, rope_dim))
    if not key_up or not value_up or key_up.latent is not value_up.latent or not k_rope:
        return False
    if not is_float_activation(k_rope) or numel(key_up.latent) + rope_dim >= numel(k) + numel(v):
        return False

    queries = reshaped(node, q, keys.shape)
    absorbed = AbsorbedAttention(
        q_nope=as_row(node, emit(node, aten.narrow.default, queries, 1, nope_start, nope_dim)),
        q_rope=as_row(node, emit(node, aten.narrow.default, queries, 1, rope_start, rope_dim)),
        key=emit(node, ops.concat, key_up.latent, as_row(node, k_rope)),
        key_up=emit(node, aten.transpose.int, key_up.per_head(node, heads), 1, 2),
        value_up=value_up.per_head(node, heads),
        spec=call.spec,
    )
    replace(node, absorbed.emit(node))
    return True


def absorb_latent_attention(module: GraphModule, context: Context) -> int:
    return sum(map(_absorb, calls(module, ops.attention)))
