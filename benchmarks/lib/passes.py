"""Runs a target's forward pass on its own, without an engine."""

import time
from collections.abc import Callable, Mapping

import torch
from torch.fx import GraphModule

from autodeploy.compiler.models import compile_model
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.kernels.cache_format import CACHE_FORMATS
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.pipeline import CACHE, run_passes

CONTEXT = 64


def compile_target(target: CausalLMFactory, aux_hidden_layers: tuple[int, ...] = ()) -> GraphModule:
    """The graph, with one page of KV cache that holds twice the context."""
    context = Context(
        target.weights,
        aux_hidden_layers=aux_hidden_layers,
        cache_format=CACHE_FORMATS["float16"],
        page_size=2 * CONTEXT,
    )
    module, _ = compile_model(target, context, "target")
    run_passes(CACHE, module, context, "target")
    return module


def pass_inputs(rows: int, cached: int, nodes: int) -> list[torch.Tensor]:
    """For `rows` tokens after `cached` ones, of which the last `nodes` need logits."""
    positions, spans = torch.arange(cached, cached + rows), [[0, rows, cached, cached + rows - nodes]]
    tables = map(torch.tensor, (spans, [list(range(-1, nodes - 1))], [[0]]))
    return [positions, positions, torch.arange(rows - nodes, rows), *tables]


def time_in_turns(passes: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, list[float]]:
    """The seconds that each pass took on each turn."""
    times: dict[str, list[float]] = {name: [] for name in passes}
    order = list(passes)
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for name in order:
            start = time.perf_counter()
            passes[name]()
            times[name].append(time.perf_counter() - start)
        order.reverse()
    return times
