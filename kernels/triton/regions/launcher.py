"""Runs regions, and registers each row op as a region of one member."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autodeploy.kernels import ops
from autodeploy.kernels.ops.operand import Operand
from autodeploy.kernels.ops.region import NARROW, ROW_OPS, Input, Member, Region, Result
from autodeploy.kernels.private_torch import OpOverload, schema_of
from autodeploy.kernels.triton.launch import implements, lanes, launch, stride
from autodeploy.kernels.triton.parts import Parts
from autodeploy.kernels.triton.regions.primitives import outputs_of
from autodeploy.kernels.triton.regions.source import compiled, source_of
from autodeploy.kernels.triton.rounding import empty_rows, lanes_for, rounded

_FLOAT32 = Operand(torch.float32)
_compiled_once = functools.cache(compiled)


class RegionKernel:
    """Each output is rounded to its one of `operands`. An input may be of any float type, or come in parts."""

    def __init__(self, region: Region, operands: Sequence[Operand]) -> None:
        self._inputs = region.inputs
        self._operands = operands
        widths = [vector.width for vector in outputs_of(region)]
        # A row that is narrower than a block of FP8 has too few lanes for it, and is rounded afterwards.
        self._stored = [
            operand if lanes_for(width, operand) == lanes(width) else _FLOAT32
            for width, operand in zip(widths, operands, strict=True)
        ]
        self.source = source_of(region, self._stored)
        self._function = _compiled_once(self.source.text)
        self._tables: dict[torch.device, Tensor] = {}

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        paired = list(zip(inputs, self._inputs, strict=True))
        if len(counts := {len(x) for x, kind in paired if not kind.is_vector}) != 1:
            raise ValueError(f"a row op needs matrices with one number of rows; got {sorted(counts)}")
        [rows], like = counts, inputs[0]
        outs = [empty_rows(like, rows, *pair) for pair in zip(self.source.widths, self._stored, strict=True)]
        layouts = [Parts.of(x if kind.is_vector or x.ndim > 1 else x[:, None]) for x, kind in paired]
        arguments = *outs, *inputs, self._tables_on(like.device), *map(stride, outs), *layouts
        launch(self._function, (rows, self.source.programs), *arguments, num_warps=self.source.warps)
        return tuple(map(rounded, outs, self._operands))

    def _tables_on(self, device: torch.device) -> Tensor | None:
        """They are copied at the first launch, which comes before any capture."""
        if len(self.source.tables) and device not in self._tables:
            self._tables[device] = torch.from_numpy(self.source.tables).to(device)
        return self._tables.get(device)


@functools.cache
def kernel_of(region: Region, operands: tuple[Operand, ...]) -> RegionKernel:
    return RegionKernel(region, operands)


def _run_alone(op: OpOverload, *args: Any) -> Any:
    tensors: list[Tensor] = []
    inputs: list[Input] = []

    def described(arg: Any, *, is_ids: bool) -> Any:
        if not isinstance(arg, Tensor):
            return arg
        tensors.append(arg)
        inputs.append(Input(1) if is_ids else Input(arg.shape[-1], is_vector=arg.ndim == 1))
        return Result(len(inputs) - 1)

    takes_ids = op in (ops.as_floats, ops.rope_angles)
    member = Member(op, tuple(described(arg, is_ids=takes_ids and not place) for place, arg in enumerate(args)))
    outputs = tuple(Result(len(inputs) + place) for place in range(len(schema_of(op).returns)))
    results = kernel_of(Region(tuple(inputs), (member,), outputs), (_FLOAT32,) * len(outputs))(*tensors)
    return results if len(results) > 1 else results[0]


for _op in ROW_OPS:
    if _op is not NARROW:
        implements(_op)(functools.partial(_run_alone, _op))
