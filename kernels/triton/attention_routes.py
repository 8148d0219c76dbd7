"""The ways to run an attention layer, and which of them suits a batch. They all give the same bits.

- "rows": a program takes one row and all its keys. That suits many requests that decode.
- "chains": a program takes a tile of rows and all their keys. That suits prefill and large batches. Where there may be
  trees, a second launch finishes their drafts.
- "runs": a program takes a tile of rows and one run of keys, and a second launch finishes each row. That fills the chip
  with few rows.

On Hopper, routes of 64 lanes take a wide latent head whole, as `attention_latent` describes. All others slice it.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.kernels.attention_spec import AttentionSpec, Lookback
from autodeploy.kernels.triton import features
from autodeploy.kernels.triton.attention_rows import count_row_tiles
from autodeploy.kernels.triton.key_runs import ANY_DOUBLINGS, TILE, count_runs, doublings_at
from autodeploy.kernels.triton.launch import cdiv, lanes

LEAST_LANES = 16  # That the tensor cores take.
_GROUP_LANES = 64  # Those of a warp group's product.
_WHOLE_VALUES = 256, 512
_MOST_KEY_REST = 64  # With 512 more, the queries and two tiles fill an H100's shared memory.
_MOST_DIMS = 256  # A head with a longer key or value is wide.
_WIDE_KEY_SLICE = 64
_FLOAT32_KEY_SLICE = 16
_FLOAT32_VALUE_SLICE = 64
_ENOUGH_PROGRAMS = 128  # About one for each multiprocessor.
_FEW_ROWS = 16  # Of a request. More than these, and than a tree has, show a prefill.
_FEW_TILES = 8  # One program takes them in about the time of a second launch.
_PREFILL_TILES_PER_PROGRAM = 4  # With more, storing parts for all its rows pays.
_MOST_PART_BYTES = 2**28


class Layer(NamedTuple):
    """All that a layer's kernels are compiled for, apart from a route."""

    cache_type: str
    heads: int  # Those of the keys.
    group: int  # The query heads for each.
    key_dim: int
    value_dim: int
    stored_dim: int  # The value's, with the cache's padding.
    is_latent: bool
    page_size: int
    causal: bool
    window: int
    chunk: int
    softcap: float
    scales_early: bool  # Whether scores are scaled before their highest is found.
    doublings: int  # See `key_runs`.
    key_slice: int  # The dimensions that one product takes.
    value_slice: int  # The dimensions that one program takes.
    slices: int  # Of the value.
    is_sliced: bool  # Whether a tile is too large to be fetched ahead.
    key_rest: int = 0  # If set, the head is taken whole, and so many dimensions follow the key's first slice.

    @classmethod
    def of(
        cls, q_width: int, k_cache: Tensor, v_cache: Tensor, value_dim: int, page_size: int, spec: AttentionSpec
    ) -> "Layer":
        """A wide head does not fit in shared memory, and float32's operands lie in registers, so both go in slices."""
        heads, _, key_dim, _ = k_cache.shape
        is_latent = v_cache.shape[3] == 0
        stored_dim = value_dim if is_latent else v_cache.shape[3]
        key_slice, value_slice = lanes(key_dim), min(lanes(stored_dim), _MOST_DIMS)
        is_float32 = k_cache.dtype == torch.float32
        is_wide = max(key_dim, stored_dim) > _MOST_DIMS
        if is_float32:
            key_slice, value_slice = _FLOAT32_KEY_SLICE, min(value_slice, _FLOAT32_VALUE_SLICE)
        elif is_wide:
            key_slice = _WIDE_KEY_SLICE
        limit = spec.lookback.limit
        return cls(
            cache_type=str(k_cache.dtype),
            heads=heads,
            group=q_width // key_dim // heads,
            key_dim=key_dim,
            value_dim=value_dim,
            stored_dim=stored_dim,
            is_latent=is_latent,
            page_size=page_size,
            causal=spec.causal,
            window=spec.window,
            chunk=spec.chunk,
            softcap=spec.softcap,
            scales_early=spec.softcap != 0 or spec.scale <= 0,
            doublings=doublings_at(limit // TILE.value) if limit and spec.causal else ANY_DOUBLINGS,
            key_slice=key_slice,
            value_slice=value_slice,
            slices=cdiv(stored_dim, value_slice),
            is_sliced=is_float32 or is_wide,
        )

    @property
    def fits_whole(self) -> bool:
        """Whether `attention_latent` can take it."""
        is_wide_latent = self.is_latent and self.value_dim in _WHOLE_VALUES and self.cache_type != str(torch.float32)
        return is_wide_latent and 0 < self.key_dim - self.value_dim <= _MOST_KEY_REST

    def for_lanes(self, width: int) -> "Layer":
        """As a route of so many takes it. Slices change no bit."""
        if not self.fits_whole or width < _GROUP_LANES:
            return self
        dims, rest = self.value_dim, lanes(self.key_dim - self.value_dim)
        return self._replace(key_slice=dims, value_slice=dims, slices=1, is_sliced=False, key_rest=rest)

    def teams(self, width: int) -> int:
        """The programs of so many lanes that one tile of rows takes."""
        return self.heads * cdiv(self.group, width) * self.for_lanes(width).slices

    def tile_rows(self, width: int) -> int:
        return max(width // self.group, 1)


class Batch(NamedTuple):
    """What the shapes of a step's tensors tell. All may include padding."""

    rows: int
    requests: int
    nodes: int  # The most that a tree has.
    capacity: int  # The tokens that a page table holds.


class Route(NamedTuple):
    kind: str
    lanes: int
    warps: int
    stages: int
    registers: int | None = None  # The most for a thread. By default the compiler weighs spills against occupancy.
    parks: bool = False  # See `attention_joined`.

    def __str__(self) -> str:
        return f"{self.kind!r} with {self.lanes} lanes, {self.warps} warps and {self.stages} stages"


class Routes(NamedTuple):
    """A layer's route for each use."""

    rows: Route
    many_rows: Route  # With fewer stages and no trees, four programs share a multiprocessor.
    narrow_runs: Route
    wide_runs: Route
    narrow_chains: Route
    wide_chains: Route


_PLAIN = Route("rows", 16, 4, 1)  # It has no pipeline, and so nothing that could race.

DROPPED: set[tuple[torch.device, Layer, Route]] = set()
"""What the start-up check has found wrong."""


@functools.cache
def routes_of(layer: Layer, capability: int) -> Routes:
    """The page table's load takes pipeline stages of its own, so 5 stages fetch two tiles ahead, and 3 fetch one."""
    is_hopper = capability // 10 == 9
    if layer.fits_whole and is_hopper:  # The narrow routes take it in slices, and serve only if the others fail.
        rows = Route("rows", _GROUP_LANES, 8, 2, parks=layer.value_dim > _MOST_DIMS)
        return Routes(
            rows=rows,
            many_rows=rows,
            narrow_runs=_PLAIN._replace(kind="runs"),
            wide_runs=rows._replace(kind="runs", parks=False),
            narrow_chains=_PLAIN._replace(kind="chains"),
            wide_chains=rows._replace(kind="chains"),
        )
    dims = max(layer.key_slice, layer.value_slice)
    has_warp_groups = 90 <= capability < 120
    if layer.is_sliced:
        stages, narrow, wide = 1, (16, 4), (16, 4)
    elif not has_warp_groups:  # Every warp holds all of a program's queries in registers.
        stages, narrow, wide = (5, (64, 8), (64, 8)) if dims <= 128 else (3, (16, 4), (16, 4))
    elif dims <= 128:
        stages, narrow, wide = 5, (64, 4), (64, 4) if dims <= 64 else (128, 8)
    else:
        stages, narrow, wide = 3, (64, 4), (128, 8)
    parks = is_hopper and not layer.is_sliced and layer.value_slice == _MOST_DIMS
    rows = Route("rows", 16, 4, stages, registers=None if has_warp_groups else 255)
    return Routes(
        rows=rows,
        many_rows=Route("rows", 16, 4, 3) if stages > 3 else rows,
        narrow_runs=Route("runs", 16, 4, stages),
        wide_runs=Route("runs", *narrow, stages),
        narrow_chains=Route("chains", *narrow, stages, parks=parks),
        wide_chains=Route("chains", *wide, stages, parks=parks),
    )


def _tokens_in_sight(layer: Layer, batch: Batch) -> int:
    """The most that one row sees."""
    limit = Lookback(layer.window, layer.chunk).limit
    return min(limit, batch.capacity) if limit and layer.causal else batch.capacity


def runs_in_sight(layer: Layer, batch: Batch, route: Route) -> int:
    """The most that a tile of rows sees. Its rows' windows differ, also by a tree's depth, and start within a run."""
    tokens = _tokens_in_sight(layer, batch) + layer.tile_rows(route.lanes) + TILE.value
    in_sight = count_runs(cdiv(tokens, TILE.value) + 1, layer.doublings) + 1
    return min(count_runs(cdiv(batch.capacity, TILE.value) - 1, layer.doublings), in_sight)


def count_programs(layer: Layer, batch: Batch, route: Route) -> int:
    return count_row_tiles(batch.rows, batch.requests, layer.tile_rows(route.lanes)) * layer.teams(route.lanes)


def _busy_programs(layer: Layer, batch: Batch, route: Route) -> int:
    """About how many have rows."""
    row_tiles = batch.rows if route.kind == "rows" else max(batch.rows // layer.tile_rows(route.lanes), batch.requests)
    return row_tiles * layer.teams(route.lanes)


def _in_order_of_speed(layer: Layer, batch: Batch, routes: Routes) -> list[Route]:
    """Contexts are not known, but the page table's width bounds the longest, which may keep the whole chip waiting."""
    rows_each = cdiv(batch.rows, batch.requests)
    is_prefill = rows_each > max(batch.nodes, _FEW_ROWS)
    is_whole = layer.for_lanes(routes.rows.lanes).key_rest > 0
    if is_whole:  # Where one row fills a program, "chains" would only add parts for the drafts.
        by_row = rows_each == 1 or layer.tile_rows(routes.rows.lanes) == 1
        unsplit = [routes.rows, routes.wide_chains] if by_row else [routes.wide_chains, routes.rows]
    elif rows_each == 1:
        are_many = batch.nodes == 1 and _busy_programs(layer, batch, routes.rows) >= 2 * _ENOUGH_PROGRAMS
        unsplit = [routes.many_rows if are_many else routes.rows]
    elif is_prefill and _busy_programs(layer, batch, routes.wide_chains) >= _ENOUGH_PROGRAMS:
        unsplit = [routes.wide_chains, routes.narrow_chains]
    else:
        unsplit = [routes.narrow_chains, routes.wide_chains]
    split = [routes.narrow_runs, routes.wide_runs]
    if is_whole or rows_each * layer.group > routes.narrow_runs.lanes:
        split.reverse()

    programs = _busy_programs(layer, batch, unsplit[0])
    tiles = _tokens_in_sight(layer, batch) // TILE.value
    most_programs = tiles // _PREFILL_TILES_PER_PROGRAM if is_prefill else max(tiles, _ENOUGH_PROGRAMS) - 1
    part_bytes = 4 * batch.rows * layer.heads * layer.group * layer.stored_dim * runs_in_sight(layer, batch, split[0])
    if programs <= most_programs and tiles > _FEW_TILES and part_bytes <= _MOST_PART_BYTES:
        return [*split, *unsplit, *routes]
    return [*unsplit, *routes]


def choose_route(device: torch.device, layer: Layer, batch: Batch) -> Route:
    if not features.uses(device, features.FAST_TILES):
        return _PLAIN
    routes = _in_order_of_speed(layer, batch, routes_of(layer, features.capability_of(device)))
    return next(route for route in routes if (device, layer, route) not in DROPPED)
