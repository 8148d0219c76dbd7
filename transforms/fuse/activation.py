"""Fuses an activation into the epilogue of the GEMM or convolution before it, while the sums are still in registers."""

from torch.fx import GraphModule

from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import replace
from autodeploy.transforms.ir.graph import arguments, calls


def fuse_activation(module: GraphModule, context: Context) -> int:
    matches = 0
    for node in calls(module, ops.activation):
        source, kind = arguments(node)
        if source.target in (ops.linear, ops.causal_conv) and len(source.users) == 1 and source.args[3] == "none":
            source.update_arg(3, kind)
            replace(node, source)
            matches += 1
    return matches
