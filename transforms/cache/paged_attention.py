"""Gives each attention a paged KV cache, and the graph the arguments that say where each row belongs."""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch.fx import GraphModule, Node

from autodeploy.core.kv_cache_spec import KVCacheSpec
from autodeploy.kernels import ops
from autodeploy.kernels.cache_format import CacheEntry, cache_shapes
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import add_attribute, add_input, arguments, calls, emit, numel, replace
from autodeploy.transforms.recognise.latent_attention import is_latent


def _entry(node: Node) -> CacheEntry:
    _, k, v, heads, *_ = arguments(node)
    return CacheEntry(heads, numel(k) // heads, 0 if is_latent(node) else numel(v) // heads)


def _layer_groups(module: GraphModule, context: Context) -> dict[KVCacheSpec, list[Node]]:
    """The attention layers that keep the same tokens, and so can share a page table."""
    alike = defaultdict(list)
    for node in calls(module, ops.attention):
        window, _, _, _, chunk = arguments(node)[5:10]
        alike[window, chunk, is_latent(node)].append(node)
    groups = {}
    for kind, layers in alike.items():
        bytes_per_token = sum(context.cache_format.bytes_per_token(_entry(node)) for node in layers)
        groups[KVCacheSpec(context.graph, len(layers), bytes_per_token, *kind)] = layers
    return groups


def kv_cache_specs(module: GraphModule, context: Context) -> list[KVCacheSpec]:
    """What each group of layers needs, for a graph that this pass has not yet changed."""
    return list(_layer_groups(module, context))


def _allocate(layers: list[Node], slots: int, context: Context) -> dict[Node, tuple[list[torch.Tensor], Any]]:
    """Each layer's two caches. On a GPU, those of one shape are parts of a joined pair, which one launch commits."""
    alike = defaultdict(list)
    for node in layers:
        alike[cache_shapes(slots, *_entry(node))].append(node)
    allocate = functools.partial(context.cache_format.allocate, slots, on_meta=context.on_meta, gpu=context.gpu)
    caches: dict[Node, Any] = {}
    for nodes in alike.values():
        entry = _entry(nodes[0])
        if context.gpu is None:
            caches |= {node: (allocate(entry), None) for node in nodes}
            continue
        joined = allocate(entry._replace(heads=len(nodes) * entry.heads))
        parts = zip(nodes, *(whole.chunk(len(nodes)) for whole in joined), strict=True)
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
    page_tables: dict[Node, Node] = {}
    allocated: dict[Node, tuple[list[torch.Tensor], Any]] = {}
    for spec, layers in _layer_groups(module, context).items():
        page_tables |= dict.fromkeys(layers, add_input(module, spec.name, 1, 1))
        allocated |= _allocate(layers, context.page_counts.get(spec.name, 1) * context.page_size, context)
    for layer, node in enumerate(nodes):
        q, k, v, _, scale, window, causal, *earlier, chunk, softcap, sinks = arguments(node)
        (keys, values), joined = allocated[node]
        caches = [add_attribute(module, node, f"{side}_cache_{layer}", c) for side, c in (("k", keys), ("v", values))]
        pages = page_tables[node], context.page_size
        if has_context:
            emit(node, ops.write_cache, *earlier, *caches, context_spans, *pages)
        options = scale, window, causal, chunk, softcap, sinks
        paged = emit(node, ops.paged_attention, q, k, v, *caches, spans, parents, *pages, *options)
        paged.meta["joined_caches"] = joined
        replace(node, paged)
    return len(nodes)
