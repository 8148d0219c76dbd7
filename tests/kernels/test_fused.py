"""The fused forms, on a case of each plain op."""

import functools

import pytest
import torch

from autodeploy.kernels import ops
from tests.kernels.cases import CASES, cloned, randn, results
from tests.kernels.triton.op_checks import for_a_gpu, gpu_kernel
from tests.runtime.gpu.emulation import emulated

FIRST_CASES = dict(reversed(CASES.values()))
_x, _chosen, *_experts = FIRST_CASES[ops.packed_expert_linear]
FIRST_CASES[ops.packed_expert_linear] = _x, _chosen.nan_to_num() % 4, *_experts  # opcheck cannot compare NaN.
each_op = pytest.mark.parametrize("op", ops.FUSED, ids=str)


def keywords(op):
    """The experts' first case has 21 outputs, of which the pairs leave the last."""
    of_the_op = {
        ops.paged_attention: {"angles": [randn(26, 64), randn(26, 64)]},
        ops.packed_linear: {"tail": "mul(tanh(x), y)", "operand": randn(FIRST_CASES[ops.packed_linear][3])},
        ops.packed_expert_linear: {"skips_zeros": False, "tail": "mul(silu(x), y)", "pairs": [0, 10, 1]},
        ops.add_lora: {},
    }
    return {"dtype": torch.bfloat16, **of_the_op[op]}


@each_op
def test_the_cpu_version_matches_the_reference(op):
    fused, options = ops.FUSED[op], keywords(op)
    actual, expected = (
        results(functools.partial(function, **options), op, FIRST_CASES[op])
        for function in (fused, ops.REFERENCES[fused])
    )
    assert [result.dtype for result in actual] == [torch.bfloat16] + [torch.float32] * (len(actual) - 1)
    torch.testing.assert_close(actual, expected)


@each_op
def test_opcheck(op):
    verdicts = torch.library.opcheck(ops.FUSED[op], tuple(cloned(FIRST_CASES[op])), keywords(op))
    assert set(verdicts.values()) == {"SUCCESS"}


@each_op
def test_the_gpu_kernel_only_rounds_its_plain_result(op):
    args = for_a_gpu(op, FIRST_CASES[op], "cpu")
    with emulated():
        first, *others = results(gpu_kernel(op), op, args)
        actual = results(functools.partial(gpu_kernel(ops.FUSED[op]), dtype=torch.bfloat16), op, args)
    torch.testing.assert_close(actual, [first.bfloat16(), *others], atol=0, rtol=0)
