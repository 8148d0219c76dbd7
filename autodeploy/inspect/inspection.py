"""Compiles a target and its drafter without their weights, and keeps what each pass did."""

import dataclasses
import os
from typing import Any

import torch
from torch.fx import GraphModule

from autodeploy.base.ambient import compiling
from autodeploy.compiler.build import open_drafter, open_target
from autodeploy.compiler.graphs import Graphs
from autodeploy.core.config import EngineConfig
from autodeploy.core.interfaces import FINAL_NORM
from autodeploy.core.speculative import SpeculativeConfig
from autodeploy.factories.checkpoint import hub
from autodeploy.factories.checkpoint.keymap import Remapping
from autodeploy.factories.checkpoint.lora.adapter import Adapter, is_adapter
from autodeploy.factories.checkpoint.weight_files import has_all_weights
from autodeploy.factories.drafters.methods.mtp.drafter import settle_auto
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.factories.target.models import open_model
from autodeploy.inspect.difference import Hunk, difference
from autodeploy.inspect.listing import Entry, listing
from autodeploy.transforms.ir.context import AdapterRoom, Context
from autodeploy.transforms.ir.edit import tidy
from autodeploy.transforms.lower.isolate_fallbacks import fallback_ops
from autodeploy.transforms.settings import Pipeline


def _at_hand(
    name: str | os.PathLike[str], revision: str | None, config: EngineConfig, **options: Any
) -> tuple[hub.Resolved, bool]:
    """A model's folder with no weights fetched, and whether it lacks them. An adapter's weights are its base's."""
    folder = hub.resolve(name, revision=revision, weights=False, code=config.trust_remote_code)
    model = hub.Resolved(str(name), folder)
    if is_adapter(folder):
        folder = open_model(model, True, trust_remote_code=config.trust_remote_code, **options).location
    return model, not has_all_weights(folder)


def _adapter_remapping(target: CausalLMFactory, adapter: Adapter) -> Remapping:
    names = {key: name for name, keys in target.weights.report().sources.items() for key in keys}
    return Remapping([], {key: names.get(key) for key in adapter.checkpoint.entries}, [])


def _described(boundary: int) -> str:
    return {FINAL_NORM: "after the final norm", 0: "the embedding"}.get(boundary, f"output of layer {boundary - 1}")


class Inspection:
    """With `keep_listings`, `listings` holds each graph after each of its passes."""

    @compiling()
    def __init__(self, config: EngineConfig, *, keep_listings: bool) -> None:
        self.listings: dict[str, dict[str, list[Entry]]] = {}
        of_config = {"hf_config_path": config.hf_config_path, "hf_overrides": config.hf_overrides}
        model, is_bare = _at_hand(config.model, config.revision, config, **of_config)
        target = open_target(dataclasses.replace(config, model=model, skip_loading_weights=is_bare))
        config = settle_auto(config, target).for_checkpoint(target.stored_dtype, target.has_fp8_weights)
        if isinstance(speculation := config.speculative_config, SpeculativeConfig) and speculation.speculative_model:
            model, is_bare = _at_hand(speculation.speculative_model, speculation.revision, config)
            with_model = dataclasses.replace(speculation, speculative_model=model)
            config = dataclasses.replace(config, speculative_config=with_model, skip_loading_weights=is_bare)
        drafter = open_drafter(config, target, None)
        aux_hidden_layers = drafter.aux_hidden_layers if drafter else ()
        rounding = config.weight_format(config.quantization)
        gpu = None if config.device == "cpu" else torch.device("meta")
        context = Context(
            target.weights, rounding, aux_hidden_layers, cache_format=config.cache_format, gpu=gpu, on_meta=True
        )
        context = dataclasses.replace(context, keeps_float32=config.dtype == "float32")
        if config.enable_lora:
            context = dataclasses.replace(context, adapter_room=AdapterRoom(config.max_loras, config.max_lora_rank))
        graphs = Graphs(target, drafter, context, Pipeline(config.transforms, self._keep if keep_listings else None))
        graphs.add_caches(config.kv_cache_config.tokens_per_block, {})
        self.steps, self.report = graphs.splice(speculation), graphs.report

        self.models = graphs.models
        self.model, self.draft = target.name, speculation.name if speculation else None
        self.adapter = target.adapter.name if target.adapter else None
        self.title = self.model + (f", adapted by {self.adapter}" if self.adapter else "")
        self.title += f" with {self.draft}" if self.draft else ""
        self.captured = list(map(_described, aux_hidden_layers))
        self.fallbacks = {name: fallback_ops(module) for name, module in graphs.models.items()}
        parts: dict[str, Any] = {"target": target, **(drafter.parts if drafter else {})}
        self.remappings = {role: part.remapping() for role, part in parts.items() if role in ("target", "draft")}
        if target.adapter:
            self.remappings["adapter"] = _adapter_remapping(target, target.adapter)

    def difference(self, graph: str, name: str) -> list[Hunk]:
        """What that pass changed. A graph's first adds everything."""
        listings = self.listings[graph]
        return difference([[], *listings.values()][list(listings).index(name)], listings[name])

    def _keep(self, graph: str, name: str, module: GraphModule) -> None:
        if name == "export":  # Or the dead code that it leaves would seem to go in the first pass.
            tidy(module)
        self.listings.setdefault(graph, {})[name] = listing(module)
