"""Checks at the first start on a kind of GPU that a row's bits ignore its neighbours there, and remembers the verdict.

That rests on how the tensor cores round, and on how this Triton lays out sums, which only the device itself can show.
Each case runs the same rows in the ways between which a batch can choose.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from autodeploy.base import progress
from autodeploy.base.errors import summary
from autodeploy.base.log import logger
from autodeploy.kernels import ops, table
from autodeploy.kernels.ops import packing
from autodeploy.kernels.ops.sampling import Factors, Row, Rule, Settings
from autodeploy.kernels.triton import features
from autodeploy.kernels.weight_format import INT4, WeightFormat
from autodeploy.runtime.gpu import device_cache
from autodeploy.runtime.gpu.comparing import have_same_bits
from autodeploy.runtime.gpu.compile_ahead import META, compile_ahead
from autodeploy.runtime.gpu.device import CudaDevice
from autodeploy.runtime.gpu.refusal import refusal

Findings = Iterator[tuple[str, bool]]
"""What a case has compared, and whether that agreed."""

_PARENTS = [-1, 0, 0, 2, 1, 3]


def _on_host(result: Tensor) -> Tensor:
    """A rehearsal has no values."""
    return torch.zeros_like(result, device="cpu") if result.is_meta else result.cpu()


class _Cases:
    def __init__(self, device: torch.device, dtype: torch.dtype, has_adapters: bool) -> None:
        self._has_adapters = has_adapters
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def by_op(self) -> dict[str, Callable[[], Findings]]:
        return {
            "packed_linear": self._linear,
            "rms_norm": self._norm,
            "process_logits": self._truncation,
            "build_tree": self._tree,
        } | ({"add_lora": self._lora} if self._has_adapters else {})

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _run(self, op: Any, *args: Any) -> Any:
        moved = [arg.to(self._device, copy=True) if isinstance(arg, Tensor) else arg for arg in args]
        results = table.run(op, table.GPU, *moved)
        return _on_host(results) if isinstance(results, Tensor) else list(map(_on_host, results))

    def _linear(self) -> Findings:
        """The plain kernel. `tuning` compares all faster ones with it, and can do without any."""
        x = self._random(20, 1536)
        for form in (WeightFormat.of(self._dtype), INT4):
            matrix = self._random(128, 1536) / 40
            options = str(form), len(matrix), False, None, "none"
            weight = packing.pack(matrix, form, features.capability_of(self._device)), *options
            together, alone = (self._run(ops.packed_linear, rows, *weight) for rows in (x, x[-1:]))
            expected = ops.packed_linear(x, packing.pack(matrix, form), *options)
            yield f"the CPU's kernel, with {form.codes}", torch.allclose(together, expected, atol=0.05, rtol=0)
            yield f"a row alone, with {form.codes}", have_same_bits(alone, together[-1:])

    def _lora(self) -> Findings:
        """For so many rows a program takes all splits of the inputs, and for a few rows each has its own."""
        rows, inputs, outputs, rank = 1024, 1024, 128, 64
        y, x, slots = self._random(rows, outputs), self._random(rows, inputs), torch.arange(rows) % 3 - 1
        down, up = self._random(2, 1, rank, inputs) / 40, self._random(2, rank, outputs) / 8
        options = None, False, "none", torch.tensor([0, outputs]), torch.tensor([[rank], [20]])
        gains = torch.zeros(2, dtype=torch.int64), torch.ones(2, outputs)
        tables = *options, down.to(self._dtype), up.to(self._dtype), *gains
        together = self._run(ops.add_lora, y, x, slots, *tables)[-3:]
        last = y[-3:], x[-3:], slots[-3:]
        expected = ops.add_lora(*last, *options, down, up, *gains)
        yield "the CPU's kernel", torch.allclose(together, expected, atol=0.05, rtol=0)
        yield "a few rows alone", have_same_bits(self._run(ops.add_lora, *last, *tables), together)

    def _norm(self) -> Findings:
        x = self._random(16, 4096)
        weights = self._random(4096), None, 1e-5
        together = self._run(ops.rms_norm, x, *weights)
        yield "a row alone", have_same_bits(self._run(ops.rms_norm, x[-1:], *weights), together[-1:])

    def _truncation(self) -> Findings:
        """No row's threshold lies within rounding of the next logit's, so the CPU must find the same ones."""
        self._generator.manual_seed(0)
        logits = self._random(3, 5000) * 3
        rows = torch.tensor([Row(0, 0, 0)] * len(logits))
        suffixes = torch.full((len(logits), 1), -1)
        settings = torch.tensor([Settings(*[0] * len(Settings._fields))._replace(rule=Rule.EXACT, top_k=900)])
        tables = settings, torch.tensor([Factors(1.0, 0.9)]), rows[0, :0], logits[0, :0], None, None, None
        together = self._run(ops.process_logits, logits, rows, suffixes, *tables)
        yield "the CPU's kernel", have_same_bits(together, ops.process_logits(logits, rows, suffixes, *tables))
        alone = self._run(ops.process_logits, logits[-1:], rows[-1:], suffixes[-1:], *tables)
        yield "a row alone", have_same_bits(alone, together[-1:])

    def _tree(self) -> Findings:
        """The CUDA ops are compiled and launched alike, so one stands for all."""
        parents = torch.tensor([_PARENTS])
        yield "the CPU's kernel", all(map(torch.equal, self._run(ops.build_tree, parents), ops.build_tree(parents)))


def _first_fault(device: CudaDevice, cases: _Cases) -> str:
    """Empty if all agree. A kernel that cannot be compiled or started is no verdict, so that raises."""
    for op, case in cases.by_op().items():
        try:
            for compared, agrees in case():
                if not agrees:
                    return f"outputs would not be exact, since the result of {op} differs for {compared}"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise refusal(device, f"{op} failed to run ({summary(error)})") from error
    return ""


def _rehearse(dtype: torch.dtype, has_adapters: bool) -> None:
    for case in _Cases(META, dtype, has_adapters).by_op().values():
        list(case())


def check_invariance(device: CudaDevice, dtype: torch.dtype, *, has_adapters: bool = False) -> None:
    key = ["invariance", str(dtype), has_adapters]
    if (fault := device_cache.recall(device, key)) is None:
        logger.info("Checking the kernels on this GPU")
        with features.plainly(device.device):  # What could race has checks of its own, and can be dropped.
            compile_ahead(device.device, "for the self-check", functools.partial(_rehearse, dtype, has_adapters))
            with progress.stage("Checking the kernels"):
                fault = _first_fault(device, _Cases(device.device, dtype, has_adapters))
        device_cache.remember(device, key, fault)
    if fault:
        raise refusal(device, fault)
