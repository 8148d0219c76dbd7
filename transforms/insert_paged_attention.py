"""Gives each attention a paged cache, and the graph the arguments that say where each row belongs."""

import math

import torch
from torch.fx import GraphModule, Node

from autodeploy.kernels import memory, ops
from autodeploy.transforms.context import Context
from autodeploy.transforms.graph import add_attribute, add_input, arguments, calls, emit, numel, replace


def _cache_shapes(node: Node, slots: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    _, k, v, heads, *_ = arguments(node)
    return ops.cache_shapes(slots, heads, numel(k) // heads, numel(v) // heads)


def cache_bytes_per_token(module: GraphModule, dtype: torch.dtype) -> int:
    """For a graph that this pass has not yet changed."""
    slots = 1024
    sizes = [math.prod(shape) for node in calls(module, ops.attention) for shape in _cache_shapes(node, slots)]
    return sum(sizes) // slots * dtype.itemsize


def insert_paged_attention(module: GraphModule, context: Context) -> int:
    tables = [add_input(module, name, 1, width) for name, width in (("spans", 4), ("parents", 1), ("pages", 1))]
    nodes = calls(module, ops.attention)
    for layer, node in enumerate(nodes):
        q, k, v, _, scale, window = arguments(node)
        shapes = _cache_shapes(node, context.page_count * context.page_size)
        keys, values = memory.allocate([(shape, context.cache_dtype) for shape in shapes])
        caches = [add_attribute(module, node, f"{side}_cache_{layer}", c) for side, c in (("k", keys), ("v", values))]
        replace(node, emit(node, ops.paged_attention, q, k, v, *caches, *tables, context.page_size, scale, window))
    return len(nodes)
