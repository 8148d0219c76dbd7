"""Looks inside a running engine's step graph."""

import torch

from autodeploy import LLM
from autodeploy.kernels import ops
from tests.models import as_tensors, engine_of

CHAIN = {"max_draft_len": 4}
STATIC = {"eagle_choices": [[0], [1], [3], [0, 0], [0, 1], [1, 0], [1, 2], [1, 0, 0], [0, 1, 1], [1, 0, 0, 1]]}
DYNAMIC = {"max_draft_len": 4, "use_dynamic_tree": True, "dynamic_tree_max_topK": 3, "max_total_draft_tokens": 9}
SHAPES = {"chain": CHAIN, "static": STATIC, "dynamic": DYNAMIC}


def unrounded(target, drafter, options, **engine_options):
    """An engine whose drafts can be compared with a reference's."""
    config = {"model": drafter, "quantization": None, **options}
    return LLM(target, dtype="float32", speculative_config=config, **engine_options)


class Probe(torch.fx.Interpreter):
    """Reruns each step node by node. Keeps the captured features, and the logits of each pass of the drafter."""

    def __init__(self, llm):
        super().__init__(llm.graphs["step"])
        self.features, self.logits = [], []
        engine = engine_of(llm)
        real = engine.runner.execute

        def step(inputs):
            caches = {cache: cache.clone() for name, cache in self.module.named_buffers() if "_cache_" in name}
            self.logits.append([])
            seen = self.run(*inputs.to(None).values())
            for cache, before in caches.items():
                cache.copy_(before)
            outputs = real(inputs)
            torch.testing.assert_close(seen, as_tensors(outputs[:-1]), atol=0, rtol=0)
            return outputs

        engine.runner.execute = step

    def run_node(self, node):
        if node.target is ops.process_logits and node.args[0].target is torch.ops.aten.narrow.default:
            self.logits[-1].append(self.env[node.args[0]])
        rows = node.args[1] if node.target is ops.gather_rows else None
        if rows is not None and rows.args and rows.args[0].target is ops.begin_draft and rows.args[1] == 6:
            self.features.append(self.env[node.args[0]])
        return super().run_node(node)
