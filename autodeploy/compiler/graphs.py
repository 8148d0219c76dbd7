"""Takes a target and its drafter to their graphs, and those to the step."""

import copy
import dataclasses
import time
from collections.abc import Mapping
from typing import Any

from torch.fx import GraphModule

from autodeploy.compiler.models import compile_model
from autodeploy.core.interfaces import Drafter
from autodeploy.core.kv_cache_spec import CacheSpec
from autodeploy.core.speculative import DecodingConfig, SpeculativeConfig
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.transforms.cache.caches import cache_specs
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.pipeline import PassReport
from autodeploy.transforms.settings import Pipeline
from autodeploy.transforms.step.splice import splice, splice_apart
from autodeploy.transforms.weights.load import packed_matrices, take_recipe


class Graphs:
    """The graphs of a target and its drafter. `context` is the target's. Call `add_caches`, then `splice`."""

    def __init__(self, target: CausalLMFactory, drafter: Drafter | None, context: Context, pipeline: Pipeline) -> None:
        self.drafter = drafter
        self.vocab_size = target.vocab_size
        self._context = context
        self._pipeline = pipeline
        context = dataclasses.replace(context, image_entry=target.image_entry)
        module, self.report = compile_model(target, context, "target", pipeline)
        self.models = {"target": module}
        packed = packed_matrices(module)
        if drafter is not None:
            shared = {name: packed[source] for name, source in drafter.borrowed.items() if source in packed}
            for role, part in drafter.parts.items():
                placed: Any = {"gpu": context.gpu, "on_meta": context.on_meta, "cache_format": context.cache_format}
                placed["keeps_float32"] = context.keeps_float32
                draft_context = Context(part.weights, drafter.weight_format, shared=shared, **placed)
                self.models[role], passes = compile_model(part, draft_context, role, pipeline)
                self.report += passes
        self.recipes = {role: take_recipe(module) for role, module in self.models.items()}
        sources = [target, *(drafter.parts.values() if drafter else ())]
        self.rope_switches = {
            switch for model in sources if isinstance(model, CausalLMFactory) for switch in model.rope_switches
        }
        self.size_drafts(self._context.max_draft_rows)

    def size_drafts(self, max_rows: int) -> None:
        """Sets how many tree nodes' inputs the target's layers with a state will keep. Call it before `add_caches`."""
        self._context = dataclasses.replace(self._context, max_draft_rows=max_rows)
        self.kv_cache_specs: list[CacheSpec] = []
        for role, module in self.models.items():
            self.kv_cache_specs += cache_specs(module, self._cache_context(role))

    def with_caches(self, page_size: int, page_counts: Mapping[str, int]) -> "Graphs":
        """A copy that shares the weights, and has caches of its own."""
        probe = copy.copy(self)
        probe.report = []
        probe.models = {role: GraphModule(module, copy.deepcopy(module.graph)) for role, module in self.models.items()}
        probe.add_caches(page_size, page_counts)
        return probe

    def add_caches(self, page_size: int, page_counts: Mapping[str, int]) -> None:
        """`page_counts` go by the names of `kv_cache_specs`. A group without one gets a single page."""
        for role, module in self.models.items():
            paged = dataclasses.replace(self._cache_context(role), page_size=page_size, page_counts=page_counts)
            self.report += self._pipeline.run(self._pipeline.cache, module, paged)
            module.recompile()

    def splice(self, speculation: DecodingConfig | None, logprobs_mode: str = "raw_logprobs") -> dict[str, GraphModule]:
        start = time.perf_counter()
        if self.drafter and isinstance(speculation, SpeculativeConfig) and not speculation.eagle3_one_model:
            halves = splice_apart(self.models, self.drafter, logprobs_mode=logprobs_mode)
            steps = dict(zip(("verify", "propose"), halves, strict=True))
        else:
            steps = {
                "step": splice(self.models, self.drafter, trees=speculation is not None, logprobs_mode=logprobs_mode)
            }
        self.report.append(PassReport("step", "splice", len(self.models), time.perf_counter() - start))
        if self._pipeline.watch:
            for name, module in steps.items():
                self._pipeline.watch(name, "splice", module)
        return self.fused(steps)

    def fused(self, steps: dict[str, GraphModule]) -> dict[str, GraphModule]:
        """Takes the graphs that are about to run through the passes for a GPU, if they are for one."""
        for name, module in steps.items() if self._context.gpu else ():
            context = dataclasses.replace(self._context, graph=name)
            self.report += self._pipeline.run(self._pipeline.gpu, module, context)
            module.recompile()
        return steps

    def _cache_context(self, role: str) -> Context:
        """A drafter keeps room for each sequence's whole tree, which it grows over several passes."""
        context = dataclasses.replace(self._context, graph=role)
        if role == "target" or self.drafter is None:
            return context
        rows = context.max_batch_size * (1 + self.drafter.shape.fed)
        return dataclasses.replace(context, max_draft_rows=rows, target=self.models["target"])
