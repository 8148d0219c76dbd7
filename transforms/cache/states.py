"""Gives each convolution and recurrence its slots of state, and room for the inputs of its draft nodes."""

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from autodeploy.core.kv_cache_spec import StateSpec
from autodeploy.kernels import memory, ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import add_attribute, add_input, emit, replace
from autodeploy.transforms.ir.graph import arguments, calls, numel, shape

_CACHED = {ops.causal_conv: ops.cached_conv, ops.recurrence: ops.cached_recurrence}
_STATE_DTYPE = torch.float32  # Rounding errors in a state add up over the whole sequence.


def _shapes(node: Node, num_slots: int, num_drafts: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of the layer's `states` and `drafts`."""
    if node.target is ops.causal_conv:
        taps, channels = shape(arguments(node)[1])
        return (num_slots, taps - 1, channels), (num_drafts, channels)
    _, k, v, decay, beta, _, heads, key_heads = arguments(node)
    states = ops.recurrent_state_shape(num_slots, heads, numel(k) // key_heads, numel(v) // heads)
    return states, (num_drafts, sum(numel(operand) for operand in (k, v, decay, beta) if operand))


def state_specs(module: GraphModule, context: Context) -> list[StateSpec]:
    """One for all the layers, or none. The graph is one that this pass has not yet changed."""
    layers = calls(module, *_CACHED)
    sizes = [[math.prod(sizes) for sizes in _shapes(node, 1, context.max_draft_rows)] for node in layers]
    totals = (sum(column) * _STATE_DTYPE.itemsize for column in zip(*sizes, strict=True))
    return [StateSpec(context.graph, *totals)] if layers else []


def insert_states(module: GraphModule, context: Context) -> int:
    layers = calls(module, *_CACHED)
    for spec in state_specs(module, context):
        trees = add_input(module, "spans", 1, 4), add_input(module, "parents", 1, 1)
        rows = *trees, add_input(module, spec.name, 1, 2)
        for index, node in enumerate(layers):
            shapes = _shapes(node, context.page_counts.get(spec.name, 1), context.max_draft_rows)
            tensors = memory.allocate([(s, _STATE_DTYPE) for s in shapes], on_meta=context.on_meta, gpu=context.gpu)
            named = zip((f"states_{index}", f"drafts_{index}"), tensors, strict=True)
            buffers = [add_attribute(module, node, *pair) for pair in named]
            cached = _CACHED[node.target]
            replace(node, emit(node, cached, *arguments(node), *buffers, *rows, context.page_size, spec.is_drafter))
    return len(layers)


def stateful_layers(module: GraphModule) -> list[Node]:
    """Those of a graph that this pass has changed."""
    return calls(module, *_CACHED.values())


def commit_call(layer: Node, paths: Any, spans: Any) -> tuple[Any, list[Any]]:
    """The op that advances a layer's state along the accepted paths, and its arguments."""
    *operands, states, drafts, _, _, slots, page_size, _ = arguments(layer)
    shared = [states, drafts, paths, spans, slots, page_size]
    if layer.target is ops.cached_conv:
        return ops.commit_conv, shared
    _, _, v, decay, beta, rates, heads, key_heads = operands
    return ops.commit_recurrence, [*shared, rates, heads, key_heads, numel(v), numel(decay), beta is not None]
