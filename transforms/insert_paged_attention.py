"""Gives each attention a paged cache, and the graph the arguments that say where each row belongs."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch.fx import GraphModule, Node

from autodeploy.kernels import memory, ops
from autodeploy.transforms.absorb_latent_attention import is_latent
from autodeploy.transforms.context import Context
from autodeploy.transforms.graph import add_attribute, add_input, arguments, calls, emit, numel, replace


def _cache_shapes(node: Node, slots: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    _, k, v, heads, *_ = arguments(node)
    return ops.cache_shapes(slots, heads, numel(k) // heads, 0 if is_latent(node) else numel(v) // heads)


def cache_bytes_per_token(module: GraphModule, dtype: torch.dtype) -> int:
    """For a graph that this pass has not yet changed."""
    slots = 1024
    sizes = [math.prod(shape) for node in calls(module, ops.attention) for shape in _cache_shapes(node, slots)]
    return sum(sizes) // slots * dtype.itemsize


def _caches(nodes: list[Node], context: Context) -> dict[Node, tuple[list[torch.Tensor], Any]]:
    """Each layer's two caches. On a GPU, those of one shape are parts of a joined pair, which one launch commits."""
    alike = defaultdict(list)
    for node in nodes:
        alike[_cache_shapes(node, context.page_count * context.page_size)].append(node)
    caches: dict[Node, Any] = {}
    for shapes, layers in alike.items():
        if context.gpu is None:
            specs = [(shape, context.cache_dtype) for shape in shapes]
            caches |= {node: (memory.allocate(specs, on_meta=context.on_meta), None) for node in layers}
            continue
        specs = [((len(layers) * heads, *rest), context.cache_dtype) for heads, *rest in shapes]
        joined = memory.allocate(specs, on_meta=context.on_meta, gpu=context.gpu)
        parts = zip(layers, *(whole.chunk(len(layers)) for whole in joined), strict=True)
        caches |= {node: (pair, joined) for node, *pair in parts}
    return caches


def insert_paged_attention(module: GraphModule, context: Context) -> int:
    """Attention that follows a context takes plain sequences: `context_spans` describes its rows, in place of trees."""
    nodes = calls(module, ops.attention)
    if not nodes:
        return 0
    has_context = arguments(nodes[0])[7] is not None
    spans = add_input(module, "spans", 1, 4)
    context_spans = add_input(module, "context_spans", 1, 4) if has_context else None
    parents = None if has_context else add_input(module, "parents", 1, 1)
    pages = add_input(module, "pages", 1, 1), context.page_size
    allocated = _caches(nodes, context)
    for layer, node in enumerate(nodes):
        q, k, v, _, scale, window, causal, *earlier, chunk, softcap, sinks = arguments(node)
        (keys, values), joined = allocated[node]
        caches = [add_attribute(module, node, f"{side}_cache_{layer}", c) for side, c in (("k", keys), ("v", values))]
        if has_context:
            emit(node, ops.write_cache, *earlier, *caches, context_spans, *pages)
        options = scale, window, causal, chunk, softcap, sinks
        paged = emit(node, ops.paged_attention, q, k, v, *caches, spans, parents, *pages, *options)
        paged.meta["joined_caches"] = joined
        replace(node, paged)
    return len(nodes)
