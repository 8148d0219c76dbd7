"""The adapters' kernels in the types and at the widths that the case table lacks. Each check takes a device."""

import itertools
from typing import NamedTuple
from unittest import mock

import torch

from autodeploy.kernels import ops
from autodeploy.kernels.ops import packing
from autodeploy.kernels.triton import lora
from tests.kernels.cases import ints, randn, weight_in
from tests.kernels.triton.product_checks import gpu_kernel, packed_for
from tests.kernels.weights import FORMATS

_INPUTS = 1100  # Three splits, of which the last is shorter.
_STARTS = 0, 100, 150, 280  # Tiles, and the halves of a gate, end within segments.
_RANKS = [[16, 3, 40], [0, 0, 0], [7, 0, 20], [1, 1, 1]]
_POISONED = 3


class Tables(NamedTuple):
    starts: torch.Tensor
    ranks: torch.Tensor
    down: torch.Tensor
    up: torch.Tensor
    has_gains: torch.Tensor
    gains: torch.Tensor

    def of_slots(self, slots):
        return Tables(self.starts, *(table[slots] for table in self[1:]))


def _tables(dtype):
    """All that must not be read holds NaN, and so does the whole of one adapter."""
    down, up = torch.full((4, 3, 40, _INPUTS), torch.nan), torch.full((4, 40, _STARTS[-1]), torch.nan)
    for slot, ranks in enumerate(_RANKS[:_POISONED]):
        for segment, (rank, (start, end)) in enumerate(zip(ranks, itertools.pairwise(_STARTS), strict=True)):
            down[slot, segment, :rank] = randn(rank, _INPUTS) / 30
            up[slot, :rank, start:end] = randn(rank, end - start) / 6
    gains = torch.full((4, _STARTS[-1]), torch.nan).index_put((ints([2]),), randn(_STARTS[-1]))
    return Tables(ints(_STARTS), ints(_RANKS), down.to(dtype), up.to(dtype), ints([0, 0, 1, 0]), gains)


def _run(device, *args, **options):
    moved = [arg.to(device) if isinstance(arg, torch.Tensor) else arg for arg in args]
    return gpu_kernel(ops.add_lora)(*moved, **options).cpu()


def an_adapter_ignores_its_slot_and_the_other_rows(dtype, gated, device):
    """Nor may it matter whether programs share the splits and the slots, or how many ranks the tables have room for."""
    y, x, slots, tables = randn(21, _STARTS[-1]), randn(21, _INPUTS), torch.arange(21) % 5 - 1, _tables(dtype)
    options = randn(_STARTS[-1]), gated, "silu"
    together = _run(device, y, x, slots, *options, *tables)
    expected = ops.REFERENCES[ops.add_lora](y, x.to(dtype), slots, *options, *tables)
    atol = 1e-5 + 16 * torch.finfo(dtype).eps  # The products with `down` are rounded.
    torch.testing.assert_close(together, expected, atol=atol, rtol=atol / 4, equal_nan=True)
    assert together[slots != _POISONED].isfinite().all()
    with mock.patch.multiple(lora, _FULL_CHIP=0, _RESIDENT=1):
        torch.testing.assert_close(
            _run(device, y, x, slots, *options, *tables), together, atol=0, rtol=0, equal_nan=True
        )
    narrow = tables._replace(down=tables.down[:, :, :20], up=tables.up[:, :20]).of_slots([2])
    assert torch.equal(_run(device, y[18:19], x[18:19].to(dtype), None, *options, *narrow), together[18:19])


def a_base_row_has_the_bits_of_the_fused_product(name, device):
    """With a gate and a bias, from parts, and rounded as the next product wants it."""
    form, width, tables = FORMATS[name], _STARTS[-1] // 2, _tables(torch.bfloat16)
    x, bias = randn(3, _INPUTS).to(device), randn(2 * width).to(device)
    gate, up = (weight_in(form, width, _INPUTS) for _ in range(2))
    interleaved, joined = (packed_for(device, w, form) for w in (packing.interleave(gate, up), torch.cat([gate, up])))
    product = gpu_kernel(ops.packed_linear)
    expected = product(x, interleaved, form, width, True, bias, "silu", dtype=torch.bfloat16).cpu()
    y = product(x, joined, form, 2 * width, False, bias, "none", in_parts=True, feeds_gate=True)
    actual = _run(device, y, x, ints([-1, 1, 0]), bias, True, "silu", *tables, dtype=torch.bfloat16)
    assert torch.equal(actual[:2], expected[:2]) and not torch.equal(actual[2], expected[2])


def rows_find_their_slots_among_many_sequences(device):
    """The last sequences and rows are padding."""
    lengths = torch.arange(70) % 3 + 1
    lengths[-3:] = 0
    spans = torch.stack([lengths.cumsum(0) - lengths, lengths, lengths * 0, lengths * 0], dim=1)
    args = torch.zeros(150, dtype=torch.int64), spans, torch.arange(70) % 7 - 1
    assert torch.equal(gpu_kernel(ops.row_slots)(*(x.to(device) for x in args)).cpu(), ops.row_slots(*args))


CASES = [
    (an_adapter_ignores_its_slot_and_the_other_rows, torch.bfloat16, True),
    (an_adapter_ignores_its_slot_and_the_other_rows, torch.float16, False),
    (an_adapter_ignores_its_slot_and_the_other_rows, torch.float32, False),
    *((a_base_row_has_the_bits_of_the_fused_product, name) for name in ("bfloat16", "Q4_K", "fp8-rows")),
    (rows_find_their_slots_among_many_sequences,),
]
"""Each check, and its settings."""
