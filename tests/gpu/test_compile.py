"""The Triton kernels, compiled ahead of time, and what can be read from the result."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.tiers import thorough
from tests.train.runs import ROOT

LEAST_SHARED_MEMORY = 99 * 1024  # For a block, on the smallest GPUs from sm_80 on.


@pytest.fixture(scope="module", params=[thorough(80), 90])
def variants(request):
    command = [sys.executable, "-m", "tests.gpu.compile_ahead", str(request.param)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


def of_the_large_model(variants, kernel):
    return [own for own in variants if (own["kernel"], own["source"]) == (kernel, "8B")]


def test_every_kernel_compiles_and_fits(variants):
    sources = {file.stem: file.read_text() for file in (ROOT / "kernels/triton").glob("*.py")}
    declared = {
        f"{stem}.{name}" for stem, text in sources.items() for name in re.findall(r"@\w*kernel.*\ndef (\w+)", text)
    }
    assert {own["kernel"] for own in variants} == declared
    assert max(own["shared"] for own in variants) <= LEAST_SHARED_MEMORY


def test_no_atomic_touches_a_float(variants):
    assert {atomic.rpartition(".")[2] for own in variants for atomic in own["atomics"]} == {"u32", "b32"}


def test_few_and_many_rows_use_the_same_instruction_in_the_same_order(variants):
    products = [own for own in of_the_large_model(variants, "matmul._linear") if own["weights"] == "torch.bfloat16"]
    assert {own["rows"] for own in products} == {16, 128}
    assert len({(re.sub(r"n\d+k", "k", *own["products"]), str(own["operands"])) for own in products}) == 1


def test_weights_keys_and_values_are_fetched_ahead(variants):
    for own in of_the_large_model(variants, "matmul._linear"):
        weights = "64x8x!tt.ptr<i32" if own["weights"] == "torch.int8" else "64x64x"  # Codes come 32 inputs at a time.
        assert any(tile.startswith(weights) for tile in own["prefetched"])
    [attention] = of_the_large_model(variants, "attention._attend_far")
    assert {"128x64x!tt.ptr<bf16", "64x128x!tt.ptr<bf16"} <= set(attention["prefetched"])


def test_a_commit_runs_the_binary_that_verified(variants):
    """The first case to launch a variant is a pass, and so a commit that needed one of its own would show."""
    sources = [own["source"] for own in variants if own["kernel"] == "recurrence._recur"]
    assert len(sources) == 4 and all(source.startswith("cached_recurrence") for source in sources)
