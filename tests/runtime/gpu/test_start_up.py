"""What an engine does before its first request on an emulated GPU: checking, tuning, measuring and capturing."""

import inspect

import pytest
import torch

from autodeploy import LLM, SamplingParams
from autodeploy.compat.options import engine_config
from autodeploy.compiler import placement
from autodeploy.compiler.graphs import Graphs
from autodeploy.core.step_inputs import Axis
from autodeploy.kernels import ops, table
from autodeploy.kernels.triton import launch
from autodeploy.runtime.gpu import self_check
from autodeploy.runtime.gpu.blank_steps import digest_of
from autodeploy.runtime.gpu.buckets import Buckets
from tests.models import engine_of, save_tiny, solo
from tests.runtime.gpu.emulation import EmulatedDevice, emulated
from tests.runtime.gpu.engine_checks import CHAIN, on_gpu
from tests.tiers import thorough

CHECK_KERNELS = placement._check_kernels
UNCHECKED = {"transforms": {"check": False}}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1, num_key_value_heads=1)


@pytest.fixture
def card():
    with emulated():
        yield EmulatedDevice(0)


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path))


def spoil(patch, op, is_spoilt):
    """Changes the lowest bit of a kernel's results, in the calls that `is_spoilt` picks."""
    [kernel] = table.KERNELS[table.GPU][op]

    def spoilt(*args, **options):
        result = kernel.run(*args, **options)
        if is_spoilt(*args, **options):
            (result if isinstance(result, torch.Tensor) else result[0]).view(torch.int16)[..., 0] ^= 1
        return result

    patch.setitem(table.KERNELS[table.GPU], op, [kernel._replace(run=spoilt)])


def test_the_first_start_checks_the_kernels_and_no_later_one(card, cold_cache, monkeypatch):
    self_check.check_invariance(card, torch.bfloat16)
    monkeypatch.setitem(table.KERNELS[table.GPU], ops.packed_linear, [])
    self_check.check_invariance(card, torch.bfloat16)
    monkeypatch.setattr(card, "identity", lambda: ["another GPU"])
    with pytest.raises(ValueError, match=r"another GPU.*packed_linear failed to run"):
        self_check.check_invariance(card, torch.bfloat16)


FAULTS = {
    "rms_norm differs for a row alone": (ops.rms_norm, lambda x, *_, **__: len(x) == 1),
    "process_logits differs for the CPU's": (ops.process_logits, lambda *_: True),
    "build_tree differs for the CPU's": (ops.build_tree, lambda *_: True),
    "add_lora differs for a few rows alone": (ops.add_lora, lambda y, *_: len(y) == 3),
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_case_sees_one_wrong_bit(card, cold_cache, monkeypatch, message):
    op, is_spoilt = FAULTS[message]
    spoil(monkeypatch, op, is_spoilt)
    by_op = self_check._Cases.by_op
    monkeypatch.setattr(self_check._Cases, "by_op", lambda cases: {op._opname: by_op(cases)[op._opname]})
    with pytest.raises(ValueError, match=message):
        self_check.check_invariance(card, torch.bfloat16, has_adapters=True)


def test_a_gpu_that_fails_is_refused_before_loading_and_stays_refused(card, cold_cache, target, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(placement, "_check_kernels", CHECK_KERNELS)
        patch.delattr(Graphs, "__init__")
        for is_spoilt in (True, False):
            with monkeypatch.context() as kernels:
                spoil(kernels, ops.packed_linear, lambda x, *_, is_spoilt=is_spoilt, **__: is_spoilt and len(x) == 1)
                with pytest.raises(ValueError, match=r"packed_linear differs for a row alone.*device='cpu'"):
                    on_gpu(target)


def record_variants(patch):
    """What Triton would compile apart, but for alignment."""
    variants, start = set(), launch.start

    def kind(value, annotation):
        if isinstance(value, torch.Tensor):
            return str(value.dtype)
        return "number" if value is not None and annotation in (launch.Value, launch.Count, launch.Real) else str(value)

    def record(function, grid, args, options):
        pairs = zip(args, inspect.signature(function.fn).parameters.values(), strict=False)
        variants.add(
            (function.fn.__name__, *(kind(arg, parameter.annotation) for arg, parameter in pairs), str(options))
        )
        start(function, grid, args, options)

    patch.setattr(launch, "start", record)
    return variants


@pytest.mark.parametrize("has_drafter", [False, thorough(True)])
def test_common_steps_are_captured_and_no_kernel_is_left_to_compile(card, target, monkeypatch, has_drafter):
    monkeypatch.setattr(placement.OnGpu, "warms_up", True)
    monkeypatch.setattr(placement.OnGpu, "_check_attention", lambda *_: None)
    monkeypatch.setattr(placement.OnGpu, "_check_steps", lambda *_: None)
    variants = record_variants(monkeypatch)
    drafting = {"model": target, "quantization": None, **CHAIN} if has_drafter else None
    llm = on_gpu(target, drafting, max_num_tokens=6 if has_drafter else 2, max_batch_size=2, **UNCHECKED)
    at_start, runner = set(variants), engine_of(llm).runner
    common = [SamplingParams(max_tokens=4), SamplingParams(max_tokens=2, temperature=1, top_p=0.9, seed=0)]
    expected = solo(LLM(target, dtype="float32"), [[1, 2], [3]], common)
    assert solo(llm, [[1, 2], [3]], common) == expected
    assert runner.num_captures == 0
    rare = SamplingParams(max_tokens=2, logprobs=3, repetition_penalty=1.2, temperature=1, ratio_test=has_drafter)
    llm.generate([[4], [5]], rare)
    assert runner.num_captures > 0 and variants == at_start


def test_only_prompt_logprobs_need_logits_for_every_row_of_a_large_step(target):
    def logit_rows(**options):
        limits = placement.step_limits(engine_config(target, {"max_num_tokens": 8192, **options}), None, 4096)
        step = Buckets(8192, 8).blank(limits.largest(8192), ["pages"])
        assert limits.largest(8192)[Axis.PAGES] == 128
        return len(step.nodes), len(step.prompt_tokens)

    assert logit_rows() == (64, 8192)
    assert logit_rows(speculative_config={"method": "ngram", "max_draft_len": 3, "max_total_draft_tokens": 3})[0] == 256


def test_steps_that_differ_only_in_a_constant_of_a_region_share_no_verdict(card, target):
    def digest(epsilon):
        with on_gpu(target, hf_overrides={"rms_norm_eps": epsilon}, **UNCHECKED) as llm:
            return digest_of([llm.graphs["step"]])

    assert digest(1e-5) == digest(1e-5) != digest(1e-6)
