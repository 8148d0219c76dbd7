"""Recognises RoPE in the rotate-half (NeoX) style, and the cosines and sines that it uses."""

import torch
from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import as_row, as_vector, emit, outputs_of, replace
from autodeploy.transforms.ir.graph import aten, calls, is_float_activation, is_static, numel, shape, unshaped, value
from autodeploy.transforms.ir.pattern import Call, add, aten_name, match, mul, only_user

_FIRST_HALF = Call(aten.narrow.default, "x", "dim", 0, "half")
_SECOND_HALF = Call(aten.narrow.default, "x", "dim", "half", "half")
_SWAPPED = Call(aten.cat.default, [Call(aten.neg.default, _SECOND_HALF), _FIRST_HALF], -1)
_ROTATION = add(mul(_SWAPPED, "sin"), mul("x", "cos"))
_DOUBLED = Call(aten.cat.default, ["angles", "angles"], -1)


def _rewrite_rotation(node: Node) -> bool:
    found = match(_ROTATION, node)
    if not found:
        return False
    x = found["x"]
    cos = found["cos"]
    sin = found["sin"]
    head = 2 * found["half"]
    if found["dim"] != len(shape(x)) - 1 or not all(map(is_float_activation, (x, cos, sin))):
        return False
    if not all(shape(n)[-1] == head for n in (x, cos, sin)) or not numel(cos) == numel(sin) == head:
        return False
    replace(node, emit(node, ops.rope, as_row(node, x), as_row(node, cos), as_row(node, sin)))
    return True


def _position_and_frequencies(doubled: Node) -> tuple[Node, Node] | None:
    found = match(_DOUBLED, doubled)
    if not found or numel(doubled) != shape(doubled)[-1]:
        return None
    product = unshaped(found["angles"])
    if product.target not in (aten.mul.Tensor, aten.matmul.default) or len(product.all_input_nodes) != 2:
        return None
    cast, frequencies = sorted(map(unshaped, product.all_input_nodes), key=is_static)
    if aten_name(cast) not in ("to", "_to_copy") or not is_float_activation(cast):
        return None
    position = cast.all_input_nodes[0]
    fits = numel(position) == 1 and value(position).dtype == torch.int64 and value(frequencies).dtype == torch.float32
    return (position, frequencies) if fits and is_static(frequencies) else None


def _rewrite_angles(module: GraphModule) -> None:
    tables: dict[tuple[Node, float], list[Node]] = {}
    for node in calls(module, aten.cos.default, aten.sin.default):
        [doubled] = node.all_input_nodes
        if not (sources := _position_and_frequencies(doubled)):
            continue
        result = node
        scale = 1.0
        if (user := only_user(node, aten.mul.Tensor)) and isinstance(factor := user.args[-1], float):
            result, scale = user, factor
        if (doubled, scale) not in tables:
            call = emit(node, ops.rope_angles, *(as_vector(node, source) for source in sources), scale)
            tables[doubled, scale] = outputs_of(node, call)
        replace(result, tables[doubled, scale][node.target is aten.sin.default])


def recognise_rope(module: GraphModule, context: Context) -> int:
    _rewrite_angles(module)
    return sum(map(_rewrite_rotation, calls(module, aten.add.Tensor)))
