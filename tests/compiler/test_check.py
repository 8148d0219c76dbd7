"""The check that ends compilation fails for each kind of fault, however the weights are rounded."""

import numpy as np
import pytest
import torch

from autodeploy import LLM, UnsupportedModelError
from autodeploy.compiler import probe
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.kernels import ops
from autodeploy.transforms.ir.graph import arguments, calls
from autodeploy.transforms.step import splice
from tests.models import save_tiny
from tests.tiers import usually_without

SETTINGS = {
    "default": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "bfloat16": {"dtype": "bfloat16"},
}


@pytest.fixture(scope="module", params=usually_without(["qwen3_moe"], ["llama", "qwen3_moe"]))
def model(request, tmp_path_factory):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    return save_tiny(tmp_path_factory.mktemp("model"), request.param, **experts if "moe" in request.param else {})


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def attention_a_little_too_sharp(module, context):
    for node in calls(module, ops.attention):
        node.update_arg(4, 1.2 * arguments(node)[4])
    return 1


@pytest.mark.parametrize("setting", usually_without(["int8", "bfloat16"], SETTINGS))
def test_a_small_fault_does_not_pass_for_rounding(model, setting, cache):
    fault = {"run": attention_a_little_too_sharp, "before": "decompose"}
    with pytest.raises(UnsupportedModelError, match=r"would be wrong.* by (\d|1\d|2[0-4])\.\d\d%"):
        LLM(model, transforms={"fault": fault}, **SETTINGS[setting])
    assert not cache.exists()
    LLM(model, **SETTINGS[setting])
    assert any(cache.iterdir())


def test_a_commit_that_moves_nothing(model, monkeypatch, cache):
    monkeypatch.setattr(splice, "_commit", lambda *_: None)
    with pytest.raises(UnsupportedModelError, match="after a tree's commit"):
        LLM(model, quantization="int8")
    assert not cache.exists()


@pytest.mark.parametrize(
    ("spoil", "stage"),
    [
        (lambda inputs: np.copyto(inputs.parents, np.arange(inputs.parents.shape[1]) - 1), "in a draft tree"),
        (lambda inputs: np.copyto(inputs.logit_rows, np.arange(len(inputs.logit_rows))), "in prefill"),
    ],
    ids=["a tree taken for a chain", "other rows of logits"],
)
def test_a_step_that_misreads_its_inputs(model, monkeypatch, spoil, stage):
    def build(*args, real=probe.InputBuilder.build):
        spoil(inputs := real(*args))
        return inputs

    monkeypatch.setattr(probe.InputBuilder, "build", build)
    with pytest.raises(UnsupportedModelError, match=stage):
        LLM(model)


def test_a_reference_without_a_finite_logit_vouches_for_nothing(model, monkeypatch):
    real = CausalLMFactory.eager_logits
    monkeypatch.setattr(CausalLMFactory, "eager_logits", lambda *args: real(*args) * torch.nan)
    with pytest.raises(UnsupportedModelError, match="would be wrong"):
        LLM(model)


def test_each_type_of_kv_cache_is_checked(model, monkeypatch):
    used = []

    def kv_cache_specs(module, context, real=probe.cache_specs):
        used.append(context.cache_format.dtype)
        return real(module, context)

    monkeypatch.setattr(probe, "cache_specs", kv_cache_specs)
    for dtype in ("auto", "bfloat16", "float16"):
        LLM(model, kv_cache_dtype=dtype)
    assert used == [torch.float16, torch.bfloat16]
