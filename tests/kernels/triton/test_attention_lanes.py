"""Attention with the fewer rows a program that an A100 or an L4 takes. The other tests emulate an H100's."""

import pytest

from autodeploy.kernels.triton import attention
from tests.kernels.triton.op_checks import CHECKS
from tests.runtime.gpu.emulation import emulated


@pytest.mark.parametrize(
    "name", ["matches_its_reference-paged_attention-bfloat16-80", "one_program_joins_runs_as_several_do-8768-320"]
)
def test_with_32_lanes(name, monkeypatch):
    monkeypatch.setattr(attention, "_most_lanes", lambda: 32)
    with emulated():
        CHECKS[name]("cpu")
