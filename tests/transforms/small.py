"""Exports small functions of one token, to try single passes on."""

import copy
from collections import Counter

import torch

from autodeploy.factories.target.tracing import export_module, one_index
from autodeploy.kernels.weight_format import WeightFormat
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.pipeline import STRUCTURE, run_passes

TOKENS, POSITIONS = torch.tensor([3]), torch.tensor([5])


class Small(torch.nn.Module):
    """`body(self, x, positions)` gets the token's embedding, `[1, 1, 16]`, and the weights as attributes."""

    def __init__(self, body, shapes):
        super().__init__()
        self.body, generator = body, torch.Generator().manual_seed(0)
        for name, shape in {"table": (20, 16), **shapes}.items():
            self.register_buffer(name, torch.randn(shape, generator=generator).bfloat16().float())

    def forward(self, tokens, positions):
        x = torch.nn.functional.embedding(tokens[None], self.table)
        return {"logits": self.body(self, x, positions[None]).reshape(1, -1)}


class Case:
    """A small model, with the passes up to `last` applied."""

    def __init__(self, last, body, **shapes):
        self.model = Small(body, shapes)
        self.module = export_module(
            self.model, {tensor: name for name, tensor in self.model.named_buffers()}, one_index(), one_index()
        )
        self.context = Context(self)
        self.matches = self.run(STRUCTURE[: STRUCTURE.index(last) + 1])

    def format(self, name):
        return WeightFormat("bfloat16")

    def read(self, name):
        return self.model.get_buffer(name).bfloat16()

    def run(self, passes):
        return run_passes(passes, self.module, self.context, "test", required={})[-1].matches

    @property
    def ops(self):
        return Counter(getattr(node.target, "_opname", None) for node in self.module.graph.nodes)

    def __call__(self, *inputs):
        module = torch.fx.GraphModule(self.module, copy.deepcopy(self.module.graph))
        for name, buffer in list(module.named_buffers()):
            if buffer.is_meta:
                setattr(module, name, self.model.get_buffer(name))
        return module(*inputs)

    def check(self, matches, **counts):
        """Asserts the last pass's matches, how many of the named ops there are, and an unchanged result."""
        assert self.matches == matches
        assert {name: self.ops[name] for name in counts} == counts
        torch.testing.assert_close(self(TOKENS, POSITIONS), self.model(TOKENS, POSITIONS), atol=1e-4, rtol=1e-5)
