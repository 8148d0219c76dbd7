"""Runs the case table on NEON and AVX-512, emulated and real, and expects the very bits that AVX2 gives.

A call is sent as its kernel's name, its arguments and its number of outputs. An argument is a kind, a length and
bytes; a tensor's are followed by the fields of its slot. The reply is each output, then each written argument.
"""

import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from autodeploy.kernels import native
from tests.kernels.cases import CASES, results

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "kernels" / "cpu"
TARGETS = {
    "neon": (["aarch64-linux-gnu-g++", "-DAD_NEON", "-O2", "-static"], ["qemu-aarch64"]),
    "avx512": (["g++", "-DAD_AVX512", "-O1", "-mavx2", "-mfma", "-mf16c", f"-I{HERE / 'avx512_on_avx2'}"], []),
}


def sized(data):
    return struct.pack("q", len(data)) + data


def encoded(arg, spec):
    if isinstance(arg, torch.Tensor):
        slot = native.Slot().bind(arg)
        fields = struct.pack("7q", slot.dtype, slot.ndim, *slot.shape, slot.row_stride)
        data = slot.tensor.flatten().view(torch.uint8).numpy().tobytes()
        return struct.pack("q", ord("w" if spec.is_write else "r")) + sized(data) + fields
    if isinstance(arg, str):
        return struct.pack("q", ord("s")) + sized(arg.encode())
    return struct.pack("q", ord("n")) + sized(struct.pack("d" if isinstance(arg, float) else "q", arg or 0))


def build(compiler, folder):
    def compile_one(source):
        flags = ["-std=c++20", "-ffp-contract=off", "-Wno-psabi", f"-I{SOURCES}", "-c", source]
        subprocess.run([*compiler, *flags], cwd=folder, check=True)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compile_one, [HERE / "replay.cpp", *SOURCES.glob("*.cpp")]))
    subprocess.run([*compiler, "-pthread", *folder.glob("*.o"), "-o", folder / "replay"], check=True)
    return folder / "replay"


@pytest.mark.skipif("avx512" not in native.supported_isas(), reason="needs AVX-512")
def test_a_real_avx512_processor_gives_the_same_bits(monkeypatch):
    for name, (op, args) in CASES.items():
        found = []
        for isa in ("avx512", "avx2"):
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
    calls = b""
    for op, args in CASES.values():
        calls += sized(op._opname.encode()) + struct.pack("q", len(args))
        calls += b"".join(map(encoded, args, op._schema.arguments)) + struct.pack("q", len(op._schema.returns))
    reply = bytearray(subprocess.check_output([*emulator, build(compiler, tmp_path)], input=calls))

    for name, (op, args) in CASES.items():
        for expected in filter(torch.numel, results(op, op, args)):
            actual = torch.frombuffer(reply[: expected.nbytes], dtype=expected.dtype).view(expected.shape)
            del reply[: expected.nbytes]
            torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True, msg=name)
    assert not reply
