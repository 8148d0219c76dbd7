"""Runs the case table on NEON and AVX-512, emulated and real, and expects the very bits that AVX2 gives."""

import shutil
import subprocess

import pytest
import torch

from autodeploy.kernels import native
from tests.kernels.cases import CASES, results
from tests.kernels.replay import HERE, SOURCES, assert_same_bits, build, encoded_cases

NEON = ["aarch64-linux-gnu-g++", "-DAD_NEON", "-O2", "-static"]
AVX512 = ["g++", "-DAD_AVX512", "-O1", "-mavx2", "-mfma", "-mf16c", f"-I{HERE / 'avx512_on_avx2'}"]
TARGETS = {
    "neon": (NEON, ["qemu-aarch64"]),
    "neon_dotprod": ([*NEON, "-DAD_DOTPROD", "-march=armv8.2-a+dotprod"], ["qemu-aarch64"]),
    "avx512": (AVX512, []),
    "avx512_vnni": ([*AVX512, "-DAD_VNNI"], []),
}


@pytest.mark.parametrize("real", ["avx512", "avx512_vnni", "avx512_bf16"])
def test_a_real_avx512_processor_gives_the_same_bits(real, monkeypatch):
    if real not in native.supported_isas():
        pytest.skip(f"needs {real}")
    for name, (op, args) in CASES.items():
        found = []
        for isa in (real, "avx2"):
            monkeypatch.setenv("AUTODEPLOY_CPU_ISA", isa)
            found.append(results(op, op, args))
        torch.testing.assert_close(*found, atol=0, rtol=0, equal_nan=True, msg=name)


@pytest.mark.thorough
@pytest.mark.parametrize("target", TARGETS)
def test_every_case_gives_the_same_bits(target, tmp_path, monkeypatch):
    compiler, emulator = TARGETS[target]
    if "avx2" not in native.supported_isas() or not all(map(shutil.which, [compiler[0], *emulator])):
        pytest.skip(f"needs AVX2, and {' and '.join([compiler[0], *emulator])}")
    monkeypatch.setenv("AUTODEPLOY_CPU_ISA", "avx2")
    program = build(compiler, SOURCES, tmp_path)
    assert_same_bits(subprocess.check_output([*emulator, program], input=encoded_cases()))
