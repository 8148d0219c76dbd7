"""GGUF files of models with recurrent or convolutional layers, which llama.cpp's own converter wrote."""

import dataclasses
import json

import gguf
import numpy as np
import pytest
import torch
import transformers

from autodeploy import LLM, CheckpointError, SamplingParams, UnsupportedModelError
from autodeploy.factories.checkpoint.gguf.blocks import BLOCK_TYPES
from autodeploy.factories.checkpoint.gguf.checkpoint import GgufCheckpoint
from autodeploy.factories.drafters.methods.mtp.head import MtpHead
from autodeploy.factories.target.models import open_model
from autodeploy.kernels.quantized_tensor import QuantizedTensor
from tests.factories.checkpoint.gguf.edits import rewritten
from tests.factories.checkpoint.quantized import checks
from tests.factories.checkpoint.quantized.originals import DATA, HYBRID_MODELS, gguf_original, stored_tensors
from tests.models import outcome, random_prompts, solo
from tests.tiers import usually_without

FOLDER = DATA / "gguf"
Q8_0 = gguf.GGMLQuantizationType.Q8_0
LONE_FILES = [name for name in HYBRID_MODELS if name != "falcon-h1-tied"]
PROMPTS = random_prompts(2, 20, 20)
# The stop tokens are checked apart, and the logits show that the others change nothing.
UNCOMPARED = {"dtype", "bos_token_id", "eos_token_id"}
UNCOMPARED_IN = {
    "lfm2": {"intermediate_size", "block_multiple_of", "block_auto_adjust_ff_dim"},  # The file has the adjusted size.
    "nemotron-h-moe": {"intermediate_size"},  # It has no MLP layer.
    "granite-4-attention": {"mamba_conv_bias"},  # It has no Mamba layer.
}


def rounded(rows):
    return torch.tensor(gguf.dequantize(gguf.quantize(rows.contiguous().numpy(), Q8_0), Q8_0))


def round_as_in_the_file(key, parameter, weight, config):
    if key.endswith("kv_b_proj.weight"):
        by_head = parameter.unflatten(0, (config.num_attention_heads, -1))
        keys, values = by_head.split([config.qk_nope_head_dim, config.v_head_dim], 1)
        keys.copy_(rounded(keys.mT).mT)
        values.copy_(rounded(values))
    elif isinstance(weight, QuantizedTensor):
        order = next(iter(weight.matrices.values())).input_order
        columns = slice(None) if order is None else order
        parameter[..., columns] = rounded(parameter[..., columns])


def falcon_multiplier(key, config):
    """What the converter folds into a weight of Falcon-H1."""
    states = config.mamba_n_groups * config.mamba_d_state
    rows = torch.tensor([config.mamba_d_ssm, config.mamba_d_ssm, states, states, config.mamba_n_heads])
    multipliers = {
        "embed_tokens": config.embedding_multiplier,
        "lm_head": config.lm_head_multiplier,
        "q_proj": config.attention_in_multiplier,
        "k_proj": config.attention_in_multiplier * config.key_multiplier,
        "v_proj": config.attention_in_multiplier,
        "o_proj": config.attention_out_multiplier,
        "in_proj": config.ssm_in_multiplier * torch.tensor(config.ssm_multipliers).repeat_interleave(rows)[:, None],
        "out_proj": config.ssm_out_multiplier,
        "gate_proj": config.mlp_multipliers[0],
        "down_proj": config.mlp_multipliers[1],
    }
    return multipliers.get(key.split(".")[-2], 1)


def stored_decay_rates(target):
    names = [name for name in target.checkpoint.all_keys() if name.endswith(".ssm_a")]
    return torch.cat([target.checkpoint.read(name).flatten() for name in names])


def assert_same_weights(target, model):
    """Also rounds the model's weights as the file has."""
    config = model.config
    for key, parameter in stored_tensors(model).items():
        weight = target.weights.read(key)
        round_as_in_the_file(key, parameter, weight, config)
        if key.endswith("A_log"):
            # The file has float32 exponentials, whose last bit depends on the processor that wrote it.
            assert torch.equal(weight.bfloat16().float(), parameter), key
            assert torch.isin(-weight.double().exp().float(), stored_decay_rates(target)).all(), key
        else:
            multiplier = falcon_multiplier(key, config) if config.model_type == "falcon_h1" else 1
            assert torch.equal(weight, parameter * multiplier), key


def logits_with_the_files_config(target):
    model = target.auto_class.from_config(target.build_model().config, dtype=torch.float32).eval().requires_grad_(False)
    for key, parameter in stored_tensors(model).items():
        parameter.copy_(target.weights.read(key).to(torch.float32, copy=True))
    return model(torch.tensor(PROMPTS), use_cache=False).logits


def assert_same_logits(target, model):
    expected = model(torch.tensor(PROMPTS), use_cache=False).logits
    torch.testing.assert_close(logits_with_the_files_config(target), expected, atol=1e-4, rtol=0)


def in_float32(fields):
    return json.loads(json.dumps(fields), parse_float=np.float32)


@pytest.mark.parametrize("name", LONE_FILES)
def test_a_file_gives_the_original_models_weights_config_and_tokenizer(name):
    target, model = open_model(FOLDER / f"{name}.gguf"), gguf_original(name)
    assert_same_weights(target, model)
    assert_same_logits(target, model)

    fields = transformers.AutoConfig.for_model(model.config.model_type).to_dict().keys()
    fields -= UNCOMPARED | UNCOMPARED_IN.get(name, set())
    if name == "falcon-h1":
        fields = {field for field in fields if "multiplier" not in field}
    found, expected = (in_float32(built.config.to_dict()) for built in (target.build_model(), model))
    assert {field: found[field] for field in fields} == {field: expected[field] for field in fields}

    tokenizer = target.load_tokenizer()
    for text, ids in json.loads((FOLDER / "token_ids.json").read_text())[name].items():
        assert tokenizer.encode(text) == ids
    assert target.stop_ids(tokenizer) == ({0, 2, 3} if HYBRID_MODELS[name][1] else {2})


@pytest.mark.parametrize("name", HYBRID_MODELS)
def test_the_original_config_serves_too(name, tmp_path):
    model = gguf_original(name)
    model.config.save_pretrained(tmp_path)
    target = open_model(FOLDER / f"{name}.gguf", hf_config_path=tmp_path)
    assert_same_weights(target, model)
    assert_same_logits(target, model)


def test_a_vision_models_config_may_tie_the_embeddings_outside_its_text_config(tmp_path):
    model = gguf_original("qwen35")
    text_config = {field: value for field, value in model.config.to_dict().items() if field != "tie_word_embeddings"}
    config = {"model_type": "qwen3_5", "tie_word_embeddings": True, "text_config": text_config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    target = open_model(FOLDER / "qwen35.gguf", hf_config_path=tmp_path)
    assert_same_weights(target, model)
    assert_same_logits(target, model)


@pytest.mark.parametrize("name", LONE_FILES)
def test_quantised_matrices_keep_their_codes(name):
    target = open_model(FOLDER / f"{name}.gguf")
    quantised = [key for key in stored_tensors(target.build_model()) if target.weights.format(key).is_quantized]
    widened = [key for key in quantised if not isinstance(target.weights.read(key), QuantizedTensor)]
    assert quantised
    assert widened == (["model.layers.1.self_attn.kv_b_proj.weight"] if name == "kimi-linear" else [])


@pytest.mark.parametrize("name", usually_without(set(LONE_FILES) - {"qwen35"}, LONE_FILES))
def test_a_lone_file_runs_on_its_codes_as_target_and_as_drafter(name, caplog):
    file = FOLDER / f"{name}.gguf"
    model = gguf_original(name)
    assert_same_weights(open_model(file), model)
    with LLM(file, speculative_config={"model": file, "max_draft_len": 3}) as llm:
        assert str(BLOCK_TYPES["Q8_0"].format) in checks.formats_in(llm)
        checks.assert_close_to_transformers(llm, model)
        checks.assert_speculation_is_exact(llm)
    assert ("not used row by row" in caplog.text) == (name == "kimi-linear")


def test_inputs_can_be_reordered_twice():
    weight = GgufCheckpoint(FOLDER / "qwen35.gguf").read("blk.0.ssm_out.weight")
    first, second = (torch.randperm(96, generator=torch.Generator().manual_seed(seed)) for seed in range(2))
    both = torch.cat([weight.with_inputs(first).with_inputs(second), weight])
    assert torch.equal(both.dequantize(), torch.cat([weight.dequantize()[:, first][:, second], weight.dequantize()]))


@pytest.mark.parametrize("name", usually_without(["qwen3-next"], ["qwen35", "qwen35-moe-fused", "qwen3-next"]))
def test_an_mtp_head_is_read_as_it_was_converted(name):
    """Its layer is a copy of the model's last, and its other weights are ones."""
    target = open_model(FOLDER / f"{name}.gguf")
    head = MtpHead(target, target)
    names = head.remapping().names
    assert "blk.2.nextn.eh_proj.weight" in names and None not in names.values()
    assert all(target.remapping().names[key] is None for key in names)
    for stored_name in set(names.values()):
        weight = head.weights.read(stored_name)
        if within := stored_name.partition(".mtp_block.")[2]:
            assert torch.equal(weight, target.weights.read(f"model.layers.1.{within}")), stored_name
        else:
            ones = torch.ones(weight.shape)
            assert torch.equal(weight, rounded(ones) if weight.ndim == 2 else ones), stored_name


def test_auto_drafts_with_a_files_mtp_head():
    params = SamplingParams(max_tokens=12, logprobs=1, logit_bias={40: 100})
    with LLM(FOLDER / "qwen35.gguf", speculative_config="auto") as llm:
        assert "draft" in llm.graphs
    with LLM(FOLDER / "qwen35.gguf", speculative_config={"method": "mtp", "max_draft_len": 2}) as llm:
        results = llm.generate(PROMPTS, params)
        assert list(map(outcome, results)) == solo(llm, PROMPTS, dataclasses.replace(params, speculate=False))
    assert results[0].metrics.accepted > 0


def test_older_qwen_files_give_the_same_weights(tmp_path):
    """They have an interval for their layers, no MTP head, Qwen3-Next's projection whole, and a gate as a vector."""
    model = gguf_original("qwen3-next")
    whole = gguf.quantize(model.model.layers[0].linear_attn.in_proj_qkvz.weight.numpy(), Q8_0), Q8_0
    tensors = {key: None for key in GgufCheckpoint(FOLDER / "qwen3-next.gguf").entries if key.startswith("blk.2.")}
    tensors |= {"blk.0.attn_qkv.weight": None, "blk.0.attn_gate.weight": None, "blk.0.ssm_in.weight": whole}
    gate = model.model.layers[0].mlp.shared_expert_gate.weight
    tensors["blk.0.ffn_gate_inp_shexp.weight"] = gate[0].numpy(), None
    keys = {"block_count": 2, "nextn_predict_layers": None, "attention.recurrent_layers": None}
    metadata = {f"qwen3next.{key}": value for key, value in (keys | {"full_attention_interval": 2}).items()}
    assert_same_weights(open_model(rewritten(tmp_path, metadata, tensors, source="qwen3-next")), model)


@pytest.mark.parametrize(
    ("source", "metadata", "message"),
    [
        ("qwen35", {"prism.hadamard.version": 1}, "Hadamard"),
        ("qwen35", {"qwen35.ssm.inner_size": 97}, "ssm.inner_size is 97, which is no multiple of 6"),
        ("qwen35", {"qwen35.ssm.group_count": None}, "no ssm.group_count"),
        ("qwen35", {"qwen35.attention.recurrent_layers": [True]}, "not a size for each of 3 blocks"),
        ("qwen35", {"qwen35.pooling_type": 3}, "is an embedding model"),
        ("lfm2", {"lfm2.attention.head_count_kv": [1, 2]}, "head_count_kv differs from layer to layer"),
        ("lfm2", {"lfm2.attention.sliding_window": 8}, "leave out attention.sliding_window=8"),
        ("lfm2-moe", {"lfm2moe.expert_gating_func": 1}, "leave out expert_gating_func=1"),
        ("nemotron-h-moe", {"nemotron_h_moe.expert_used_count": [0, 2, 0]}, r"expert_used_count is \[0, 2, 0\]"),
        ("jamba", {"jamba.attention.head_count_kv": [2, 2, 0]}, "do not come at regular intervals"),
        ("granite-hybrid", {"granitehybrid.rope.scaling.finetuned": None}, "no rope.scaling.finetuned"),
        ("falcon-h1-tied", {}, "LM head is tied.*hf_config_path="),
    ],
)
def test_a_variant_that_cannot_be_honoured_is_named(source, metadata, message, tmp_path):
    with pytest.raises(UnsupportedModelError, match=message):
        open_model(rewritten(tmp_path, metadata, source=source))


def test_a_file_with_only_an_mtp_head_is_refused(tmp_path):
    layers = {key: None for key in GgufCheckpoint(FOLDER / "qwen35.gguf").entries if key[:6] in ("blk.0.", "blk.1.")}
    with pytest.raises(UnsupportedModelError, match="only an MTP head"):
        open_model(rewritten(tmp_path, tensors=layers, source="qwen35"))


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"qwen35.nextn_predict_layers": 3}, {}, "nextn_predict_layers=3 of 3 blocks"),
        ({}, {"blk.3.attn_norm.weight": (np.ones(32, np.float32), None)}, "unexpected tensors: blk.3.attn_norm"),
        ({}, {"blk.0.ssm_a": (np.ones(6, np.float32), None)}, "decay rates that are not negative"),
        (
            {},
            {"blk.0.ssm_beta_alpha.weight": (np.ones((7, 32), np.float32), None)},
            "ssm_beta_alpha.weight cannot make",
        ),
    ],
)
def test_a_damaged_file_is_refused(metadata, tensors, message, tmp_path):
    file = rewritten(tmp_path, metadata, tensors, source="qwen35")
    with pytest.raises(CheckpointError, match=message):
        open_model(file).weights.read("model.layers.0.linear_attn.A_log")
