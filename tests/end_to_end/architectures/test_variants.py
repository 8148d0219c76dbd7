import pytest
import torch
from transformers.models.llama import modeling_llama

from autodeploy import LLM, AutodeployWarning, SamplingParams, UnsupportedModelError
from autodeploy.kernels import ops
from tests.models import (
    assert_matches_transformers,
    outcome,
    random_prompts,
    save_tiny,
    solo,
    speculative,
    tiny_model,
)

LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "llama-tied-biased": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama3-rope": ("llama", {"rope_parameters": {**LLAMA3, **SCALED}}),
    "yarn-rope": ("llama", {"rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "dynamic-rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
    "llama-mish": ("llama", {"hidden_act": "mish"}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "gpt2-layer-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "granite": ("granite", {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.25}),
}


def check(folder, model_type, overrides, **options):
    model = tiny_model(model_type, **overrides)
    model.save_pretrained(folder)
    assert_matches_transformers(LLM(folder, dtype="float32", **options), model)
    prompts, params = random_prompts(5), SamplingParams(max_tokens=16, logprobs=2)
    results = speculative(folder, folder, max_num_tokens=19, **options).generate(prompts, params)
    assert list(map(outcome, results)) == solo(LLM(folder, **options), prompts, params)
    assert sum(result.metrics.accepted for result in results) > 20


@pytest.mark.parametrize("name", VARIANTS)
def test_on_native_kernels(name, tmp_path):
    check(tmp_path, *VARIANTS[name])  # A fallback would warn, and warnings are errors here.


@pytest.mark.parametrize(
    ("model_type", "overrides"), [("cohere", {"logit_scale": 0.5}), ("mixtral", {"num_local_experts": 4})]
)
def test_with_ops_left_to_aten(model_type, overrides, tmp_path):
    with pytest.warns(AutodeployWarning, match="no native kernel"):
        check(tmp_path, model_type, overrides, transforms={"decompose": False})


@pytest.mark.parametrize(
    ("model_type", "overrides", "reason"),
    [
        ("bloom", {}, "outside transformers' interface"),
        ("minimax", {"head_dim": 16, "num_local_experts": 2}, "uses cache of its own"),
        ("bert", {}, "not causal"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused(model_type, overrides, reason, tmp_path):
    save_tiny(tmp_path, model_type, **overrides)
    for _ in range(2):  # The second time, the graph may come from the cache.
        with pytest.raises(UnsupportedModelError, match=reason):
            LLM(tmp_path)


def test_a_model_that_counts_its_own_tokens_is_given_their_positions(tmp_path, monkeypatch):
    real = modeling_llama.LlamaModel.forward
    monkeypatch.setattr(
        modeling_llama.LlamaModel, "forward", lambda self, position_ids=None, **rest: real(self, **rest)
    )
    check(tmp_path, "llama", {"intermediate_size": 24})


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_model_that_ignores_its_positions_is_refused(quantization, tmp_path, monkeypatch):
    real = modeling_llama.LlamaModel.forward

    def forward(self, input_ids, position_ids=None, **rest):
        return real(self, input_ids, position_ids=torch.ones_like(input_ids).cumsum(1) - 1, **rest)

    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", forward)
    with pytest.raises(UnsupportedModelError, match="would be wrong"):
        LLM(save_tiny(tmp_path, intermediate_size=32), quantization=quantization)


def test_the_report_and_graphs_show_what_was_done(tiny, tiny_draft):
    llm = speculative(tiny, tiny_draft, 3)
    matches = {entry.name: entry.matches for entry in llm.report if entry.graph == "target"}
    per_layer = {
        "recognise_attention": 1,
        "recognise_rope": 2,
        "fuse_qkv": 1,
        "fuse_gate_up": 1,
        "fuse_residual_norm": 2,
    }
    assert {name: matches[name] / 4 for name in per_layer} == per_layer
    assert all(entry.seconds > 0 for entry in llm.report)
    assert set(llm.graphs) == {"target", "draft", "step"}
    assert all(isinstance(graph, torch.fx.GraphModule) for graph in llm.graphs.values())
    targets = [node.target for node in llm.graphs["step"].graph.nodes]
    assert (targets.count(ops.paged_attention), targets.count(ops.verify_tree_greedy)) == (4 + 3 * 4, 1)
    assert {buffer.dtype for buffer in llm.graphs["draft"].buffers() if buffer.ndim == 3} == {torch.int8}
    assert {buffer.dtype for buffer in llm.graphs["target"].buffers() if buffer.ndim == 3} == {torch.float32}
