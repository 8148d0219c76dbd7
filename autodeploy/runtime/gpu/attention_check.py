"""Checks each of attention's routes at a model's own shapes, at the first start on a kind of GPU.

Routes give the same bits only if the tensor cores round alike for any number of lanes, and if the compiled kernels have
no race. Only the device can show that. A route that fails is dropped, and another takes its batches.
`cached_attention` runs the same kernels.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from autodeploy.base.errors import summary
from autodeploy.base.log import logger
from autodeploy.kernels import ops, table
from autodeploy.kernels.attention_spec import AttentionSpec
from autodeploy.kernels.cache_format import CacheEntry, cache_shapes
from autodeploy.kernels.triton import attention_routes, features
from autodeploy.kernels.triton.attention_routes import Layer, Route
from autodeploy.kernels.triton.fp8_cache import operand_type
from autodeploy.kernels.triton.launch import cdiv
from autodeploy.runtime.gpu import device_cache
from autodeploy.runtime.gpu.comparing import always_gives, have_same_bits
from autodeploy.runtime.gpu.compile_ahead import compile_ahead, on_meta
from autodeploy.runtime.gpu.device import CudaDevice
from autodeploy.runtime.gpu.refusal import check_with_or_without_dependent_launch, refusal

_LEAST_PROGRAMS = 160  # More than a GPU has multiprocessors.
_LEAST_PROMPT_ROWS = 26
_MOST_LANES = 128  # Of a route. A request's rows fill them all.
_PARENTS = [-1, 0, 0, 2, 1, 3]
_PATH = [0, 2, 3, 5]
_RUN = 256  # The keys of the shortest.
_MOST_LOOKBACK = 8192  # A longer window or chunk is not reached.
_SHARPNESS = 3  # The spread of the scores. With even weights, results would lie within the tolerance of zero.
_TOLERANCE = 0.04


class _Variant(NamedTuple):
    """What a call's kernels are compiled for."""

    layer: Layer
    dtype: torch.dtype  # The result's.
    has_sinks: bool
    has_scales: bool


def _root_index(layer: Layer) -> int:
    """Two runs lie before it, and its tree crosses the end of one, or of a chunk. A window has begun to slide."""
    if 0 < layer.window <= _MOST_LOOKBACK:
        return (2 + cdiv(layer.window, _RUN)) * _RUN - 2
    if 0 < layer.chunk <= _MOST_LOOKBACK:
        return cdiv(2 * _RUN, layer.chunk) * layer.chunk - 2
    return 2 * _RUN - 2


class _Trial:
    """One request on scratch caches: rows of a prompt that end in a tree. Copies of it fill the chip."""

    def __init__(self, device: torch.device, variant: _Variant, given: dict[str, Any]) -> None:
        layer = self._layer = variant.layer
        self._device = device
        self._dtype = variant.dtype
        self._root = _root_index(layer)
        random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
        self._prompt_rows = max(_LEAST_PROMPT_ROWS, _MOST_LANES // layer.group - len(_PARENTS))
        rows = self._prompt_rows + len(_PARENTS)
        q = random(rows, layer.heads * layer.group * layer.key_dim) * _SHARPNESS
        k, v = (random(rows, layer.heads * dim) for dim in (layer.key_dim, layer.value_dim))
        self._rows = q.to(operand_type(given["k_cache"])).float(), k, v

        pages = cdiv(self._root + rows, layer.page_size)
        self._pages = torch.arange(pages).flip(0)[None]
        entry = CacheEntry.of(given["k_cache"], given["v_cache"])
        caches = [random(shape).to(given["k_cache"].dtype) for shape in cache_shapes(pages * layer.page_size, *entry)]
        self._constants = {"k_cache": caches[0], "v_cache": caches[1], "page_size": layer.page_size}
        self._constants["cache_scales"] = torch.full((2, layer.heads), 0.75) if variant.has_scales else None
        sinks = random(layer.heads * layer.group) + 2 * _SHARPNESS if variant.has_sinks else None
        scale = layer.key_dim**-0.5 * (1 if given["scale"] > 0 else -1)
        self._spec = AttentionSpec.of(given)._replace(scale=scale, sinks=sinks)
        self._expected = ops.paged_attention(*self._arguments(list(range(rows)), layer.causal, copies=1))
        self._constants = {name: self._moved(constant) for name, constant in self._constants.items()}

    def _moved(self, argument: Any) -> Any:
        return argument.to(self._device) if isinstance(argument, Tensor) else argument

    def _arguments(self, rows: list[int], has_tree: bool, copies: int) -> list[Any]:
        """The copies share their pages, to which they all write the same."""
        q, k, v = (x[rows].repeat(copies, 1) for x in self._rows)
        spans = [[copy * len(rows), len(rows), self._root - self._prompt_rows, self._root] for copy in range(copies)]
        parents = torch.tensor([_PARENTS] * copies) if has_tree else None
        tables = {"spans": torch.tensor(spans), "parents": parents, "pages": self._pages.repeat(copies, 1)}
        return self._spec.arguments_for(ops.paged_attention, q=q, k=k, v=v, **self._constants, **tables)

    def rehearse(self, routes: list[Route]) -> None:
        for route, has_tree in itertools.product(routes, {False, self._layer.causal}):
            arguments = self._arguments(list(range(len(self._expected))), has_tree, copies=1)
            run = functools.partial(table.run, ops.paged_attention, table.GPU, *arguments)
            on_meta(run)(dtype=self._dtype, route=route)

    def _steady_result(self, route: Route, rows: list[int], has_tree: bool) -> Tensor | None:
        """That of every copy in every run, or `None` if they differ."""
        programs = cdiv(len(rows), self._layer.tile_rows(route.lanes)) * self._layer.teams(route.lanes)
        copies = cdiv(_LEAST_PROGRAMS, programs)
        arguments = map(self._moved, self._arguments(rows, has_tree, copies))
        work = functools.partial(table.run, ops.paged_attention, table.GPU, *arguments, dtype=self._dtype, route=route)
        first = work()[: len(rows)]
        return first.cpu() if always_gives(work, first.repeat(copies, 1)) else None

    def result(self, route: Route) -> Tensor | str:
        """Or what is wrong with it."""
        whole = self._steady_result(route, list(range(len(self._expected))), self._layer.causal)
        if whole is None:
            return "its result varies from run to run"
        if not torch.allclose(whole.float(), self._expected, atol=_TOLERANCE, rtol=_TOLERANCE):
            return "its result differs from the CPU's"
        if self._layer.causal:
            rows = [*range(self._prompt_rows), *(self._prompt_rows + node for node in _PATH)]
            path = self._steady_result(route, rows, has_tree=False)
            if path is None or not have_same_bits(path, whole[rows]):
                return "a path gets other bits without its tree"
        return whole


def _faults(trial: _Trial, routes: list[Route]) -> dict[str, str]:
    """For each route that fails, by name. Where sound routes disagree, the largest group of them stays."""
    faults: dict[str, str] = {}
    results: dict[str, Tensor] = {}
    for route in routes:
        try:
            result = trial.result(route)
        except OutOfResources:
            result = "it does not fit"
        if isinstance(result, str):
            faults[str(route)] = result
        else:
            results[str(route)] = result
    groups = [[name for name in results if have_same_bits(results[name], result)] for result in results.values()]
    agreeing = max(groups, key=len, default=[])
    return faults | {name: "it gives other bits than the other routes" for name in results if name not in agreeing}


def _check(device: CudaDevice, variant: _Variant, given: dict[str, Any]) -> None:
    routes = list(dict.fromkeys(attention_routes.routes_of(variant.layer, features.capability_of(device.device))))
    key = ["attention", str(variant), features.uses(device.device, features.DEPENDENT_LAUNCH)]
    if (faults := device_cache.recall(device, key)) is None:
        logger.info("Checking attention on this GPU")
        try:
            trial = _Trial(device.device, variant, given)
            compile_ahead(device.device, "for attention", functools.partial(trial.rehearse, routes))
            faults = _faults(trial, routes)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # That is no verdict, so it is not remembered.
            raise refusal(device, f"paged_attention failed to run ({summary(error)})") from error
        device_cache.remember(device, key, faults)
    entries = {route: (device.device, variant.layer, route) for route in routes}
    failing = {entries[route] for route in routes if str(route) in faults}
    if set(entries.values()) <= attention_routes.DROPPED | failing:
        raise refusal(device, f"paged_attention would not be exact by any route, since {next(iter(faults.values()))}")
    attention_routes.DROPPED.update(failing)
    for name, fault in faults.items():
        logger.warning("paged_attention does without the route %s, since on this GPU %s.", name, fault)


def check_attention(device: CudaDevice, calls: Iterable[dict[str, Any]]) -> None:
    """`calls` are those of `Program.attentions`. It refuses the GPU only if it leaves one of them no route."""
    variants = {}
    for given in calls:
        spec, k_cache = AttentionSpec.of(given), given["k_cache"]
        value_dim = given["v"].shape[1] // len(k_cache) if "v" in given else k_cache.shape[2]
        layer = Layer.of(given["q"].shape[1], k_cache, given["v_cache"], value_dim, given["page_size"], spec)
        dtype = given.get("dtype") or torch.float32
        variants[_Variant(layer, dtype, spec.sinks is not None, given.get("cache_scales") is not None)] = given
    for variant, given in variants.items():
        check_with_or_without_dependent_launch(device, functools.partial(_check, device, variant, given), "attention")
