"""Building the CUDA ops, and what only a GPU can show. `test_acceptance.py` checks their results."""

import pytest
import torch

from autodeploy.kernels import ops
from autodeploy.kernels.cuda import build, launch
from tests.kernels.cases import CASES, results
from tests.kernels.trees import SAMPLE, in_order, random_problem, sglang_example

needs_nvcc = pytest.mark.skipif(build.find_nvcc() is None, reason="needs nvcc")
ONE_CASE_EACH = {op._opname: (op, args) for op, args in CASES.values() if op in ops.CUDA_FAKES}


def on_gpu(args):
    return [arg.cuda() if isinstance(arg, torch.Tensor) else arg for arg in args]


@needs_nvcc
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_it_compiles_once_and_loads(architecture, monkeypatch):
    path = build.library_for(architecture)
    assert architecture.encode() in path.read_bytes()
    monkeypatch.setattr(build, "find_nvcc", lambda: None)
    assert build.library_for(architecture) == path
    named = sglang_example() | {"threshold_acc": 2.0}  # Refused on the host, before any launch.
    with pytest.raises(ValueError, match="threshold_acc must lie"):
        launch.Library(path).run(SAMPLE, ops.CUDA_FAKES[SAMPLE], in_order(SAMPLE, named), 0, wait=True)


@needs_nvcc
def test_a_damaged_library_is_rebuilt(tmp_path, monkeypatch):
    whole = build.library_for("sm_80")
    (tmp_path / whole.name).write_bytes(whole.read_bytes()[:1000])
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path))
    assert build.library_for("sm_80").stat().st_size == whole.stat().st_size


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path))
    monkeypatch.setattr(build, "find_nvcc", lambda: None)
    with pytest.raises(FileNotFoundError, match="found no nvcc"):
        build.library_for("sm_90")


def test_the_ops_are_registered_for_cuda():
    assert set(ONE_CASE_EACH) == {"build_tree", "commit_path", "verify_tree_greedy", SAMPLE._opname}
    assert all(op.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA) for op in ops.CUDA_FAKES)


@pytest.mark.parametrize("name", ONE_CASE_EACH)
def test_capture_in_a_cuda_graph(gpu, name):
    op, args = ONE_CASE_EACH[name]
    op(*on_gpu(args))  # Compiles.
    blank = [torch.zeros_like(arg) if isinstance(arg, torch.Tensor) else arg for arg in on_gpu(args)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        returned = op(*blank) or ()
    for static, arg in zip(blank, args, strict=True):
        if isinstance(arg, torch.Tensor):
            static.copy_(arg)
    graph.replay()
    changed = [arg for arg, spec in zip(blank, op._schema.arguments, strict=True) if spec.is_write]
    torch.testing.assert_close([x.cpu() for x in (*returned, *changed)], results(op, op, args), atol=0, rtol=0)


def test_it_runs_on_the_current_stream(gpu):
    args = in_order(SAMPLE, random_problem(5))
    moved, at = on_gpu(args), [spec.name for spec in SAMPLE._schema.arguments].index("target_probs")
    SAMPLE(*on_gpu(args))  # Compiles.
    real, moved[at] = moved[at], torch.zeros_like(moved[at])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # On another stream, the op would read its input before this copy.
        moved[at].copy_(real)
        SAMPLE(*moved)
    assert torch.equal(moved[0].cpu(), results(SAMPLE, SAMPLE, args)[0])


def test_tensors_on_two_devices_are_refused(gpu):
    args = in_order(SAMPLE, sglang_example())
    with pytest.raises(ValueError, match="candidates"):
        SAMPLE(*on_gpu(args[:3]), args[3], *on_gpu(args[4:]))


@pytest.mark.parametrize(("selected", "cells"), [([0, 2, 5], 28), ([0, 1, 2], 27)])
def test_a_captured_call_on_malformed_data_writes_nothing(gpu, selected, cells):
    inputs = on_gpu([torch.tensor([[-1, 0, 1]]), torch.tensor([selected]), torch.tensor([3])])
    outputs = on_gpu([torch.ones(cells, dtype=torch.bool), *torch.ones(4, 1, 4, dtype=torch.int64)])
    ops.build_tree(torch.tensor([[-1]]).cuda())  # Compiles.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ops.build_tree_kernel_efficient(*inputs, *outputs, 2, 2, 4)
    graph.replay()
    assert all((output == 1).all() for output in outputs)
