"""Notes on each row op what it reads. A step's graph has no examples of its inputs, and may have no values either."""

import functools
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from autodeploy.kernels.ops.region import ROW_OPS
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import arguments, calls, is_static, value
from autodeploy.transforms.ir.stored_weights import evaluate, stored_names


def note_operands(module: GraphModule, context: Context) -> None:
    """Call it before the weights are loaded, while they can be told from constants."""

    @functools.cache
    def known(source: Node) -> Any:
        is_constant = is_static(source) and not stored_names(source, module)
        return evaluate(source, module, context, widen=True) if is_constant else value(source)

    for node in calls(module, *ROW_OPS):
        if not is_static(node):
            node.meta["operands"] = map_arg(arguments(node), known)


def operands_of(node: Node) -> list[Any] | None:
    """A row op's arguments: a constant's values on the CPU, and for any other tensor an example on the meta device."""
    return node.meta.get("operands")
