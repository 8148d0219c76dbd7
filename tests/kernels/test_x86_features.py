"""The kernels' own reading of cpuid, against the compiler's."""

import platform
import re
import subprocess

import pytest

from tests.paths import ROOT

HEADER = ROOT / "kernels/cpu/x86_features.h"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
def test_each_feature_is_found_as_the_compiler_finds_it(tmp_path):
    names = re.findall(r"has\.(\w+) =", HEADER.read_text())
    prints = "".join(
        f'__builtin_printf("%d %d\\n", ad::x86_features().{name}, !!__builtin_cpu_supports("{name}"));'
        for name in names
    )
    (tmp_path / "ask.cpp").write_text(f'#include "{HEADER}"\nint main() {{ {prints} }}')
    subprocess.run(["c++", "-std=c++20", "ask.cpp", "-o", "ask"], cwd=tmp_path, check=True)
    ours, theirs = zip(*map(bytes.split, subprocess.check_output(tmp_path / "ask").splitlines()), strict=True)
    assert dict(zip(names, ours, strict=True)) == dict(zip(names, theirs, strict=True))
