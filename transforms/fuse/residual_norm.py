"""Fuses a residual add with the norm after it, into one op that returns both results."""

from torch.fx import GraphModule

from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import emit, outputs_of, replace
from autodeploy.transforms.ir.graph import arguments, calls, is_static

_FUSED = {ops.rms_norm: ops.add_rms_norm, ops.layer_norm: ops.add_layer_norm}


def fuse_residual_norm(module: GraphModule, context: Context) -> int:
    matches = 0
    for norm in calls(module, *_FUSED):
        total, *parameters = arguments(norm)
        if total.target is not ops.add or is_static(total.args[1]) or min(total.users) is not norm:
            continue
        normed, new_total = outputs_of(norm, emit(norm, _FUSED[norm.target], *total.args, *parameters))
        replace(norm, normed)
        total.replace_all_uses_with(new_total)
        matches += 1
    return matches
