"""Points a drafter's attention at its target's KV cache and page tables."""

import operator

from torch.fx import GraphModule, Node

from autodeploy.base.errors import UnsupportedModelError
from autodeploy.kernels import ops
from autodeploy.kernels.cache_format import CacheEntry
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import (
    add_attribute,
    add_input,
    arguments,
    calls,
    emit,
    named_arguments,
    numel,
    replace,
    value,
)


def _last_layer(target: GraphModule, *, is_sliding: bool) -> Node:
    layers = [
        node for node in calls(target, ops.paged_attention) if bool(named_arguments(node)["window"]) == is_sliding
    ]
    if not layers:
        kind = "sliding-window" if is_sliding else "full"
        raise UnsupportedModelError(f"The drafter reads its target's {kind} attention, and this target has none")
    return layers[-1]


def insert_shared_attention(module: GraphModule, context: Context) -> int:
    """Each row has a span of its own, from `pin_drafts`. `requests` says whose page table it uses."""
    nodes = calls(module, ops.shared_attention)
    if not nodes:
        return 0
    assert context.target is not None
    spans, requests = add_input(module, "spans", 1, 4), add_input(module, "requests", 1)
    sources: dict[Node, list[Node]] = {}
    for node in nodes:
        q, head_dim, scale, is_sliding = arguments(node)
        layer = _last_layer(context.target, is_sliding=is_sliding)
        given = named_arguments(layer)
        k, v, k_cache, v_cache, table = (given[name] for name in ("k", "v", "k_cache", "v_cache", "pages"))
        key_dim = CacheEntry.of(value(k_cache), value(v_cache)).key_dim
        if key_dim != head_dim or numel(k) != numel(v) or numel(q) % numel(k):
            raise UnsupportedModelError(
                f"The drafter's attention has heads of {head_dim} dimensions, {numel(q)} in all, which do not fit its "
                f"target's keys, of {key_dim} and {numel(k)}. Choose one that was made for this target"
            )
        if layer not in sources:
            tensors = {cache.name: operator.attrgetter(cache.target)(context.target) for cache in (k_cache, v_cache)}
            caches = [add_attribute(module, node, f"target_{name}", tensor) for name, tensor in tensors.items()]
            sources[layer] = [
                *caches,
                spans,
                emit(node, ops.gather_rows, add_input(module, table.name, 1, 1), requests),
            ]
        replace(node, emit(node, ops.cached_attention, q, *sources[layer], context.page_size, scale, given["window"]))
    return len(nodes)
