"""Triton's interpreter, made to compute as a GPU does where it would not.

It lacks libdevice, truncates to bfloat16 and cannot multiply that type. Its products come from BLAS, whose order of
summing depends on the shapes; here they are summed along the inner dimension in order, as tensor cores do.
"""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _floats(handle):
    if handle.dtype == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def _cast(self, source, wanted, plain=InterpreterBuilder.cast_impl):
    if wanted.scalar == tl.bfloat16:
        rounded = torch.from_numpy(np.ascontiguousarray(_floats(source))).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
    if source.dtype == tl.bfloat16:
        source = TensorHandle(_floats(source), tl.float32)
    return plain(self, source, wanted)


def _dot(self, a, b, total, *_):
    products = _floats(a).T[:, :, None] * _floats(b)[:, None, :]
    terms = np.ascontiguousarray(np.concatenate([total.data[None], products]))
    return TensorHandle(np.add.reduce(terms, 0), tl.float32)


def _from_numpy(function):
    def call(*operands):
        data = function(*(x.handle.data.astype(np.float64) for x in operands)).astype(np.float32)
        return tl.tensor(TensorHandle(data, tl.float32), operands[0].type)

    return call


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


def _install():
    assert isinstance(tl.sum, interpreter.InterpretedFunction), "set TRITON_INTERPRET=1 before Triton is imported"
    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = _cast, _dot
    InterpreterBuilder.get_bf16 = lambda self, value: _cast(self, self.get_fp32(value), tl.bfloat16)
    for name in ("exp", "tanh", "log", "log1p", "expm1", "cos", "sin", "floor", "trunc", "rint"):
        setattr(libdevice, name, _from_numpy(getattr(np, name)))
    libdevice.pow = _from_numpy(np.power)
    libdevice.erf = _from_numpy(lambda x: torch.from_numpy(x).erf().numpy())

    # The rest is for speed: it would check every integer for overflow, and redo its patches and types for every call.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    for function in (_floats, tl.standard.sum.fn):
        interpreter._patch_lang(function)
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype)
    tl.tensor.__init__, tl.block_type.__init__ = _quick_tensor, _quick_type


_install()
