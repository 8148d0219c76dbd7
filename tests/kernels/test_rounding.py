"""The native rounding gives the bytes of torch's, which stored outputs depend on."""

import platform

import pytest
import torch

from autodeploy.kernels import ops
from autodeploy.kernels.ops import packing
from autodeploy.kernels.quantized_rows import quantize
from autodeploy.kernels.weight_format import INT4, QUANTIZATIONS
from tests.kernels.cases import FLOATS

# Elsewhere torch gives a NaN other bits, and on ARM it sums in another order. The kernels give x86's bytes everywhere.
as_on_x86 = pytest.mark.skipif(
    platform.machine() != "x86_64" or torch.backends.cpu.get_cpu_capability() == "DEFAULT",
    reason="needs torch's AVX2 or AVX-512 kernels",
)
each_format = pytest.mark.parametrize("form", QUANTIZATIONS.values(), ids=QUANTIZATIONS)


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def by_torch(function, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "round_into_panels", ops.REFERENCES[ops.round_into_panels])
        return function(*args)


def assert_packs_as_torch(weight, form):
    assert torch.equal(packing.pack(weight, form), by_torch(packing.pack, weight, form))


def of_every_size(dtype):
    """A row for each power of two, from those that vanish to those whose range overflows."""
    limits = torch.finfo(dtype)
    sizes = 2 ** torch.arange(-152.0, 129, dtype=torch.float64)[:, None]
    values = (torch.randn(len(sizes), 256) * sizes).clamp(limits.min, limits.max).to(dtype)
    return torch.cat([values, values.abs(), -values.abs(), values * (torch.rand(values.shape) < 0.05)])


def around_ties(form, dtype):
    """Points halfway between codes and their two neighbours, in groups whose scales are known."""
    if form.codes == "e4m3":
        levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
        levels = torch.cat([-levels.flip(0), levels])
    else:
        levels = torch.arange(-7.0, 9) if form == INT4 else torch.arange(-127.0, 128)
    ties = (levels[1:] + levels[:-1]) / 2
    groups = ties[torch.randint(len(ties), (128, 256 // form.group, form.group))]
    groups[..., 0], groups[..., 1] = levels[0], levels[-1]
    exact = (groups.flatten(1) * torch.arange(128, 256)[:, None] / 1024).to(dtype)
    return torch.cat([exact, exact.nextafter(exact * 2), exact.nextafter(exact * 0)])


def with_no_numbers(dtype):
    """Each pair of the values that are no numbers, first in one group and then in two."""
    odd = torch.tensor([torch.inf, -torch.inf, torch.nan, torch.nan, 0]).to(dtype)
    odd.view(torch.int8).view(len(odd), -1)[2:4, -1] = torch.tensor([127, -1])  # A NaN of each sign.
    weight = torch.randn(2, len(odd), len(odd), 256).to(dtype)
    weight[..., 3], weight[0, ..., 30], weight[1, ..., 200] = odd[:, None], odd, odd
    return weight.flatten(0, 2)


@as_on_x86
@each_format
@pytest.mark.parametrize("dtype", FLOATS)
def test_awkward_values_round_as_in_torch(form, dtype, isa):
    for weight in of_every_size(dtype), around_ties(form, dtype), with_no_numbers(dtype):
        assert_packs_as_torch(weight, form)


@as_on_x86
def test_grids_that_are_almost_equally_good_are_chosen_as_in_torch(isa):
    """Bisection finds, between two groups, one at which the choice of a grid flips, and so hangs on the last bit."""
    ends = torch.rand(2, 512, 32) * 1.8 - 0.9
    ends[..., 0], ends[..., 1] = -1, 1

    def scales(groups):
        return quantize(groups, INT4).fields["scales"]

    first, second = ends
    assert (scales(first) != scales(second)).sum() > 100
    for _ in range(30):
        middle = (first + second) / 2
        is_like_first = scales(middle) == scales(first)
        first, second = middle.where(is_like_first, first), second.where(is_like_first, middle)
    assert_packs_as_torch(torch.cat([first, second]), INT4)


@each_format
@pytest.mark.parametrize("shape", [(1, 1), (15, 31), (17, 33), (48, 129), (70, 1000)])
def test_ragged_sizes_round_as_in_torch(form, shape, isa):
    for dtype in FLOATS:
        assert_packs_as_torch(torch.randn(shape).to(dtype), form)


@each_format
def test_a_matrix_that_the_kernel_cannot_read_as_it_lies_is_converted(form):
    weight = torch.randn(200, 140)
    for given in weight.T, weight[::2, 3:], weight.double(), weight.to(torch.float8_e5m2):
        assert torch.equal(packing.pack(given, form), by_torch(packing.pack, given.float().contiguous(), form))


@each_format
@pytest.mark.parametrize("places", [range(16, 48), range(5, 42), range(69, 0, -3), range(0)], ids=str)
def test_some_rows_are_replaced_and_the_others_keep_their_bytes(form, places, isa):
    weight, places = torch.randn(70, 150), torch.tensor(places, dtype=torch.int64)
    packed = packing.pack(weight, form)
    weight[places] = torch.randn(len(places), 150)
    packing.fill(packed, [(places, weight[places])], form, kept=torch.ones(70, dtype=torch.bool))
    assert torch.equal(packed, by_torch(packing.pack, weight, form))


@each_format
def test_rows_that_are_rounded_through_panels_equal_those_of_torch(form):
    weight = torch.randn(37, 150).bfloat16()
    actual, expected = packing.rounded(weight, form), quantize(weight, form)
    torch.testing.assert_close((actual.codes, actual.fields), (expected.codes, expected.fields), atol=0, rtol=0)


@each_format
def test_threads_that_share_panels_change_no_byte(form, monkeypatch):
    weight, places = torch.randn(512, 256), torch.randperm(512)
    expected = packing.pack(weight, form)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    packed = torch.zeros_like(expected)
    packing.fill(packed, [(places, weight[places])], form)
    assert torch.equal(packed, expected)
