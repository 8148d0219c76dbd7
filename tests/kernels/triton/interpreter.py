"""Triton's interpreter, made to compute as a GPU does where it would not.

It lacks libdevice and PTX, and rounds wrongly to bfloat16 and FP8. Its products come from BLAS, whose order of
summing depends on the shapes; here they are summed along the inner dimension in order, as tensor cores do.
"""

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tests.kernels.triton import addresses, inline_ptx, interpreter_speed
from tests.kernels.triton.launch_order import STREAM


def _floats(handle):
    if handle.dtype == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    if handle.dtype == tl.float8e4nv:
        return handle.data.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    return handle.data.astype(np.float32)


def _cast(self, source, wanted, plain=InterpreterBuilder.cast_impl):
    if wanted.scalar == tl.bfloat16:
        rounded = torch.from_numpy(np.ascontiguousarray(_floats(source))).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
    if wanted.scalar == tl.float8e4nv:  # A GPU saturates.
        rounded = _floats(source).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
        return TensorHandle(rounded.view(np.uint8), tl.float8e4nv)
    if source.dtype in (tl.bfloat16, tl.float8e4nv):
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


def _start_program(self, *place, plain=InterpreterBuilder.set_grid_idx):
    STREAM.start_program()
    plain(self, *place)


def _install():
    assert isinstance(tl.sum, interpreter.InterpretedFunction), "set TRITON_INTERPRET=1 before Triton is imported"
    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = _cast, _dot
    InterpreterBuilder.create_fp_to_fp = lambda self, source, wanted, rounding: _cast(self, source, wanted)
    InterpreterBuilder.get_bf16 = lambda self, value: _cast(self, self.get_fp32(value), tl.bfloat16)
    for name in ("exp", "tanh", "log", "log1p", "expm1", "floor", "trunc", "rint"):
        setattr(libdevice, name, _from_numpy(getattr(np, name)))
    libdevice.cospi = _from_numpy(lambda x: np.cos(np.pi * x))
    libdevice.sinpi = _from_numpy(lambda x: np.sin(np.pi * x))
    libdevice.pow = _from_numpy(np.power)
    libdevice.erf = _from_numpy(lambda x: torch.from_numpy(x).erf().numpy())
    tl.target_info.cuda_capability_geq = lambda major, minor=0: (major, minor) <= (9, 0)
    tl.extra.cuda.gdc_wait, tl.extra.cuda.gdc_launch_dependents = STREAM.wait, STREAM.signal
    InterpreterBuilder.set_grid_idx = _start_program
    addresses.install()
    interpreter_speed.install(_floats, tl.standard.sum.fn)
    inline_ptx.install()


_install()
