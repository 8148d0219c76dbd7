import pytest
import torch

from autodeploy.kernels import native, ops
from autodeploy.kernels.ops.packing import interleave, pack, unpack
from tests.kernels.cases import CASES, FLOATS, WEIGHTS, cloned, ints, randn, results


def test_the_table_covers_every_kernel():
    assert {op for op, _ in CASES.values()} == ops.NATIVE_OPS - {torch.ops.aten.narrow.default}


@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_its_reference(name, isa):
    op, args = CASES[name]
    for actual, expected in zip(results(op, op, args), results(ops.REFERENCES[op], op, args), strict=True):
        exact = actual.dtype != torch.float32 or actual.ndim > 2
        torch.testing.assert_close(
            actual, expected, atol=0 if exact else 1e-5, rtol=0 if exact else 1e-6, equal_nan=True
        )


@pytest.mark.parametrize("name", {op: name for name, (op, _) in CASES.items() if "-0" not in name}.values())
def test_opcheck(name):
    op, args = CASES[name]
    # opcheck compares runs with one another, and takes NaN for a difference.
    finite = [arg.nan_to_num(0, 1, -1) if isinstance(arg, torch.Tensor) else arg for arg in cloned(args)]
    assert set(torch.library.opcheck(op, tuple(finite)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", FLOATS)
def test_packing_floats_loses_nothing(dtype):
    weight = randn(1100, 37).to(dtype)
    assert torch.equal(unpack(pack(weight, dtype), 1100, 37), weight.float())


def test_int8_errs_by_half_a_step_of_each_block():
    weight = randn(40, 128)
    weight[:, :64] *= 1000
    weight[3] = 0
    error = (unpack(pack(weight, torch.int8), 40, 128) - weight).abs().view(40, 2, 64)
    assert (error.amax(2) <= weight.abs().view(40, 2, 64).amax(2) / 127 * 0.51).all()


def test_gated_linear_is_the_product_of_two_linears():
    x, gate, up = randn(3, 20), randn(21, 20), randn(21, 20)
    actual = ops.packed_linear(x, pack(interleave(gate, up), torch.float32), 21, True, None, "silu")
    torch.testing.assert_close(actual, torch.nn.functional.silu(x @ gate.T) * (x @ up.T), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", WEIGHTS)
def test_nan_stays_in_its_row(dtype, isa):
    x = randn(3, 70)
    x[1, 69] = torch.nan
    out = ops.packed_linear(x, pack(randn(20, 70), dtype), 20, False, None, "silu")
    assert out.isnan().sum(1).tolist() == [0, 20, 0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_cache_rounds_as_torch_does(dtype, isa):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    every = every[every.isfinite()]
    values = torch.cat([every, (every[1:] + every[:-1]) / 2, every * 1.0003])[None]
    keys, stored = (torch.zeros(shape, dtype=dtype) for shape in ops.cache_shapes(1, 1, 1, values.shape[1]))
    tables = ints([[0, 1, 0, 1]]), ints([[-1]]), ints([[0]])
    out = ops.paged_attention(torch.ones(1, 1), torch.ones(1, 1), values, keys, stored, *tables, 1, 1.0, 0, True)
    assert torch.equal(out, values.to(dtype).float())


def test_the_portable_kernels_warn(monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_CPU_ISA", "portable")
    with pytest.warns(RuntimeWarning, match="portable kernels"):
        ops.add(randn(1, 1), randn(1, 1))


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match=f"'mmx'.*{native.supported_isas()[0]}"):
        ops.add(randn(1, 1), randn(1, 1))
