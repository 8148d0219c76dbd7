"""How start-up chooses among a product's tiles and libraries on an emulated GPU, which is given faults to find."""

import itertools

import pytest
import torch
from triton.runtime.errors import OutOfResources

from autodeploy import SamplingParams
from autodeploy.compiler import placement
from autodeploy.kernels import ops, private_torch
from autodeploy.kernels.cuda import cublaslt
from autodeploy.kernels.ops import packing
from autodeploy.kernels.ops.gpu_matrix import Matrix
from autodeploy.kernels.triton import features, launch, libraries, tiles
from autodeploy.runtime.gpu import comparing, trial_products, tuning
from autodeploy.runtime.gpu.program import Call
from tests.kernels.cases import randn, weight_in
from tests.kernels.triton import inline_ptx
from tests.kernels.triton.product_checks import gpu_kernel, packed_for
from tests.kernels.weights import FORMATS
from tests.models import save_tiny, solo
from tests.runtime.gpu.emulation import EmulatedDevice, emulated
from tests.runtime.gpu.engine_checks import on_gpu
from tests.runtime.gpu.test_start_up import spoil

CHOOSE_PRODUCTS = placement._choose_products


@pytest.fixture
def card(tmp_path, monkeypatch):
    """It has four multiprocessors and no past. Each way that is timed is faster than the one before."""
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path / "cache"))
    for owner, name, value in [
        (tiles, "CHOSEN", {}),
        (libraries, "CHOSEN", set()),
        (features, "DROPPED", set()),
        (tuning, "_LEAST_WEIGHTS", 32 * 128),
        (trial_products, "_FULL_CHIP", 4),
        (comparing, "REPEATS", 3),
        (EmulatedDevice, "seconds", lambda self, work, turns=itertools.count(): 0.9 ** next(turns)),  # noqa: B008
    ]:
        monkeypatch.setattr(owner, name, value)
    with emulated():
        yield EmulatedDevice(0)


def dense(name="bfloat16", *, gated=False, bias=False):
    form = FORMATS[name]
    width = 64 // (1 + gated)
    weight = packed_for("cpu", weight_in(form, 64, 256), form)
    return Call((None, weight, form, width, gated, randn(64) if bias else None, "silu" if gated else "none"), {})


def of_experts():
    weight = packed_for("cpu", packing.stack_experts(randn(3, 24, 64)), "bfloat16")
    return Call((None, torch.empty(1, 2, device="meta"), weight, "bfloat16", 3, 24, 64, randn(72)), {})


def chosen(card, product, rows):
    """Which of the candidates a product of so many rows then takes."""
    tuning.choose_products(card, [product], [rows])
    matrix = trial_products.trial_of(card.device, product).matrix
    return tiles.candidates(matrix, tiles.row_class(rows), 90).index(tiles.tile_for(card.device, matrix, rows))


def test_the_fastest_tile_is_taken_and_remembered(card, monkeypatch, caplog):
    product = dense()
    monkeypatch.setenv("AUTODEPLOY_TUNING_SECONDS", "0")
    assert chosen(card, product, 20) == 0
    monkeypatch.delenv("AUTODEPLOY_TUNING_SECONDS")
    assert chosen(card, product, 20) == 1
    tiles.CHOSEN.clear()
    monkeypatch.setenv("AUTODEPLOY_TUNING_SECONDS", "0")
    monkeypatch.setattr(launch, "start", None)
    assert chosen(card, product, 30) == 1
    assert "does without" not in caplog.text


@pytest.mark.parametrize("product", [dense, of_experts])
def test_a_tile_that_races_only_on_a_full_chip_and_only_sometimes_is_dropped(card, monkeypatch, caplog, product):
    product = product()
    matrix = trial_products.trial_of(card.device, product).matrix
    default, runs = tiles.candidates(matrix, 16, 90)[0], itertools.count()
    op = ops.packed_expert_linear if matrix.experts else ops.packed_linear
    spoil(monkeypatch, op, lambda x, *_, tile=None, **__: tile == default and len(x) > 16 and next(runs) == 2)
    monkeypatch.setenv("AUTODEPLOY_TUNING_SECONDS", "0")
    for _ in range(2):  # The second start remembers it, and says so again.
        caplog.clear()
        assert chosen(card, product, 1) == 1
        assert f"does without {default} for {matrix}, since it changes bits" in caplog.text


def test_a_tile_that_does_not_fit_or_compile_is_passed_over(card, monkeypatch, caplog):
    def is_spoilt(*_, tile=None, **__):
        if tile and tile.stages > 1:
            raise OutOfResources(2, 1, "shared memory") if tile.inputs == 256 else RuntimeError("ptxas gave up")

    spoil(monkeypatch, ops.packed_linear, is_spoilt)
    product = dense()
    last = len(tiles.candidates(trial_products.trial_of(card.device, product).matrix, 16, 90)) - 1
    assert chosen(card, product, 16) == last
    [warning] = [record.message for record in caplog.records if "does without" in record.message]
    assert "inputs=128" in warning and "ptxas gave up" in warning


def test_the_gpu_is_refused_only_when_no_tile_is_left(card, monkeypatch):
    spoil(monkeypatch, ops.packed_linear, lambda *_, tile=None, **__: tile and tile.rows == 32)
    with pytest.raises(ValueError, match=r"64 x 256 weights of bfloat16, even the last tile for 32 .* changes bits"):
        chosen(card, dense(), 32)


def test_an_error_is_named_and_not_remembered(card, monkeypatch):
    def fail(*_, **__):
        raise OSError("no space left")

    with monkeypatch.context() as patch:
        spoil(patch, ops.packed_linear, fail)
        with pytest.raises(ValueError, match=r"cannot be used.*no space left"):
            chosen(card, dense(), 1)
    monkeypatch.setenv("AUTODEPLOY_TUNING_SECONDS", "0")
    assert chosen(card, dense(), 1) == 0


def test_dependent_launch_is_dropped_if_no_tile_passes_with_it(card, monkeypatch, caplog):
    spoil(monkeypatch, ops.packed_linear, lambda x, *_, **__: features.uses(x.device, features.DEPENDENT_LAUNCH))
    monkeypatch.setenv("AUTODEPLOY_TUNING_SECONDS", "0")
    assert chosen(card, dense("Q4_K"), 1) == 0
    assert {(card.device, features.DEPENDENT_LAUNCH)} == features.DROPPED
    assert caplog.text.count("does without") == 1


@pytest.mark.parametrize("biases", [(True, False), (False, True)])
def test_a_tile_must_pass_with_each_epilogue_of_its_matrix(card, monkeypatch, biases):
    matrix = Matrix.of(*dense().args[1:3])
    default = tiles.candidates(matrix, 16, 90)[0]
    spoil(monkeypatch, ops.packed_linear, lambda *args, tile=None, **_: tile == default and args[5] is not None)
    monkeypatch.setenv("AUTODEPLOY_TUNING_SECONDS", "0")
    tuning.choose_products(card, [dense(bias=bias) for bias in biases], [1])
    assert tiles.tile_for(card.device, matrix, 1) != default


def test_ptx_that_differs_from_its_twin_is_dropped(card, monkeypatch, caplog):
    product, x = dense("Q4_K"), randn(2, 256)
    expected = gpu_kernel(ops.packed_linear)(x, *product.args[1:])
    monkeypatch.setitem(inline_ptx.INSTRUCTIONS, "lop3.b32 $0, $1, $2, $3, 0xea;", lambda a, b, c: a & b | c | 1)
    assert not torch.equal(gpu_kernel(ops.packed_linear)(x, *product.args[1:]), expected)
    chosen(card, product, 1)
    assert torch.equal(gpu_kernel(ops.packed_linear)(x, *product.args[1:]), expected)
    assert "does without inline PTX" in caplog.text and "Tile" not in caplog.text


def test_rows_beyond_those_checked_take_a_tile_that_was(card):
    product = dense()
    tuning.choose_products(card, [product], [1, 32])
    assert tiles.tile_for(card.device, Matrix.of(*product.args[1:3]), 500).rows == 32


def in_order(x, weight):
    """As one accumulator sums."""
    sums = torch.zeros(len(x), len(weight))
    for x_column, weight_column in zip(x.float().T, weight.float().T, strict=True):
        sums += x_column[:, None] * weight_column
    return sums


@pytest.fixture
def library_rows(monkeypatch):
    """Stand-ins for the libraries, which split the inputs for 96 rows. This lists the rows that they are given."""
    given = []

    def sums(x, weight):
        return sum(map(in_order, *(side.chunk(4 if len(x) == 96 else 1, 1) for side in (x, weight))))

    def matmul(x, weight, dtype):
        given.append(len(x))
        return sums(x, weight).to(dtype)

    def scaled(x, weight, row_scales, column_scales, dtype):
        return (matmul(x, weight.T, torch.float32) * column_scales * row_scales).to(dtype)

    def grouped(x, matrices, ends):
        given.append(len(x))
        groups = x.tensor_split(ends.tolist())
        return torch.cat([*map(in_order, groups, matrices.mT), randn(len(groups[-1]), matrices.shape[2])]).bfloat16()

    monkeypatch.setattr(cublaslt, "matmul", matmul)
    monkeypatch.setattr(private_torch, "scaled_matmul", scaled)
    monkeypatch.setattr(private_torch, "grouped_matmul", grouped)
    monkeypatch.setattr(EmulatedDevice, "seconds", lambda self, work: 1 if "by_library" in work.keywords else 2)
    monkeypatch.setenv("AUTODEPLOY_TUNING_SECONDS", "0")
    return given


def test_a_library_takes_only_the_shapes_at_which_it_gave_our_bits(card, library_rows, caplog):
    product, x = dense(), randn(128, 256)
    alone = gpu_kernel(ops.packed_linear)(x[:3], *product.args[1:])
    tuning.choose_products(card, [product], [64, 96, 128])
    assert "does without cuBLASLt at some row counts" in caplog.text
    library_rows.clear()
    for rows in (64, 96, 100, 128):
        assert torch.equal(gpu_kernel(ops.packed_linear)(x[:rows], *product.args[1:])[:3], alone)
    shifted = torch.cat([x[:1], x]).bfloat16()[1:]
    assert torch.equal(gpu_kernel(ops.packed_linear)(shifted, *product.args[1:])[:3], alone)
    assert library_rows == [128]


def test_a_slower_library_is_not_taken(card, library_rows, monkeypatch):
    monkeypatch.setattr(EmulatedDevice, "seconds", lambda self, work: 2 if "by_library" in work.keywords else 1)
    tuning.choose_products(card, [dense()], [128])
    assert library_rows and not libraries.CHOSEN


@pytest.mark.parametrize(
    ("name", "gated"), [("bfloat16", True), ("float16", False), ("fp8-rows", True), ("fp8-rows", False)]
)
def test_a_librarys_sums_get_their_bias_and_gate_as_ours_do(card, library_rows, name, gated):
    product, x = dense(name, gated=gated, bias=True), randn(70, 256)
    ours = gpu_kernel(ops.packed_linear)(x, *product.args[1:])
    tuning.choose_products(card, [product], [70])
    library_rows.clear()
    assert torch.equal(gpu_kernel(ops.packed_linear)(x, *product.args[1:]), ours) and library_rows == [70]


def test_experts_give_the_same_bits_by_the_library(card, library_rows):
    """Some slots have no expert, or an input of zeros, and one expert has no slot."""
    product, x, experts = of_experts(), randn(70, 128), torch.randint(2, (70, 2)) * 2.0
    x[5], experts[7, 1] = 0, 9
    ours = gpu_kernel(ops.packed_expert_linear)(x, experts, *product.args[2:])
    tuning.choose_products(card, [product], [70])
    library_rows.clear()
    theirs = gpu_kernel(ops.packed_expert_linear)(x, experts, *product.args[2:])
    assert comparing.have_same_bits(theirs, ours) and library_rows == [140]


def test_an_engine_checks_its_own_products_and_then_decodes_as_before(card, tmp_path, monkeypatch):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = save_tiny(tmp_path / "moe", "qwen3_moe", num_hidden_layers=1, **experts)
    options = {"dtype": "bfloat16", "max_num_tokens": 2, "transforms": {"check": False}}
    params = SamplingParams(max_tokens=2, logprobs=2)
    expected = solo(on_gpu(model, **options), [[1, 2]], params)
    with monkeypatch.context() as patch:
        patch.setattr(placement, "_choose_products", CHOOSE_PRODUCTS)
        assert solo(on_gpu(model, **options), [[1, 2]], params) == expected
    assert {matrix.experts for _, matrix in tiles.CHOSEN} == {0, 4}
