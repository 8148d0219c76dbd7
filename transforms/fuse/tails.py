"""On a GPU, a product applies the pointwise ops that follow it, where those would be a launch of their own."""

from typing import Any

import numpy as np
from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.kernels.ops.region import POINTWISE, Filled, Member, Region, Result, Starts
from autodeploy.kernels.private_torch import op_name
from autodeploy.kernels.table import unfused
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import make_fused
from autodeploy.transforms.ir.fused_region import fused_region
from autodeploy.transforms.ir.graph import named_arguments

_LONGEST_TAIL = 1000  # Characters. A result that is read twice is spelt twice.


def _tail(region: Region, leaves: dict[int, str]) -> str | None:
    """The region's one output as an expression, if pointwise ops alone lead to it from these results."""
    spelt = dict(leaves)
    for number, member in enumerate(region.members, len(region.inputs)):
        if number in leaves:
            continue
        tensors = [arg for arg in member.args if not isinstance(arg, str)]
        if member.op not in POINTWISE or any(isinstance(arg, Result) and arg.number not in spelt for arg in tensors):
            return None
        function = member.args[-1] if isinstance(member.args[-1], str) else op_name(member.op)
        operands = (arg.text if isinstance(arg, Filled) else spelt[arg.number] for arg in tensors)
        spelt[number] = f"{function}({', '.join(operands)})"
        if len(spelt[number]) > _LONGEST_TAIL:
            return None
    return spelt[region.outputs[0].number]


def _columns_taken(member: Member) -> np.ndarray | None:
    """Those of the region's first input, if the member only takes some."""
    match member.args:
        case (Result(0), Starts() as starts, length):
            return starts.columns(length)
    return None


def _for_experts(region: Region, outputs: int) -> dict[str, Any]:
    """An expert's gate and up projections are the halves of its outputs, or take turns."""
    if tail := _tail(region, {0: "x"}):
        return {"tail": tail}
    taken = {number: _columns_taken(member) for number, member in enumerate(region.members, 1)}
    slot_starts = np.arange(0, region.inputs[0].width, outputs)[:, None]
    for first, second, step in [(0, outputs // 2, 1), (0, 1, 2)] if outputs % 2 == 0 else ():
        leaves = {
            number: name
            for name, start in (("x", first), ("y", second))
            for number, columns in taken.items()
            if np.array_equal(columns, (slot_starts + start + step * np.arange(outputs // 2)).ravel())  # type: ignore[arg-type]
        }
        if tail := _tail(region, leaves):
            return {"tail": tail, "pairs": [first, second, step]}
    return {}


def _keywords(call: Node, region: Region, product: Node) -> dict[str, Any]:
    """Those that make the product do the region's work. Empty if none do."""
    others = [source for source in call.all_input_nodes if source is not product]
    if len(product.users) > 1 or len(region.outputs) > 1 or "tail" in product.kwargs:
        return {}
    if unfused(product.target) is ops.packed_linear and len(others) <= 1:
        tail = _tail(region, {number: "x" if x is product else "y" for number, x in enumerate(call.args)})
        return ({"tail": tail} | ({"operand": others[0]} if others else {})) if tail else {}
    if unfused(product.target) is ops.packed_expert_linear and not product.kwargs.get("skips_zeros", True):
        return {} if others else _for_experts(region, named_arguments(product)["width"])
    return {}


def fuse_tails(module: GraphModule, context: Context) -> int:
    matches = 0
    for call in module.graph.find_nodes(op="call_module"):
        if (fused := fused_region(call)) is None:
            continue
        for product in sorted(call.all_input_nodes, reverse=True):
            if keywords := _keywords(call, fused.region, product):
                [result] = call.users
                call.prepend(product)  # Its other operand may have come after it.
                make_fused(product, **keywords)
                product.name = result.name
                product.meta = result.meta | {"module": product.meta["module"]}
                result.replace_all_uses_with(product)
                module.graph.erase_node(result)
                module.graph.erase_node(call)
                delattr(module, str(call.target))
                matches += 1
                break
    return matches
