"""Counts the ops that mix tokens. A language model without one looks across tokens in a way that was not traced."""

from torch.fx import GraphModule

from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import calls


def find_token_mixers(module: GraphModule, context: Context) -> int:
    return len(calls(module, *ops.TOKEN_MIXERS))
