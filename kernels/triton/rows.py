"""Moving whole rows. What only copies is left to ATen."""

import torch
from torch import Tensor

import triton.language as tl
from autodeploy.kernels import ops
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.launch import Value, cdiv, implements, kernel, lanes, launch, stride
from triton.language import constexpr

implements(ops.as_ids)(ops.REFERENCES[ops.as_ids])
implements(ops.gather_rows)(lambda x, rows: x.index_select(0, rows))


@kernel
def _replace(out: Value, rows: Value, values: Value, STRIDE: constexpr, WIDTH: constexpr, BLOCK: constexpr) -> None:
    wait_for_inputs()
    index, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + index)
    tl.store(out + row * WIDTH + at, tl.load(values + index * STRIDE + at, at < WIDTH), (at < WIDTH) & (row >= 0))


@implements(ops.replace_rows)
def replace_rows(x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """Padding has the row -1."""
    out, block = x.clone(memory_format=torch.contiguous_format), min(lanes(x.shape[1]), 1024)
    launch(_replace, (len(rows), cdiv(x.shape[1], block)), out, rows, values, stride(values), x.shape[1], block)
    return out
