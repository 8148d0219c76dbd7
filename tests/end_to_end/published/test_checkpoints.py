"""Popular checkpoints, shrunk and in their published layouts, give transformers' numbers, and their MTP heads draft."""

import dataclasses

import pytest
import torch

from autodeploy import LLM, SamplingParams, UnsupportedModelError
from autodeploy.factories.target.models import open_model
from autodeploy.kernels.quantized_tensor import as_plain
from autodeploy.kernels.weight_format import WeightFormat
from tests.end_to_end.architectures.trial import PROMPTS, TREE
from tests.end_to_end.published import configs
from tests.end_to_end.published.checkpoints import CHECKPOINTS, PARTS, Published
from tests.end_to_end.published.made import save_published
from tests.factories.checkpoint.quantized.checks import formats_in
from tests.factories.drafters.methods.mtp.following import assert_drafts_follow
from tests.factories.drafters.methods.mtp.test_drafts import with_head
from tests.models import eager_logits, edit_config, engine_logprobs, outcome, random_prompts, solo
from tests.tiers import usually_without

USUAL = [
    "nvidia/Llama-3.1-70B-Instruct-FP8",
    "meta-llama/Llama-4-Maverick-17B-128E-Instruct-FP8",
    "Qwen/Qwen3.5-122B-A10B",
    "nvidia/Qwen3.6-27B-NVFP4",
    "deepseek-ai/DeepSeek-R1",
    "moonshotai/Kimi-K2.5",
    "zai-org/GLM-4.5V",
    "zai-org/GLM-5-FP8",
    "unsloth/gemma-3-27b-it-bnb-4bit",
    "nvidia/Gemma-4-26B-A4B-NVFP4",
    "microsoft/Phi-4-mini-instruct",
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
]
TRACED = SamplingParams(max_tokens=12, trace=True, logprobs=1, ignore_eos=True, detokenize=False)


def assert_reads_every_weight(folder, model):
    """To the bit, which logprobs cannot show where activations are rounded."""
    weights = open_model(folder).weights
    for name, expected in model.state_dict().items():
        if name not in model.all_tied_weights_keys:
            assert torch.equal(as_plain(weights.read(name)).to(expected.dtype), expected), name


def logprobs_and_transformers(llm, model):
    """One text ends within the shrunk original lengths of RoPE, and one starts beyond them."""
    actual, expected = [], []
    for length in (6, 40):
        [prompt] = random_prompts(1, length, length)
        ids, logprobs = engine_logprobs(llm, prompt, 8)
        actual.append(logprobs)
        expected.append(eager_logits(model, prompt, ids).log_softmax(1))
    return torch.cat(actual), torch.cat(expected)


def exact_results(llm):
    results = llm.generate(PROMPTS[:2], TRACED)
    assert list(map(outcome, results)) == solo(llm, PROMPTS[:2], dataclasses.replace(TRACED, speculate=False))
    return results


@pytest.mark.parametrize("name", usually_without(CHECKPOINTS.keys() - USUAL, CHECKPOINTS))
def test_a_checkpoint(name, tmp_path):
    published = CHECKPOINTS[name]
    model, head = save_published(tmp_path, published)
    assert_reads_every_weight(tmp_path, model)
    with with_head(tmp_path, **TREE) if head else LLM(tmp_path, dtype="float32", max_num_tokens=24) as llm:
        formats = list(map(WeightFormat.of, formats_in(llm)))
        assert any(form.is_quantized for form in formats) == bool(published.quantised)
        rounds_activations = any(form.has_integer_products for form in formats)
        actual, expected = logprobs_and_transformers(llm, model)
        if rounds_activations:  # That moves a row by up to 3% of its spread, or sends its token to another expert.
            assert ((actual - expected).std(1) / expected.std(1)).median() < 0.04
        else:
            torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
        if head:
            assert_drafts_follow(exact_results(llm), head.logits_after, share_astray=0.15 * rounds_activations)


@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name, published in CHECKPOINTS.items() if published.head])
def test_under_default_settings_auto_takes_the_head(name, tmp_path):
    """The KV cache then has 16 bits, and a head in floats is rounded to int8."""
    save_published(tmp_path, CHECKPOINTS[name])
    with LLM(tmp_path, speculative_config="auto") as llm:
        assert "draft" in llm.graphs
        assert sum(result.metrics.accepted for result in exact_results(llm)) > 0


def test_kimi_k2_brings_its_own_code_and_runs_on_deepseeks_when_asked(tmp_path):
    as_deepseek = {"model_type": "deepseek_v3"}
    model, _ = save_published(tmp_path, Published(configs.KIMI_K2 | as_deepseek, PARTS))
    edit_config(tmp_path, model_type="kimi_k2")
    with pytest.raises(UnsupportedModelError, match="it brings its own code"):
        LLM(tmp_path)
    with LLM(tmp_path, dtype="float32", hf_overrides=as_deepseek) as llm:
        torch.testing.assert_close(*logprobs_and_transformers(llm, model), atol=2e-4, rtol=0)
