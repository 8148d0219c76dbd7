"""The engine's row ops in standard ONNX. Each function takes a writer, then the op's own arguments."""

import math
from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto

from autodeploy.export.writer import Writer
from autodeploy.kernels import ops


class Value(str):
    """A name in the file, with its shape for one token."""

    shape: tuple[int, ...]

    @property
    def width(self) -> int:
        return self.shape[-1]


RULES: dict[Any, Callable[..., Any]] = {}


def _rule(function: Callable[..., Any]) -> Callable[..., Any]:
    RULES[getattr(ops, function.__name__)] = function
    return function


def _floats(w: Writer, x: str) -> str:
    return w("Cast", x, to=TensorProto.FLOAT)


def _ids(w: Writer, x: str) -> str:
    return w("Cast", x, to=TensorProto.INT64)


def _spread(w: Writer, *operands: Value) -> list[str]:
    """Gives the vectors among them the matrices' rows."""
    rows = w("Shape", next(x for x in operands if len(x.shape) == 2), end=1)
    return [x if len(x.shape) == 2 else w("Expand", x, w("Concat", rows, [1], axis=0)) for x in operands]


@_rule
def activation(w: Writer, x: str, kind: str) -> str:
    if kind in ("none", "relu"):
        return w("Relu", x) if kind == "relu" else x
    if kind == "silu":
        return w("Mul", x, w("Sigmoid", x))
    if kind == "gelu":
        odd = w("Erf", w("Mul", x, math.sqrt(0.5)))
    else:
        cubic = w("Add", x, w("Mul", w("Mul", w("Mul", x, x), x), 0.044715))
        odd = w("Tanh", w("Mul", cubic, math.sqrt(2 / math.pi)))
    return w("Mul", w("Mul", x, 0.5), w("Add", odd, 1.0))


@_rule
def unary(w: Writer, x: Value, kind: str) -> str:
    if kind == "log1p":
        return w("Log", w("Add", x, 1.0))
    if kind == "expm1":
        return w("Sub", w("Exp", x), 1.0)
    return w("Mul", w("Sign", x), w("Floor", w("Abs", x))) if kind == "trunc" else w(kind.capitalize(), x)


@_rule
def binary(w: Writer, a: Value, b: Value, kind: str) -> str:
    if kind in ("eq", "lt"):
        return _floats(w, w("Equal" if kind == "eq" else "Less", a, b))
    return w(kind[:3].capitalize(), a, b)


@_rule
def embedding(w: Writer, ids: Value, weight: Value) -> str:
    return w("Gather", weight, ids)


@_rule
def linear(w: Writer, x: Value, weight: Value, bias: str | None, kind: str) -> str:
    return activation(w, w("Gemm", x, weight, bias, transB=1), kind)


@_rule
def gated_linear(w: Writer, x: Value, gate: Value, up: Value, bias: Value | None, kind: str) -> str:
    width = gate.shape[0]
    biases = [bias and w("Slice", bias, [start], [start + width]) for start in (0, width)]
    return w("Mul", linear(w, x, gate, biases[0], kind), linear(w, x, up, biases[1], "none"))


@_rule
def expert_linear(w: Writer, x: Value, chosen: Value, weights: Value, bias: Value | None) -> str:
    ids, (_, outputs, inputs) = _ids(w, chosen), weights.shape
    products = w("Squeeze", w("MatMul", w("Gather", weights, ids), w.rows(x, x.width // inputs, inputs, 1)), [3])
    return w.rows(w("Add", products, w("Gather", bias, ids)) if bias else products, chosen.width * outputs)


@_rule
def rms_norm(w: Writer, x: Value, weight: Value, bias: Value | None, eps: float) -> str:
    groups = w.rows(x, weight.width)
    size = w("Sqrt", w("Add", w("ReduceMean", w("Mul", groups, groups), [1]), eps))
    scaled = w("Mul", w("Div", groups, size), weight)
    return w.rows(w("Add", scaled, bias) if bias else scaled, x.width)


@_rule
def layer_norm(w: Writer, x: Value, weight: Value, bias: Value | None, eps: float) -> str:
    return w.rows(w("LayerNormalization", w.rows(x, weight.width), weight, bias, epsilon=eps), x.width)


@_rule
def rope_angles(w: Writer, positions: Value, frequencies: Value, scale: float) -> tuple[str, ...]:
    angles = w("Mul", as_floats(w, positions), frequencies)
    return tuple(w("Mul", w(kind, w("Concat", angles, angles, axis=1)), scale) for kind in ("Cos", "Sin"))


@_rule
def rope(w: Writer, x: Value, cos: Value, sin: Value) -> str:
    heads, half = w.rows(x, x.width // cos.width, cos.width), cos.width // 2
    first, second = (w("Slice", heads, [start], [start + half], [2]) for start in (0, half))
    turned = w("Concat", w("Neg", second), first, axis=2)
    terms = (w("Mul", operand, w("Unsqueeze", factor, [1])) for operand, factor in ((heads, cos), (turned, sin)))
    return w.rows(w("Add", *terms), x.width)


@_rule
def take_columns(w: Writer, x: Value, starts: Value, length: int) -> str:
    columns = w("Add", w("Unsqueeze", starts, [1]), list(range(length)))
    return w("Gather", x, w.rows(columns), axis=1)


@_rule
def pick_columns(w: Writer, x: Value, runs: Value, length: int) -> str:
    if len(x.shape) == 1:
        picked = w("Gather", w.rows(x, length), _ids(w, runs))
    else:
        ids = w("Expand", w("Unsqueeze", _ids(w, _spread(w, x, runs)[1]), [2]), [length])
        picked = w("GatherElements", w.rows(x, x.width // length, length), ids, axis=1)
    return w.rows(picked, runs.width * length)


@_rule
def put_columns(w: Writer, x: Value, columns: Value, values: Value, accumulate: bool) -> str:
    into, places, updates = _spread(w, x, columns, values)
    return w("ScatterElements", into, _ids(w, places), updates, axis=1, reduction="add" if accumulate else "none")


@_rule
def top_columns(w: Writer, x: Value, group: int, count: int) -> str:
    return w.rows(_floats(w, w("TopK", w.rows(x, group), [count], results=2)), x.width // group * count)


@_rule
def reduce_columns(w: Writer, x: Value, count: int, inner: int, kind: str) -> str:
    return w.rows(w("ReduceSum" if kind == "sum" else "ReduceMax", w.rows(x, count, inner), [1]), x.width // count)


@_rule
def as_floats(w: Writer, ids: Value) -> str:
    return w.rows(_floats(w, ids), 1)


RULES |= {
    ops.add: lambda w, a, b: w("Add", a, b),
    ops.mul: lambda w, a, b: w("Mul", a, b),
    ops.where: lambda w, flags, a, b: w("Where", w("Equal", flags, 0.0), b, a),
    ops.concat: lambda w, a, b: w("Concat", *_spread(w, a, b), axis=1),
    ops.gather_rows: lambda w, x, rows: w("Gather", x, rows),
    ops.as_ids: lambda w, x: w.rows(_ids(w, x)),
    torch.ops.aten.narrow.default: lambda w, x, dim, start, length: w("Slice", x, [start], [start + length], [dim]),
}
