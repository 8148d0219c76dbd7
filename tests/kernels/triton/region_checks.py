"""Generated kernels, and the fused forms of products. Each check takes the device to run on."""

import functools
import random

import numpy as np
import torch

from autodeploy.kernels import ops
from autodeploy.kernels.ops import packing
from autodeploy.kernels.ops.operand import Operand
from autodeploy.kernels.ops.region import NARROW, Filled, Input, Member, Region, Result, Starts
from autodeploy.kernels.ops.routes import FEW_SLOTS
from autodeploy.kernels.ops.tail import run_tail
from autodeploy.kernels.triton.regions.launcher import kernel_of
from tests.kernels.cases import randn, weight_in
from tests.kernels.triton.product_checks import gpu_kernel, packed_for
from tests.kernels.weights import FORMATS

FLOAT32 = Operand(torch.float32)


def alone(op, *args):
    return gpu_kernel(op)(*args)


def assert_same_bits(actual, expected):
    """But for which NaN it is."""
    actual, expected = (x.cpu().where(~x.cpu().isnan(), torch.nan).contiguous() for x in (actual, expected))
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


class RandomRegion:
    """Each member reads the one before, and runs alone as it is added."""

    def __init__(self, seed, device):
        self._random, self._device = random.Random(seed), device
        self._generator = torch.Generator().manual_seed(seed)
        self._inputs, self._members, self._results = [], [], []
        x = self._new(self._random.choice([6, 40, 96, 384, 1536, 2880, 4096, 4608]))
        for _ in range(self._random.randint(3, 9)):
            x = self._random.choice(self._STEPS)(self, x)
        self.outputs = list({id(y): y for y in (x, *self._random.sample(self._results, 2))}.values())

    def run_fused(self):
        numbers = {id(x): Result(number) for number, x in enumerate(self._inputs + self._results)}
        members = tuple(Member(op, tuple(numbers.get(id(arg), arg) for arg in args)) for op, args in self._members)
        inputs = tuple(Input(x.shape[-1], x.ndim == 1) for x in self._inputs)
        region = Region(inputs, members, tuple(numbers[id(x)] for x in self.outputs))
        return kernel_of(region, (FLOAT32,) * len(self.outputs))(*self._inputs)

    def _new(self, width, *, is_vector=False):
        self._inputs.append(
            torch.randn((width,) if is_vector else (3, width), generator=self._generator).to(self._device)
        )
        return self._inputs[-1]

    def _call(self, op, *args):
        def tensor(arg):
            if isinstance(arg, Filled):
                return torch.full((arg.width,), float(arg.text), device=self._device)
            return torch.tensor(arg.array, device=self._device) if isinstance(arg, Starts) else arg

        results = alone(op, *map(tensor, args))
        results = results if isinstance(results, tuple) else (results,)
        self._members.append((op, args))
        self._results += results
        return results[0]

    def _divisor(self, x, most=10**6):
        return self._random.choice([size for size in range(1, min(x.shape[1], most) + 1) if x.shape[1] % size == 0])

    def _like(self, x):
        width = x.shape[1]
        earlier = [y for y in self._results if y.shape[1] == width]
        if earlier and self._random.random() < 0.5:
            return self._random.choice(earlier)
        if self._random.random() < 0.3:
            return Filled(width, self._random.choice(["-0.0", "0.3", "-inf", "2.0"]))
        return self._new(width, is_vector=self._random.random() < 0.5)

    def _take(self, x, starts, length):
        return self._call(ops.take_columns, x, Starts(np.asarray(starts, np.int64).tobytes()), length)

    def _pointwise(self, x):
        return self._random.choice([
            lambda: self._call(ops.activation, x, "silu"),
            lambda: self._call(ops.unary, x, self._random.choice(["tanh", "abs", "cos"])),
            lambda: self._call(ops.binary, x, self._like(x), "maximum"),
            lambda: self._call(ops.add, x, self._new(x.shape[1])),
            lambda: self._call(ops.where, self._call(ops.binary, x, self._like(x), "lt"), self._like(x), x),
        ])()  # fmt: skip

    def _rearrange(self, x):
        length = self._divisor(x)
        starts = np.arange(0, x.shape[1], length)
        shuffled = self._random.sample(list(starts), len(starts))
        repeated = starts.repeat(max(min(9, 5000 // x.shape[1]), 1))
        return self._take(x, self._random.choice([shuffled, starts[::-1], starts[::2], repeated]), length)

    def _narrow(self, x):
        start = self._random.randrange(x.shape[1])
        return self._call(NARROW, x, 1, start, self._random.randint(1, x.shape[1] - start))

    def _concat(self, x):
        other = self._random.choice(self._inputs + self._results)
        return self._call(ops.concat, x, other) if x.shape[1] + other.shape[-1] < 10000 else self._pointwise(x)

    def _reduce(self, x):
        count = self._divisor(x, self._random.choice([8, 10**6]))
        inner = self._random.choice([1, x.shape[1] // count, self._divisor(x[:, ::count])])
        return self._call(ops.reduce_columns, x, count, inner, self._random.choice(["sum", "amax"]))

    def _norm(self, x):
        weight = self._new(self._random.choice([x.shape[1], self._divisor(x)]), is_vector=True)
        if self._random.random() < 0.5:
            return self._call(ops.add_rms_norm, x, self._new(x.shape[1]), weight, None, 1e-5)
        return self._call(ops.layer_norm, x, weight, weight, 1e-5)

    def _rope(self, x):
        if x.shape[1] % 2:
            return self._pointwise(x)
        head = 2 * self._divisor(x[:, ::2], 128)
        return self._call(ops.rope, x, self._new(head), self._new(head))

    def _choose(self, x):
        """Picks by the ranks within groups, or writes to them."""
        group = self._divisor(x, 300)
        count = self._random.randint(1, min(group, 5))
        places = self._call(ops.top_columns, x, group, count)
        if places.shape[1] > 20 or self._random.random() < 0.6:
            return self._call(ops.pick_columns, x, places, self._divisor(x, 2))
        return self._call(ops.put_columns, x, places, self._like(places), self._random.random() < 0.5)

    _STEPS = _pointwise, _pointwise, _rearrange, _rearrange, _narrow, _concat, _reduce, _norm, _rope, _choose


def a_region_has_the_bits_of_its_members(first_seed, count, device):
    for seed in range(first_seed, first_seed + count):
        region = RandomRegion(seed, device)
        for actual, expected in zip(region.run_fused(), region.outputs, strict=True):
            assert_same_bits(actual, expected)


def sums_follow_a_fixed_tree(count, groups, device):
    x = randn(2, groups * count) * randn(2, groups * count).mul(4).exp()
    expected = torch.nn.functional.pad(x.view(2, groups, count), (0, 2 ** (count - 1).bit_length() - count))
    while expected.shape[2] > 1:
        expected = expected[..., ::2] + expected[..., 1::2]
    assert_same_bits(alone(ops.reduce_columns, x.to(device), count, 1, "sum"), expected[..., 0])


def a_norm_of_a_very_wide_row_is_generated(device):
    x, weight = randn(1, 18432), randn(18432)
    actual = alone(ops.rms_norm, x.to(device), weight.to(device), None, 1e-5)
    torch.testing.assert_close(actual.cpu(), ops.REFERENCES[ops.rms_norm](x, weight, None, 1e-5))
    region = Region(
        (Input(18432), Input(18432, True)), (Member(ops.rms_norm, (Result(0), Result(1), None, 1e-5)),), (Result(2),)
    )
    assert kernel_of(region, (FLOAT32,)).source.programs <= 2


def large_angles_keep_their_precision(device):
    positions, frequencies = torch.tensor([0, 1, 131071, 10_000_019]), 5e5 ** -torch.linspace(0, 1, 64)
    angles = torch.outer(positions.float(), frequencies).repeat(1, 2).double()
    cos, sin = alone(ops.rope_angles, positions.to(device), frequencies.to(device), 1.0)
    torch.testing.assert_close(
        [cos.cpu().double(), sin.cpu().double()], [angles.cos(), angles.sin()], atol=3e-7, rtol=0
    )


def slots_are_sorted_as_by_the_reference(rows, device):
    chosen = randn(rows, 3).mul(3).round()
    chosen[0, 1] = torch.nan
    routes = alone(ops.route_slots, chosen.to(device), 5).cpu()
    assert torch.equal(routes, ops.route_slots(chosen, 5)) and bool(len(routes)) == (3 * rows > FEW_SLOTS)


GPT_OSS_TAIL = (
    "mul(add(minimum(maximum(y, -7.0), 7.0), 1.0), mul(minimum(x, 7.0), sigmoid(mul(minimum(x, 7.0), 1.702))))"
)
_TAILS = {
    "halves": ("mul(silu(x), y)", [0, 20, 1]),
    "turns": (GPT_OSS_TAIL, [0, 1, 2]),
    "plain": ("mul(relu(x), x)", None),
}


def experts_apply_their_tail_by_every_way(name, pairing, device):
    """One expert has more slots than a tile holds, also among the few that are searched, and some slots have none."""
    form, (tail, pairs) = FORMATS[name], _TAILS[pairing]
    packed = packed_for(device, packing.stack_experts(weight_in(form, 4, 40, 150)), form)
    x, bias = randn(50, 3 * 150).to(device), randn(160).to(device)
    chosen = torch.stack([torch.full((50,), 2.0), randn(50).mul(2).abs().floor(), randn(50).gt(0) * 2.0], 1).to(device)
    chosen[1, 1] = 4  # No expert has that number.
    product = functools.partial(gpu_kernel(ops.packed_expert_linear), weight=packed, weight_format=form, experts=4)
    product = functools.partial(product, width=40, inputs=150, bias=bias)

    by_slot = product(x, chosen).view(50, 3, 40)
    halves = [by_slot[..., start :: pairs[2]][..., :20] for start in pairs[:2]] if pairs else [by_slot] * 2
    expected = run_tail(alone, tail, *(half.flatten(1).contiguous() for half in halves)).bfloat16()
    assert expected.isnan().any() and expected.isfinite().any()
    fused = functools.partial(product, skips_zeros=False, tail=tail, pairs=pairs, dtype=torch.bfloat16)
    assert_same_bits(fused(x, chosen, routes=alone(ops.route_slots, chosen, 4)), expected)
    assert_same_bits(fused(x[:12], chosen[:12]), expected[:12])
    assert_same_bits(fused(x[:20], chosen[19])[19], expected[19])


def a_product_applies_its_tail(name, gated, device):
    """In its own kernel, and in that which adds its splits."""
    form, tail = FORMATS[name], "where(lt(x, y), tanh(div(x, 3.0)), maximum(y, -inf))"
    packed = packed_for(device, weight_in(form, 96 if gated else 40, 1100), form)
    x, operands = randn(3, 1100).to(device), (randn(3, 50).to(device)[:, :40], randn(40).to(device))
    product = functools.partial(gpu_kernel(ops.packed_linear), x, packed, form, 40, gated, None, "relu")
    for operand in operands:
        assert_same_bits(product(tail=tail, operand=operand), run_tail(alone, tail, product(), operand))


CASES = [
    *[(a_region_has_the_bits_of_its_members, seed, 4) for seed in range(0, 48, 4)],
    *[(sums_follow_a_fixed_tree, *sizes) for sizes in [(2880, 1), (128, 40), (96, 33), (3, 5), (128, 600)]],
    (a_norm_of_a_very_wide_row_is_generated,),
    (large_angles_keep_their_precision,),
    *[(slots_are_sorted_as_by_the_reference, rows) for rows in (42, 43, 800)],
    *[(experts_apply_their_tail_by_every_way, name, "halves") for name in ("bfloat16", "fp8")],
    (experts_apply_their_tail_by_every_way, "MXFP4", "turns"),
    (experts_apply_their_tail_by_every_way, "float32", "plain"),
    (a_product_applies_its_tail, "bfloat16", True),
    (a_product_applies_its_tail, "Q4_K", False),
]
