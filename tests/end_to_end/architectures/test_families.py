"""The main architectures, with trees and with a head. A fallback would warn, and warnings are errors here."""

import pytest
import torch

from autodeploy import LLM, SamplingParams, UnsupportedModelError
from autodeploy.train import Eagle3TargetModel
from tests.end_to_end.architectures import sweep
from tests.end_to_end.architectures.tiny import tiny_of
from tests.end_to_end.architectures.trial import PROMPTS, TREE, assert_equals_transformers, assert_speculation_is_exact
from tests.factories.drafters.heads.made import FAVOURED, favour
from tests.models import outcome, solo
from tests.tiers import usually_without

FAMILIES = [
    *("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "phi", "gpt2", "gpt_neox", "opt", "olmo2"),
    *("granite", "starcoder2", "smollm3", "cohere", "falcon", "gptj", "mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3"),
    *("phimoe", "qwen2_moe", "llama4_text"),
    *("qwen3_5_text", "qwen3_next", "kimi_linear", "lfm2", "nemotron_h", "granitemoehybrid", "falcon_h1", "mamba2"),
    *("jamba", "zamba2", "deepseek_v32", "qwen4_text"),
]
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
OVERRIDES = {
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16},
    "qwen2_moe": {
        "use_sliding_window": True,
        "sliding_window": 17,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "phimoe": {"sliding_window": 17},
    "gemma2": {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 3.0},
}
LAYERS = [0, 1, 3]
ALIKE = ["qwen2", "granite", "starcoder2", "smollm3", "cohere", "opt", "olmo2", "gptj", "phimoe", "qwen3_moe"]
ALIKE += ["qwen3_next", "lfm2", "granitemoehybrid", "falcon_h1", "zamba2", "qwen4_text", "deepseek_v32", "kimi_linear"]


@pytest.mark.parametrize("model_type", usually_without(ALIKE, FAMILIES))
def test_a_family(model_type, tmp_path, heads):
    model = tiny_of(model_type, tie_word_embeddings=False, **OVERRIDES.get(model_type, {}))
    model.save_pretrained(tmp_path / "wide")
    assert_equals_transformers(tmp_path / "wide", model)
    assert_speculation_is_exact(tmp_path / "wide")

    if model_type == "qwen4_text":
        head = {"model": heads["eagle3"], "eagle3_layers_to_capture": LAYERS}
        with pytest.raises(UnsupportedModelError, match="several residual streams"):
            LLM(tmp_path / "wide", speculative_config=head)
        return

    output = model.get_output_embeddings()
    output.weight.data = favour(output.weight.data, FAVOURED)
    model.save_pretrained(narrow := tmp_path / "narrow")
    llm = LLM(
        narrow,
        speculative_config={"model": heads["eagle3"], "eagle3_layers_to_capture": LAYERS, "max_draft_len": 2, **TREE},
    )
    sampled = {"max_tokens": 24, "logprobs": 2, "temperature": 1.0, "seed": 1, "ignore_eos": True}
    results = llm.generate(PROMPTS, SamplingParams(**sampled))
    assert list(map(outcome, results)) == solo(llm, PROMPTS, SamplingParams(**sampled, speculate=False))
    assert sum(result.metrics.accepted for result in results) > 5

    ids, states = torch.tensor(PROMPTS[:1]), []
    for backend in ("engine", "hf"):
        target = Eagle3TargetModel.from_pretrained(narrow, backend=backend)
        target.set_aux_hidden_states_layers(LAYERS)
        states.append(target.generate_eagle3_data(ids, ids * 0 + 1, ids).hidden_states)
    torch.testing.assert_close(*states, atol=1e-4 * float(states[1].std()), rtol=1e-4)


def test_the_sweep_tells_its_verdicts_apart(monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_CACHE", "")  # The sweep sets it.
    assert sweep.attempt("mistral")[1] == sweep.WORKS
    assert sweep.attempt("rwkv")[1] == sweep.REFUSED
    monkeypatch.setattr(
        "autodeploy.factories.target.implementations._Mask.__init__", lambda *_, **__: None
    )  # No windows.
    assert sweep.attempt("mistral")[1] == sweep.WRONG
