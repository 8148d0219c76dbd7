"""A random adapter on every layer that can take one, with which the compile check covers an engine's adapters too."""

import contextlib
import functools
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from autodeploy.factories.checkpoint.lora.branch import as_linear, kind_of, low_rank_term
from autodeploy.factories.checkpoint.lora.factors import with_digest
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.kernels import ops
from autodeploy.kernels.adapter_weights import Factors
from autodeploy.transforms.adapters.segments import segments_of
from autodeploy.transforms.adapters.tables import TABLES
from autodeploy.transforms.ir.context import AdapterRoom
from autodeploy.transforms.ir.graph import calls

_RANK = 2
_SIZE = 0.1  # Of what it adds to a layer's outputs, against that layer's inputs.


def _random_factors(path: str, layer: Any, rank: int) -> Factors:
    """Every rank draws the same, and a GPU's 16 bits hold them."""
    kind = str(kind_of(layer))
    outputs, inputs = as_linear(layer.weight, kind).shape
    generator = torch.Generator().manual_seed(zlib.crc32(path.encode()))
    down = torch.randn(rank, inputs, generator=generator) * (_SIZE if kind == "embedding" else inputs**-0.5)
    up = torch.randn(rank, outputs, generator=generator) * _SIZE * rank**-0.5
    return Factors(down.bfloat16().float(), up.bfloat16().float(), None, 1.0)


def _add_term(factors: Factors, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + low_rank_term(layer, inputs[0], factors.down, factors.up.T)


class TrialAdapter:
    """For a graph whose weights are not yet loaded. Without `room`, it has no layers and does nothing."""

    def __init__(self, model: CausalLMFactory, module: GraphModule, room: AdapterRoom | None) -> None:
        self._room = room
        self._layers: dict[str, Factors] = {}
        if room:
            paths = {segment.layer for node in calls(module, ops.lora_site) for segment in segments_of(node)}
            layers = ((path, layer) for path, layer in model.build_model().named_modules() if path and path in paths)
            self._layers = {path: _random_factors(path, layer, min(_RANK, room.max_rank)) for path, layer in layers}

    def add_hooks(self, model: Any) -> None:
        """Has transformers' model run it."""
        for path, factors in self._layers.items():
            model.get_submodule(path).register_forward_hook(functools.partial(_add_term, factors))

    @contextlib.contextmanager
    def written(self, loaded: GraphModule) -> Iterator[int | None]:
        """Holds it in a slot of the loaded graph, and gives that slot."""
        if self._room is None:
            yield None
            return
        slot = self._room.slots - 1
        loaded.meta[TABLES].write(slot, with_digest("trial", self._layers))
        yield slot
        loaded.meta[TABLES].clear(slot)
