"""The case table and the thread pool under ASan, UBSan and TSan: `make sanitize`."""

import re
import subprocess

import pytest

from autodeploy.kernels import native
from tests.kernels.cases import CASES
from tests.kernels.replay import HERE, KERNELS, SOURCES, assert_same_bits, build, encoded_cases

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(1200)]

SANITIZERS = {"asan-ubsan": "address,undefined,float-cast-overflow", "tsan": "thread"}


@pytest.fixture(params=SANITIZERS)
def compiler(request):
    """Unoptimised, which keeps every access and builds the unrolled tiles much sooner."""
    return ["c++", "-O0", "-g1", f"-fsanitize={SANITIZERS[request.param]}", "-fno-sanitize-recover=all"]


def run_cleanly(program, stdin=b""):
    done = subprocess.run([program], input=stdin, capture_output=True, timeout=300)
    if done.returncode:
        pytest.fail(f"exit status {done.returncode}:\n{done.stderr.decode()}", pytrace=False)
    return done


def test_the_case_table(compiler, tmp_path):
    flags = [f"-DAD_{part}" for part in native.active_isa().upper().replace("BF16", "VNNI_BF16").split("_")]
    flags += ["-march=native", "-DAD_MIN_SHARED_WORK=0"]
    sources = [HERE / "interleaved_pool.cpp" if source.name == "pool.cpp" else source for source in SOURCES]
    done = run_cleanly(build([*compiler, *flags], sources, tmp_path), encoded_cases())
    assert_same_bits(done.stdout)
    assert int(re.search(rb"shared jobs: (\d+)", done.stderr)[1]) > len(CASES) / 2


def test_the_thread_pool(compiler, tmp_path):
    run_cleanly(build(compiler, [HERE / "pool_stress.cpp", KERNELS / "pool.cpp"], tmp_path))
