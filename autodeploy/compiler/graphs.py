"""Takes a target and its drafter to their graphs, and those to the step."""

import copy
import dataclasses
import time
from typing import Any

from torch.fx import GraphModule

from autodeploy.compiler.models import compile_model
from autodeploy.core.interfaces import Drafter
from autodeploy.core.speculative import DecodingConfig, SpeculativeConfig
from autodeploy.factories.causal_lm import CausalLMFactory
from autodeploy.transforms.context import Context
from autodeploy.transforms.load_weights import packed_matrices
from autodeploy.transforms.pipeline import PassReport
from autodeploy.transforms.settings import Pipeline
from autodeploy.transforms.splice import splice, splice_apart


class Graphs:
    """`context` is the target's. Call `add_caches`, then `splice`."""

    def __init__(self, target: CausalLMFactory, drafter: Drafter | None, context: Context, pipeline: Pipeline) -> None:
        self._drafter, self._context, self._pipeline = drafter, context, pipeline
        context = dataclasses.replace(context, image_entry=target.image_entry)
        module, self.report = compile_model(target, context, "target", pipeline)
        self.models, packed = {"target": module}, packed_matrices(module)
        if drafter is not None:
            shared = {name: packed[source] for name, source in drafter.borrowed.items() if source in packed}
            for role, part in drafter.parts.items():
                placed: Any = {"gpu": context.gpu, "on_meta": context.on_meta}
                own = Context(part.weights, drafter.weight_dtype, shared=shared, **placed)
                self.models[role], passes = compile_model(part, own, role, pipeline)
                self.report += passes

    def with_one_page(self, page_size: int) -> "Graphs":
        """A copy that shares the weights, and has the smallest caches."""
        probe = copy.copy(self)
        probe.report = []
        probe.models = {role: GraphModule(module, copy.deepcopy(module.graph)) for role, module in self.models.items()}
        probe.add_caches(page_size, 1)
        return probe

    def add_caches(self, page_size: int, page_count: int) -> None:
        for role, module in self.models.items():
            paged = dataclasses.replace(self._context, graph=role, page_size=page_size, page_count=page_count)
            self.report += self._pipeline.run(self._pipeline.cache, module, paged)
            module.recompile()

    def splice(self, speculation: DecodingConfig | None) -> dict[str, GraphModule]:
        start = time.perf_counter()
        if self._drafter and isinstance(speculation, SpeculativeConfig) and not speculation.eagle3_one_model:
            steps = dict(zip(("verify", "propose"), splice_apart(self.models, self._drafter), strict=True))
        else:
            steps = {"step": splice(self.models, self._drafter, trees=speculation is not None)}
        self.report.append(PassReport("step", "splice", len(self.models), time.perf_counter() - start))
        return steps
