"""The Triton kernels, in the interpreter."""

import pytest
import torch
from triton.runtime.errors import InterpreterError

from autodeploy.kernels import ops, table
from tests.kernels.cases import CASES
from tests.kernels.triton.op_checks import CHECKS, ON_THE_HOST, gpu_kernel
from tests.runtime.gpu.emulation import emulated


@pytest.mark.parametrize("name", CHECKS)
def test_in_the_interpreter(name):
    with emulated():
        CHECKS[name]("cpu")


def test_every_op_of_a_step_has_a_kernel():
    assert set(table.KERNELS[table.GPU]) == ops.NATIVE_OPS - set(ON_THE_HOST) | {ops.accept_trees, ops.route_slots}
    assert all(op.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA) for op, _ in CASES.values())


def test_panels_are_refused():
    op, args = CASES["packed_linear-float16-1"]
    with pytest.raises(ValueError, match="packed for a GPU"):
        gpu_kernel(op)(*args)


@pytest.mark.parametrize(("fault", "row", "shift"), [("outside its tensor", 1, 0), ("misaligned", 0, 2)])
def test_the_interpreter_refuses_an_address_that_a_gpu_would(fault, row, shift):
    values = torch.frombuffer(bytearray(64), dtype=torch.float32, offset=shift, count=8)[None]
    with emulated(), pytest.raises(InterpreterError, match=fault):
        gpu_kernel(ops.replace_rows)(torch.ones(1, 8), torch.tensor([1000 * row]), values)
