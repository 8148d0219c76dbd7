"""Products of many rows by cuBLASLt and CUTLASS. Each runs only at shapes where it has given our kernel's bits."""

import torch
from torch import Tensor

from autodeploy.kernels import private_torch
from autodeploy.kernels.cuda import cublaslt
from autodeploy.kernels.ops.gpu_matrix import Matrix
from autodeploy.kernels.ops.gpu_packing import fp8_parts
from autodeploy.kernels.triton.features import FAST_TILES, uses

CHOSEN: set[tuple[torch.device, Matrix, torch.dtype, int]] = set()
"""Each matrix, type of sums and row count for which the start-up check has chosen the library."""

_GROUPED_CAPABILITIES = range(90, 110)  # Elsewhere `torch._grouped_mm` waits for the GPU, and loops on the host.


def serves(matrix: Matrix, capability: int) -> bool:
    """Whether any library takes this layout."""
    layout = matrix.layout
    if matrix.experts:
        return layout.codes == "bfloat16" and capability in _GROUPED_CAPABILITIES
    return layout.codes in ("bfloat16", "float16") or (layout.kind == "fp8" and not layout.groups)


def name(matrix: Matrix) -> str:
    return "torch._grouped_mm" if matrix.experts else "torch._scaled_mm" if matrix.layout.kind == "fp8" else "cuBLASLt"


def can_read(x: Tensor, matrix: Matrix) -> bool:
    """A library chooses its kernel by strides and alignment too, so these rounded rows must lie as the checked ones."""
    is_as_wide = matrix.layout.kind == "fp8" or x.shape[1] == matrix.inputs
    return is_as_wide and x.is_contiguous() and x.storage_offset() == 0


def was_chosen(device: torch.device, matrix: Matrix, dtype: torch.dtype, rows: int) -> bool:
    """That is all that experts ask, since their inputs are copied for the library."""
    return (device, matrix, dtype, rows) in CHOSEN and uses(device, FAST_TILES)


def is_chosen(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> bool:
    return was_chosen(x.device, matrix, dtype, len(x)) and can_read(x, matrix)


def dense_sums(x: Tensor, weight: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if matrix.layout.kind == "floats":
        return cublaslt.matmul(x, weight, dtype)
    codes, scales = fp8_parts(weight, matrix.layout)
    row_scales = x[:, matrix.inputs :].view(torch.float32)[:, :1].clone(memory_format=torch.contiguous_format)
    return private_torch.scaled_matmul(x[:, : matrix.inputs], codes.T, row_scales, scales, dtype)


def grouped_sums(x: Tensor, weight: Tensor, matrix: Matrix, ends: Tensor) -> Tensor:
    """The rows are in the order of their experts, each of which has those up to its end. Later ones give anything."""
    return private_torch.grouped_matmul(x, weight.unflatten(0, (matrix.experts, -1)).mT, ends)
