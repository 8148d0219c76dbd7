"""Makes Triton's interpreter quicker, without changing what it computes.

It would check every integer for overflow, redo its patches for every call, and derive the types of each operation anew.
"""

import dataclasses

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "floordiv": lambda a, b: (a - np.fmod(a, b)) // b,
    "mod": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
}
# The operands that NumPy promotes as Triton does.
_FAMILIES = {"int32", "int64", "int"}, {"fp32", "float", "int"}, {"int1"}


def _remembered(function):
    known = {}
    return lambda kind: known.get(kind.name) or known.setdefault(kind.name, function(kind))


def _quick_tensor(self, handle, kind, known={}, plain=tl.tensor.__init__):  # noqa: B006
    if (key := getattr(kind, "name", None)) not in known:
        plain(self, handle, kind)
        known[key] = dict(vars(self))
    vars(self).update(known[key], handle=handle)


def _quick_type(self, element, shape, known={}, plain=tl.block_type.__init__):  # noqa: B006
    if (key := (element.name, *(getattr(size, "value", size) for size in shape))) not in known:
        plain(self, element, shape)
        known[key] = dict(vars(self))
    vars(self).update(known[key])


def _in_numpy(name, left, right):
    """The operator on arrays, for operands of these types, or `None`."""
    kind = right.dtype.name if isinstance(right, tl.tensor) else type(right).__name__
    if left.dtype.is_ptr():
        size = max(left.dtype.element_ty.primitive_bitwidth // 8, 1)
        is_offset = name == "add" and kind in _FAMILIES[0]
        return (lambda a, b: a + (np.int64(size) * b).view(np.uint64)) if is_offset else None
    is_promoted_alike = any({left.dtype.name, kind} <= family for family in _FAMILIES)
    return _OPERATORS[name] if is_promoted_alike else None


def _quick_operator(name):
    """Triton itself does the first operation on each pair of types, which NumPy must match to do the later ones."""
    plain = getattr(tl.tensor, f"__{name}__")
    known = {}

    def operator(left, right):
        right = right.value if type(right) is tl.constexpr else right
        is_tensor = type(right) is tl.tensor
        key = left.type.name, right.type.name if is_tensor else (type(right), right)
        operands = left.handle.data, right.handle.data if is_tensor else right
        if learnt := known.get(key):
            function, kind = learnt
            return tl.tensor(TensorHandle(function(*operands), kind.scalar), kind)
        result = plain(left, right)
        if key not in known:
            function = _in_numpy(name, left, right)
            known[key] = function and (function, result.type)
            if function:  # Triton sometimes holds truth values as integers.
                np.testing.assert_array_equal(
                    function(*operands), result.handle.data, strict=not result.dtype.is_bool()
                )
        return result

    setattr(tl.tensor, f"__{name}__", operator)


def install(*functions):
    """`functions` lie in the modules whose names for Triton's language are to be patched, once and for all."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    for function in functions:
        interpreter._patch_lang(function)
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype)
    TensorHandle.__post_init__ = lambda self: None
    tl.tensor.__init__ = _quick_tensor
    tl.block_type.__init__ = _quick_type
    for name in _OPERATORS:
        _quick_operator(name)
