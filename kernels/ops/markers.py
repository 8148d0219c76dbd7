"""Ops that stand in a graph between recognition and lowering. They have no kernel, and run as their references."""

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.kernels.attention_spec import AttentionSpec
from autodeploy.kernels.ops.pointwise import ACTIVATIONS
from autodeploy.kernels.ops.registry import define

BY_HEAD = "q", "k", "v", "context_k", "context_v"
"""The arguments of `traced_attention` that `attention` takes as rows."""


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


@define(lambda x, chosen, weights, _: x.new_empty(x.shape[0], chosen.shape[-1] * weights.shape[1]), marker=True)
def expert_linear(x: Tensor, chosen: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    """For each slot of `chosen`, the product with that one of `[experts, outputs, inputs]`, side by side.

    `x` holds one input for all slots, or one for each. `chosen` may be one vector for all rows.
    """
    chosen = chosen.expand(len(x), -1)
    inputs = x.unflatten(1, (-1, weights.shape[2])).expand(*chosen.shape, -1)
    out = x.new_full((*chosen.shape, weights.shape[1]), torch.nan)
    for expert, weight in enumerate(weights):
        slots = chosen == expert
        out[slots] = functional.linear(inputs[slots], weight, None if bias is None else bias[expert])
    return out.flatten(1)


@define(lambda x, widths, groups: x.new_empty(x.shape[0], sum(widths) * groups), marker=True)
def all_gather(x: Tensor, widths: list[int], groups: int) -> Tensor:
    """Joins the ranks' columns: of each of `groups` equal parts of the result, each rank holds its one of `widths`."""
    raise RuntimeError("all_gather runs only once the pass connect_ranks has given it a group of ranks")


def fake_attention(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[1] // k.shape[1] * v.shape[1])


@define(fake_attention, marker=True, mixes_tokens=True)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_heads: int,
    scale: float,
    window: int,
    causal: bool = True,
    context_k: Tensor | None = None,
    context_v: Tensor | None = None,
    chunk: int = 0,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """`paged_attention` over the rows, as one sequence. It follows the context's rows, which have no queries."""
    spec = AttentionSpec.of(locals())
    if context_k is not None and context_v is not None:
        k, v = torch.cat([context_k, k]), torch.cat([context_v, v])
    head_dim = k.shape[1] // kv_heads
    heads = q.unflatten(1, (-1, head_dim)), k.unflatten(1, (kv_heads, -1)), v.unflatten(1, (kv_heads, -1))
    query, key, value = (x.transpose(0, 1) for x in heads)
    mask = visibility(len(q), len(k), window, causal, q.device)
    if chunk:
        chunks = torch.arange(len(k), device=q.device) // chunk
        mask &= chunks[-len(q) :, None] == chunks
    if softcap or sinks is not None:
        scores = query.unflatten(0, (kv_heads, -1)) @ key[:, None].mT * scale
        weights = weigh(scores.flatten(0, 1), mask, spec)
        out = (weights.unflatten(0, (kv_heads, -1)) @ value[:, None]).flatten(0, 1)
    else:
        out = functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    return out.transpose(0, 1).flatten(1)


@define(lambda q, k, v, *_: q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]), marker=True, mixes_tokens=True)
def traced_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    window: int,
    causal: bool = True,
    context_k: Tensor | None = None,
    context_v: Tensor | None = None,
    chunk: int = 0,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """A call as transformers makes it: `[1, heads, tokens, dim]` in, `[1, tokens, heads, dim]` out."""
    given = locals()
    rows = {name: given[name][0].transpose(0, 1).flatten(1) for name in BY_HEAD if given[name] is not None}
    out = attention(**rows, kv_heads=k.shape[1], **AttentionSpec.of(given)._asdict())
    return out.view(1, q.shape[2], q.shape[1], -1)


def weigh(scores: Tensor, mask: Tensor | None, spec: AttentionSpec) -> Tensor:
    """The attention weights for scores of `[heads, queries, keys]`."""
    scores = (scores / spec.softcap).tanh() * spec.softcap if spec.softcap else scores
    scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
    if spec.sinks is None:
        return scores.softmax(2)
    return torch.cat([scores, spec.sinks[:, None, None].expand(-1, scores.shape[1], 1)], 2).softmax(2)[..., :-1]


def visibility(queries: int, keys: int, window: int, causal: bool, device: torch.device) -> Tensor:
    """The mask for queries that stand at the end of their keys."""
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).triu(keys - queries + 1 - (window or keys))
    return mask.tril(keys - queries) if causal else mask
