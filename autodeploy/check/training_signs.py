"""Tells a matrix that has been trained from one that still holds its random initialisation.

Initialisers draw every entry independently from one distribution. The largest singular value of such a matrix is that
of the Marchenko-Pastur law, and the norms of its rows and columns scatter only by chance. Training breaks these.
"""

import enum
import math

import torch
from torch import Tensor

from autodeploy.kernels.quantized_tensor import as_plain

_SMALLEST_SIDE = 32
_SAMPLED_SIDE = 1024
_POWER_ITERATIONS = 24
# As multiples of what chance gives. Between the two bounds a matrix is neither.
_RANDOM_SINGULAR_VALUE, _TRAINED_SINGULAR_VALUE = 1.08, 1.3
_RANDOM_SCATTER_SIGMAS = 5


class Look(enum.Enum):
    TRAINED = "trained"
    UNCLEAR = "unclear"
    RANDOM = "random, as from an initialiser"
    CONSTANT = "one value throughout"


def _sample(tensor: Tensor) -> Tensor:
    """Evenly spaced rows of the matrix, or of the first of a stack of experts."""
    matrix = tensor[0] if tensor.ndim == 3 else tensor
    rows = torch.linspace(0, len(matrix) - 1, min(len(matrix), _SAMPLED_SIDE), dtype=torch.float64).long()
    return as_plain(matrix.index_select(0, rows))[:, :_SAMPLED_SIDE].float()


def _largest_singular_value(matrix: Tensor) -> float:
    vector = torch.randn(matrix.shape[1], generator=torch.Generator().manual_seed(0))
    for _ in range(_POWER_ITERATIONS):
        vector = matrix.T @ (matrix @ (vector / vector.norm()))
    return math.sqrt(vector.norm())


def _scatters_by_chance(squares: Tensor) -> bool:
    """Whether the rows' means vary no more than those of independent entries would."""
    rows, columns = squares.shape
    expected = float(squares.var()) / columns
    return float(squares.mean(1).var()) <= expected * (1 + _RANDOM_SCATTER_SIGMAS * math.sqrt(2 / rows))


def look_of(tensor: Tensor) -> Look | None:
    """`None` for a vector or a thin matrix, which has too few entries to tell by. The tensor must be finite."""
    if tensor.ndim not in (2, 3) or min(tensor.shape[-2:]) < _SMALLEST_SIDE or not tensor.is_floating_point():
        return None
    matrix = _sample(tensor)
    if matrix.min() == matrix.max():
        return Look.CONSTANT
    matrix = matrix[matrix.any(1)]  # Initialisers clear the row of a padding token.
    if len(matrix) < _SMALLEST_SIDE // 2:
        return Look.UNCLEAR
    matrix = matrix / matrix.abs().max()
    matrix /= matrix.square().mean().sqrt()
    singular_value = _largest_singular_value(matrix) / sum(map(math.sqrt, matrix.shape))
    if singular_value > _TRAINED_SINGULAR_VALUE:
        return Look.TRAINED
    squares = matrix.square()
    is_random = singular_value < _RANDOM_SINGULAR_VALUE and all(map(_scatters_by_chance, (squares, squares.T)))
    return Look.RANDOM if is_random else Look.UNCLEAR
