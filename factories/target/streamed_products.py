"""Multiplies transformers' activations with stored weights, a block of outputs at a time, on a GPU if one is given.

The model itself stays on the CPU. So it takes the same code with and without a GPU: no optional kernel for a recurrence
or for experts, and no convolution by cuDNN. The GPU sums in float64, which no setting of torch turns into TF32.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.base.errors import summary
from autodeploy.base.log import logger
from autodeploy.base.uploads import upload
from autodeploy.kernels.ops import packing
from autodeploy.kernels.quantized_rows import QuantizedRows, quantize
from autodeploy.kernels.quantized_tensor import QuantizedTensor, StoredMatrix
from autodeploy.kernels.weight_format import WeightFormat

_WEIGHTS_AT_ONCE = 2**22  # The allocator reuses a block of this size, where it would map a larger one anew.
_WEIGHTS_AT_ONCE_ON_A_GPU = 2**25


@dataclass(frozen=True, eq=False)
class RoundedRows:
    """The `read` of a `StoredMatrix` whose floats are quantised as they are read."""

    floats: Tensor
    format: WeightFormat

    def __call__(self, indices: Tensor, gpu: torch.device | None = None) -> QuantizedRows:
        rows = self.floats[indices]
        return packing.rounded(rows, self.format) if gpu is None else quantize(upload(rows, gpu), self.format)


def _values_of(matrix: StoredMatrix, device: torch.device, inputs: int, rows: Tensor) -> Tensor:
    stored = matrix.read(rows, device) if isinstance(matrix.read, RoundedRows) else matrix.read(rows).to(device)
    return StoredMatrix(matrix.format, lambda _: stored, matrix.input_order).dequantize(rows, inputs)


def _uploaded(block: Tensor, gpu: torch.device) -> Tensor:
    """Codes are decoded there, and a transposed matrix crosses as it lies."""
    if not isinstance(block, QuantizedTensor):
        return upload(block.T, gpu).T if block.T.is_contiguous() else upload(block, gpu)
    if block.input_dim == 0:
        return _uploaded(block.T, gpu).T
    decoding = {
        serial: StoredMatrix(matrix.format, functools.partial(_values_of, matrix, gpu, block.inputs), serial=serial)
        for serial, matrix in block.matrices.items()
    }
    values = torch.zeros(block.shape, device=gpu)
    for places, rows in QuantizedTensor(block.row_ids, 1, block.inputs, decoding).read_rows(0, len(block)):
        values[places.to(gpu)] = rows
    return values


def _by_blocks(weight: Tensor, at_once: int, multiply: Callable[[Tensor], Tensor]) -> Tensor:
    return torch.cat(list(map(multiply, weight.split(max(at_once // max(weight.shape[1], 1), 1)))), dim=-1)


def _on_cpu(x: Tensor, weight: Tensor) -> Tensor:
    return _by_blocks(weight, _WEIGHTS_AT_ONCE, lambda block: functional.linear(x, block.to(x.dtype)))


def _on_gpu(x: Tensor, weight: Tensor, gpu: torch.device) -> Tensor:
    rows = x.to(gpu).double()

    def multiply(block: Tensor) -> Tensor:
        return functional.linear(rows, _uploaded(block, gpu).double()).to(x.dtype).cpu()

    return _by_blocks(weight, _WEIGHTS_AT_ONCE_ON_A_GPU, multiply)


class StreamedProducts:
    """After a failure on the `gpu`, such as a lack of memory, it warns and keeps to the CPU."""

    def __init__(self, gpu: torch.device | None = None) -> None:
        self._gpu = gpu

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """`weight` is `[outputs, inputs]`, in any stored type. It and `x` are on the CPU, and so is the result."""
        if self._gpu is None:
            return _on_cpu(x, weight)
        try:
            return _on_gpu(x, weight, self._gpu)
        except RuntimeError as error:
            reason = summary(error)
        result = _on_cpu(x, weight)  # If this raises too, the GPU was not at fault.
        logger.warning("The check against transformers goes on more slowly on the CPU: on the GPU, %s", reason)
        self._gpu = None
        return result
