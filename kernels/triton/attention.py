"""Paged tree attention, whose order of summing follows from positions alone.

Keys form the tiles and runs of `key_runs`. Each run is an online softmax of its own, and runs are joined in order, by
one program or from the parts that several have stored. So prefill is plain FlashAttention. Only a tree's drafts gather
their keys, and only in the one or two tiles from their root's on.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autodeploy.kernels import ops
from autodeploy.kernels.attention_spec import AttentionSpec
from autodeploy.kernels.table import holds_floats_or_fp8
from autodeploy.kernels.triton.attention_kernels import attend_apart, attend_together
from autodeploy.kernels.triton.attention_routes import (
    LEAST_LANES,
    Batch,
    Layer,
    Route,
    choose_route,
    count_programs,
    runs_in_sight,
)
from autodeploy.kernels.triton.fp8_cache import for_reading
from autodeploy.kernels.triton.kv_cache import prepare_attention
from autodeploy.kernels.triton.launch import implements, launch
from autodeploy.kernels.triton.rotation import rope

_MOST_PARKED = 2048  # Programs in one launch. They take 256 MiB.


@implements(ops.paged_attention, takes=holds_floats_or_fp8)
def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, spans: Tensor, parents: Tensor | None,
    pages: Tensor, page_size: int, scale: float, window: int, causal: bool, chunk: int = 0, softcap: float = 0.0,
    sinks: Tensor | None = None, cache_scales: Tensor | None = None, *, angles: Sequence[Tensor] | None = None,
    dtype: torch.dtype = torch.float32, route: Route | None = None,
) -> Tensor:  # fmt: skip
    """A tree may be up to 64 nodes deep. Rows that no span covers give zeros.

    `q`, `k` and `v` may be in `parts`. With `angles`, `q` and `k` first go through `rope`. The result is rounded to
    `dtype`. `route` overrides the choice of one, which changes no bit.
    """
    spec = AttentionSpec.of(locals())
    if angles and angles[0].shape[1] != k_cache.shape[2]:  # They rotate parts of a head apart.
        q, k, angles = rope(q, *angles), rope(k, *angles), None
    queries = prepare_attention(q, k, v, k_cache, v_cache, spans, pages, page_size, cache_scales, angles)
    tensors = queries, k_cache, v_cache, v.shape[1] // len(k_cache), spans, parents, pages
    return attend_to_cache(*tensors, page_size, spec, cache_scales, dtype=dtype, route=route)


def attend_to_cache(
    queries: Tensor, k_cache: Tensor, v_cache: Tensor, value_dim: int, spans: Tensor, parents: Tensor | None,
    pages: Tensor, page_size: int, spec: AttentionSpec, cache_scales: Tensor | None, *,
    dtype: torch.dtype = torch.float32, route: Route | None = None,
) -> Tensor:  # fmt: skip
    """`queries` come from `prepare_attention`, which must have been the last launch."""
    layer = Layer.of(queries.shape[1], k_cache, v_cache, value_dim, page_size, spec)
    nodes = parents.shape[1] if parents is not None and spec.causal else 1
    batch = Batch(len(queries), len(spans), nodes, pages.shape[1] * page_size)
    out = queries.new_empty(batch.rows, layer.heads * layer.group * value_dim, dtype=dtype)
    if not batch.rows:
        return out
    route = route or choose_route(queries.device, layer, batch)
    sliced, layer = layer, layer.for_lanes(route.lanes)

    apart_rows, last_rows, runs = batch.rows, 0, 0
    if route.kind == "runs":
        runs = runs_in_sight(layer, batch, route)
    elif route.kind == "chains":
        runs = 2 if nodes > 1 else 0
        if (drafts := batch.requests * (nodes - 1)) < batch.rows:
            apart_rows, last_rows = drafts, nodes - 1
    places = max(apart_rows * layer.heads * layer.group * layer.slices * runs, 1)
    parts = [queries.new_empty(places, width, dtype=torch.float32) for width in (layer.value_slice, 2)]

    # Without trees `parents` is never read, and a stand-in saves compiling the kernels again.
    tables = spans, spans if parents is None else parents, pages
    caches = for_reading(k_cache), for_reading(k_cache if layer.is_latent else v_cache), cache_scales
    counts = batch.rows, batch.requests, nodes, pages.shape[1], k_cache.shape[1], runs, last_rows
    shared = out, *parts, queries, *caches, spec.sinks, *tables, *counts, spec.scale
    if route.kind != "rows":
        grid = count_programs(layer, batch, route), runs if route.kind == "runs" else 1
        _launch_route(attend_together, grid, shared, layer, route)
        # Few lanes finish the rows, with as many of the value's dimensions as the parts have.
        route = Route(route.kind, LEAST_LANES, route.warps if layer.key_rest else 4, stages=1)
        layer = sliced._replace(value_slice=layer.value_slice, slices=layer.slices)
    gathers = route.kind != "rows" or nodes > 1
    _launch_route(attend_apart, (apart_rows * layer.teams(route.lanes), 1), shared, layer, route, GATHERS=gathers)
    return out


def _launch_route(
    function: Any, grid: tuple[int, int], arguments: tuple[Any, ...], layer: Layer, route: Route, **constants: bool
) -> None:
    """Programs that park take turns at one buffer, in several launches if they are many."""
    options = {"LAYER": layer, "KIND": route.kind, "LANES": route.lanes, **constants}
    options |= {"num_warps": route.warps, "num_stages": route.stages, "maxnreg": route.registers}
    if not route.parks:
        launch(function, grid, *arguments, None, 0, **options)
        return
    programs = grid[0]
    shape = min(programs, _MOST_PARKED), route.lanes, layer.value_slice
    parking = arguments[0].new_empty(shape, dtype=torch.float32)
    for first in range(0, programs, _MOST_PARKED):
        launch(function, (min(programs - first, _MOST_PARKED),), *arguments, parking, first, **options)
