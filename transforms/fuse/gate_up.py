"""Fuses `activation(gate(x)) * up(x)` into one GEMM."""

from torch.fx import GraphModule

from autodeploy.kernels import ops
from autodeploy.transforms.fuse.qkv import fused_bias
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import emit, replace
from autodeploy.transforms.ir.graph import arguments, calls
from autodeploy.transforms.ir.module_names import fused_name


def fuse_gate_up(module: GraphModule, context: Context) -> int:
    matches = 0
    for node in calls(module, ops.mul):
        factors = node.all_input_nodes
        if len(factors) != 2 or any(factor.target is not ops.linear or len(factor.users) > 1 for factor in factors):
            continue
        gate, up = sorted(factors, key=lambda factor: factor.args[3] == "none")
        x, gate_weight, _, activation = arguments(gate)
        if up.args[0] is x and up.args[3] == "none":
            bias = fused_bias(node, [gate, up])
            fused = emit(node, ops.gated_linear, x, gate_weight, up.args[1], bias, activation)
            fused.meta["module"] = fused_name([gate, up])
            replace(node, fused)
            matches += 1
    return matches
