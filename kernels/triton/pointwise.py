"""Functions of each element."""

import triton
import triton.language as tl
from autodeploy.kernels.triton.launch import Value
from triton.language import constexpr
from triton.language.extra import libdevice


@triton.jit
def _half_turns(x: Value) -> Value:
    """An angle in units of pi, from -1 to 1. The usual cosine reduces large angles through local memory."""
    turns = x.to(tl.float64) * tl.full((), 0.15915494309189535, tl.float64)
    return (turns - tl.floor(turns + 0.5)).to(tl.float32) * 2


@triton.jit
def apply(x: Value, KIND: constexpr) -> Value:
    """One of `ACTIVATIONS` or `UNARY`."""
    if KIND == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif KIND == "silu":
        x = x / (1 + tl.exp(-x))
    elif KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif KIND == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif KIND == "abs":
        x = tl.abs(x)
    elif KIND == "sqrt":
        x = tl.sqrt_rn(x)
    elif KIND == "cos":
        x = libdevice.cospi(_half_turns(x))
    elif KIND == "sin":
        x = libdevice.sinpi(_half_turns(x))
    elif KIND == "round":
        x = libdevice.rint(x)
    elif KIND != "none":
        x = getattr(libdevice, KIND)(x)
    return x


@triton.jit
def added(sums: Value, addend: Value) -> Value:
    """After a product of one turn, Triton would make `sums + addend` its accumulator's start, which changes bits."""
    return tl.fma(sums, 1.0, addend)


@triton.jit
def combine(a: Value, b: Value, KIND: constexpr) -> Value:
    """`add`, `mul`, or one of `BINARY`."""
    a, b = tl.broadcast(a, b)
    if KIND == "add":
        result = added(a, b)
    elif KIND == "sub":
        result = a - b
    elif KIND == "mul":
        result = a * b
    elif KIND == "div":
        result = tl.div_rn(a, b)  # Integers are held as floats, and need it exact.
    elif KIND == "maximum":
        result = tl.where((a > b) | (a != a), a, b)
    elif KIND == "minimum":
        result = tl.where((a < b) | (a != a), a, b)
    elif KIND == "pow":
        result = libdevice.pow(a, b)
    elif KIND == "eq":
        result = (a == b).to(tl.float32)
    else:
        tl.static_assert(KIND == "lt")
        result = (a < b).to(tl.float32)
    return result
