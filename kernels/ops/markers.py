"""Ops that stand in a graph between recognition and lowering. They have no kernel, and run as their references."""

from torch import Tensor
from torch.nn import functional

from autodeploy.kernels.ops.registry import define
from autodeploy.kernels.ops.rowwise import ACTIVATIONS


@define(lambda ids, weight: weight.new_empty(ids.shape[0], weight.shape[1]), marker=True)
def embedding(ids: Tensor, weight: Tensor) -> Tensor:
    return weight[ids]


@define(lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]), marker=True)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return ACTIVATIONS[activation](functional.linear(x, weight, bias))


@define(lambda x, gate, *_: x.new_empty(x.shape[0], gate.shape[0]), marker=True)
def gated_linear(x: Tensor, gate: Tensor, up: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """`bias` holds the gate's bias, then the up projection's."""
    gate_bias, up_bias = (None, None) if bias is None else bias.chunk(2)
    return ACTIVATIONS[activation](functional.linear(x, gate, gate_bias)) * functional.linear(x, up, up_bias)


@define(lambda q, k, v, *_: q.new_empty(q.shape[0], q.shape[1] // k.shape[1] * v.shape[1]), marker=True)
def attention(q: Tensor, k: Tensor, v: Tensor, kv_heads: int, scale: float, window: int) -> Tensor:
    """Causal attention over the rows, as one sequence."""
    head_dim = k.shape[1] // kv_heads
    heads = q.unflatten(1, (-1, head_dim)), k.unflatten(1, (kv_heads, -1)), v.unflatten(1, (kv_heads, -1))
    mask = q.new_ones(len(q), len(q)).tril().triu(1 - (window or len(q))).bool()
    query, key, value = (x.transpose(0, 1) for x in heads)
    out = functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    return out.transpose(0, 1).flatten(1)


@define(lambda q, k, v, *_: q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]), marker=True)
def traced_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
    """A call as transformers makes it: `[1, heads, tokens, dim]` in, `[1, tokens, heads, dim]` out."""
    rows = (x[0].transpose(0, 1).flatten(1) for x in (q, k, v))
    return attention(*rows, k.shape[1], scale, window).view(1, q.shape[2], q.shape[1], -1)
