"""Describes a region: row ops that a GPU runs as one generated kernel. Layers that compute alike have equal ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from autodeploy.kernels.ops import columns, pointwise, rowwise
from autodeploy.kernels.private_torch import OpOverload

NARROW = torch.ops.aten.narrow.default
POINTWISE = pointwise.activation, pointwise.unary, pointwise.add, pointwise.mul, pointwise.binary, pointwise.where
MOVES = NARROW, columns.take_columns, columns.concat
ROW_OPS = (
    *POINTWISE,
    *MOVES,
    *(columns.pick_columns, columns.put_columns, columns.top_columns, columns.reduce_columns, columns.as_floats),
    *(rowwise.rms_norm, rowwise.layer_norm, rowwise.add_rms_norm, rowwise.add_layer_norm),
    *(rowwise.rope, rowwise.rope_angles),
)

MOST_LANES = 2**14
"""The most values that a program holds at once, where it has the choice."""


def is_unrolled(count: int, inner: int) -> bool:
    """Whether `reduce_columns` combines a few long runs one after another, and so holds none of them whole."""
    return count <= 32 <= inner


@dataclass(frozen=True)
class Input:
    """A matrix, or a vector for all rows. Ids are a matrix of one column."""

    width: int
    is_vector: bool = False


@dataclass(frozen=True)
class Result:
    """Counts the region's inputs, and then its members' results."""

    number: int


@dataclass(frozen=True)
class Filled:
    """A constant vector of one value, whose text tells -0.0 from 0.0."""

    width: int
    text: str


@dataclass(frozen=True)
class Starts:
    """The constant `starts` of `take_columns`."""

    data: bytes

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, np.int64)

    def columns(self, length: int) -> np.ndarray:
        return (self.array[:, None] + np.arange(length)).ravel()


@dataclass(frozen=True)
class Member:
    """Each of the op's tensors is a `Result`, `Filled` or `Starts`."""

    op: OpOverload
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Region:
    inputs: tuple[Input, ...]
    members: tuple[Member, ...]
    outputs: tuple[Result, ...]
