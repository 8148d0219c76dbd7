"""A pass of one's own, which divides the target's logits by a number."""

import torch
from torch.fx import GraphModule

from autodeploy import LLM
from autodeploy.transforms import Context, emit, outputs


def soften_logits(module: GraphModule, context: Context, *, divisor: float = 2.0) -> int:
    if context.graph != "target":
        return 0
    output, logits = module.graph.output_node(), outputs(module)["logits"]
    output.replace_input_with(logits, emit(output, torch.ops.aten.div.Tensor, logits, divisor))
    return 1


def softened(model: str, divisor: float) -> LLM:
    transforms = {
        "soften_logits": {"run": soften_logits, "after": "simplify", "divisor": divisor},
        "check": False,  # The logits are meant to differ from transformers'.
        "fuse_qkv": False,
    }
    return LLM(model, transforms=transforms)
