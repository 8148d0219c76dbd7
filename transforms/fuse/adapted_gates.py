"""On a GPU, a gated product that adapters have parted from its gate still rounds its sums as a gated one.

So a row without an adapter has the bits that it has in an engine without any.
"""

from torch.fx import GraphModule

from autodeploy.kernels import ops
from autodeploy.kernels.table import unfused
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import make_fused
from autodeploy.transforms.ir.graph import calls, gpu_matrix, named_arguments, value


def round_adapted_gates(module: GraphModule, context: Context) -> int:
    matches = 0
    for node in calls(module, ops.add_lora, ops.FUSED[ops.add_lora]):
        given = named_arguments(node)
        if not given["gated"] or unfused((product := given["y"]).target) is not ops.packed_linear:
            continue
        matrix = gpu_matrix(product)
        if (dtype := matrix.sums_dtype(gated=True)) == matrix.sums_dtype():
            continue
        make_fused(product, feeds_gate=True)
        matches += 1
        if named_arguments(product)["bias"] is None:  # The rounded sums are then its result.
            make_fused(product, dtype=dtype)
            product.meta["val"] = value(product).to(dtype)
    return matches
