"""Builds the kernels into a standalone program, `replay.cpp`, and runs the case table through it.

A call is sent as its kernel's name, its arguments and its number of outputs. An argument is a kind, a length and
bytes; a tensor's are followed by the fields of its slot. The reply is each output, then each written argument.
"""

import os
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from autodeploy.kernels import native
from tests.kernels.cases import CASES, results

HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "kernels" / "cpu"
SOURCES = [HERE / "replay.cpp", *sorted(KERNELS.glob("*.cpp"))]


def build(compiler, sources, folder):
    """The program that `compiler`, a command with its flags, makes of `sources` in an empty folder."""

    def compile_one(source):
        flags = ["-std=c++20", "-ffp-contract=off", "-Wno-psabi", f"-I{KERNELS}", "-c", source]
        subprocess.run([*compiler, *flags], cwd=folder, check=True)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_one, sources))
    subprocess.run([*compiler, "-pthread", *folder.glob("*.o"), "-o", folder / "program"], check=True)
    return folder / "program"


def _sized(data):
    return struct.pack("q", len(data)) + data


def _encoded(arg, spec):
    if isinstance(arg, torch.Tensor):
        slot = native.Slot().bind(arg)
        fields = struct.pack("7q", slot.dtype, slot.ndim, *slot.shape, slot.row_stride)
        data = slot.tensor.flatten().view(torch.uint8).numpy().tobytes()
        return struct.pack("q", ord("w" if spec.is_write else "r")) + _sized(data) + fields
    if isinstance(arg, str):
        return struct.pack("q", ord("s")) + _sized(arg.encode() + b"\0")
    return struct.pack("q", ord("n")) + _sized(struct.pack("d" if isinstance(arg, float) else "q", arg or 0))


def encoded_cases():
    """The case table, as the program's standard input."""
    calls = bytearray()
    for op, args in CASES.values():
        calls += _sized(op._opname.encode()) + struct.pack("q", len(args))
        calls += b"".join(map(_encoded, args, op._schema.arguments)) + struct.pack("q", len(op._schema.returns))
    return bytes(calls)


def assert_same_bits(output):
    """The program's standard output holds what the installed library gives, for the active instruction set."""
    reply = bytearray(output)
    for name, (op, args) in CASES.items():
        for expected in filter(torch.numel, results(op, op, args)):
            actual = torch.frombuffer(reply[: expected.nbytes], dtype=expected.dtype).view(expected.shape)
            del reply[: expected.nbytes]
            torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True, msg=name)
    assert not reply
