"""Finds each attention's scales for an FP8 KV cache, while the graph still has the names of its weights."""

from typing import NamedTuple

from torch import Tensor
from torch.fx import GraphModule, Node

from autodeploy.base.log import logger
from autodeploy.core.interfaces import WeightSource
from autodeploy.kernels import ops
from autodeploy.transforms.ir.attention import AttentionCall, place_among_heads
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import calls, is_static, stored_arguments
from autodeploy.transforms.ir.stored_weights import stored_names


class ScaleSource(NamedTuple):
    """Where a checkpoint has an attention's scales, and which of them are this rank's."""

    projections: list[str]
    heads: int
    share: slice

    def read(self, weights: WeightSource) -> Tensor | None:
        found = (weights.cache_scales(name, self.heads) for name in self.projections)
        return next((scales for scales in found if scales is not None), None)


def _key_projections(attention: Node, module: GraphModule) -> list[str]:
    """The weights of the last GEMMs that its keys come from."""
    names = []
    pending = [AttentionCall.of(attention).k]
    seen = set(pending)
    while pending:
        node = pending.pop(0)
        if node.target is ops.linear:
            names += stored_names(node.all_input_nodes[1], module)
            continue
        sources = [source for source in node.all_input_nodes if source not in seen and not is_static(source)]
        seen.update(sources)
        pending += sources
    return names


def find_cache_scales(module: GraphModule, context: Context) -> int:
    """Sets `meta["cache_scales"]` to `[2, heads]`, for the heads of all ranks, where the checkpoint has them."""
    if not context.cache_format.is_quantized:
        return 0
    layers = calls(module, ops.attention)
    for node in layers:
        first, heads = place_among_heads(node)
        share = slice(first, first + AttentionCall.of(node).kv_heads)
        source = ScaleSource(_key_projections(node, module), heads, share)
        node.meta["cache_scales"] = source.read(context.weights)
        module.meta.setdefault("scale_sources", []).append(source)
    num_scaled = sum(node.meta["cache_scales"] is not None for node in layers)
    if 0 < num_scaled < len(layers):
        message = "Only %d of the %s's %d attention layers have scales for an FP8 KV cache. The others take 1."
        logger.warning(message, num_scaled, context.graph, len(layers))
    return num_scaled


def loaded_scales(module: GraphModule) -> list[tuple[ScaleSource, Tensor | None]]:
    """For a graph with an FP8 cache: each attention's source, and the scales that it runs with, if it has any."""
    sources = module.meta.get("scale_sources", ())
    layers = calls(module, ops.paged_attention) if sources else ()
    return [(source, stored_arguments(node).get("cache_scales")) for source, node in zip(sources, layers, strict=True)]
