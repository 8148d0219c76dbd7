"""Tells what a node is: by its op, or against a pattern that is written as nested calls."""

from typing import Any

from torch.fx import Node

from autodeploy.kernels.private_torch import op_name
from autodeploy.transforms.ir.graph import arguments, aten

_COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor)

Bindings = dict[str, Any]


def aten_name(node: Node) -> str:
    """The name of the ATen op that the node calls, without its overload. Empty for any other node."""
    return op_name(node.target) if getattr(node.target, "namespace", None) == "aten" else ""


def function_kind(node: Node) -> str:
    """The `kind` under which `ops.activation` or `ops.unary` computes an ATen function."""
    return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else aten_name(node)


def is_engine_op(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "autodeploy"


def only_user(node: Node, op: Any) -> Node | None:
    """The call of `op` that reads the node, if nothing else does."""
    return next((user for user in node.users if user.target is op), None) if len(node.users) == 1 else None


class Call:
    """Matches a call to `op` whose leading arguments match, in either order if the op commutes.

    Among the arguments, a string captures a value (the same one wherever it recurs), a list matches element by
    element, and anything else must be equal.
    """

    def __init__(self, op: Any, *args: Any) -> None:
        self.op = op
        self.args = args


def match(pattern: Any, found: Any, bound: Bindings | None = None) -> Bindings | None:
    """The captured values, or `None` if `found` does not match."""
    bound = bound or {}
    if isinstance(pattern, str):
        return {**bound, pattern: found} if bound.get(pattern, found) == found else None
    if isinstance(pattern, list):
        if not isinstance(found, list | tuple) or len(found) != len(pattern):
            return None
        for part, item in zip(pattern, found, strict=True):
            if (bound := match(part, item, bound)) is None:
                return None
        return bound
    if not isinstance(pattern, Call):
        return bound if pattern == found else None
    if not isinstance(found, Node) or found.target is not pattern.op:
        return None
    given = arguments(found)
    if pattern.op is aten.add.Tensor and given[2] != 1:  # It scales its second operand.
        return None
    given = given[: len(pattern.args)]
    result = match(list(pattern.args), given, bound)
    if result is None and pattern.op in _COMMUTATIVE:
        return match(list(pattern.args), given[::-1], bound)
    return result


def mul(a: Any, b: Any) -> Call:
    return Call(aten.mul.Tensor, a, b)


def add(a: Any, b: Any) -> Call:
    return Call(aten.add.Tensor, a, b)
