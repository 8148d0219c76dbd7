"""Each metadata key of a GGUF file is used, harmless or refused."""

import json
import math

import gguf
import numpy as np
import pytest
import torch
import transformers

from autodeploy import LLM, CheckpointError, SamplingParams, UnsupportedModelError
from autodeploy.factories.checkpoint.gguf.checkpoint import GgufCheckpoint
from autodeploy.factories.target.models import open_model
from tests.factories.checkpoint.gguf.edits import rewritten
from tests.factories.checkpoint.quantized.originals import DATA, gguf_original
from tests.models import save_tokenizer

FOLDER = DATA / "gguf"
PROMPTS = [list(range(5, 45))]
YARN_SCALE = 1 + 0.1 * math.log(4)
NORMAL, CONTROL, USER_DEFINED = 1, 3, 4


def original(folder, name, **fields):
    """A folder with only the config."""
    (folder / "original").mkdir()
    (folder / "original" / "config.json").write_text(json.dumps(gguf_original(name).config.to_dict() | fields))
    return folder / "original"


def logits(file, **options):
    return open_model(file, **options).eager_logits(PROMPTS)


def with_tokens(folder, types, metadata=(), source="qwen3"):
    """These tokens take the place of the last, which pad the vocabulary. Returns the file and their ids."""
    stated = GgufCheckpoint(FOLDER / f"{source}.gguf").metadata
    edits = {"tokenizer.ggml.tokens": list(types), "tokenizer.ggml.token_type": list(types.values())}
    edits = {key: stated[key][: -len(types)] + added for key, added in edits.items()}
    ids = {token: index for index, token in enumerate(types, 384 - len(types))}
    return rewritten(folder, edits | dict(metadata), source=source), ids


def test_what_quantisers_and_ollama_add_changes_nothing(tmp_path):
    metadata = {
        "general.parameter_count": 9,
        "general.base_model.count": 1,
        "general.our_motto": "fast",
        "general.tags": ["a", "b"],
        "general.tensor_extra.name": ["output.weight"],
        "general.tensor_extra.prec_a4": [False],
        "quantize.imatrix.entries_count": 14,
        "mradermacher.quantize_version": "2",
        "split.no": 0,
        "split.count": 0,
        "tokenizer.ggml.add_padding_token": False,
        "tokenizer.ggml.add_sep_token": False,
        "tokenizer.ggml.fim_pre_token_id": 5,
        "tokenizer.ggml.clean_spaces": True,
        "tokenizer.ggml.remove_extra_whitespaces": False,
    }
    edited, plain = open_model(rewritten(tmp_path, metadata)), open_model(FOLDER / "llama3.gguf")
    assert edited.structure_key() == plain.structure_key()
    assert edited.load_tokenizer().backend_tokenizer.to_str() == plain.load_tokenizer().backend_tokenizer.to_str()
    assert edited.generation_config() == {}


@pytest.mark.parametrize(
    "metadata",
    [
        {"yarn_attn_factor": YARN_SCALE},
        {"yarn_attn_factor": 1 / YARN_SCALE},
        {"yarn_attn_factor": 1.0, "yarn_ext_factor": 1.0},
    ],
)
def test_yarn_scales_attention_as_in_transformers(metadata, tmp_path):
    file = rewritten(tmp_path, {f"qwen2.rope.scaling.{key}": value for key, value in metadata.items()}, source="qwen2")
    assert torch.equal(logits(file), logits(FOLDER / "qwen2.gguf"))


def test_a_scale_of_yarn_with_two_meanings_needs_the_config(tmp_path):
    file = rewritten(tmp_path, {"qwen2.rope.scaling.yarn_attn_factor": 1.5}, source="qwen2")
    with pytest.raises(UnsupportedModelError, match=r"yarn_attn_factor=1\.5 may have been.*hf_config_path="):
        open_model(file)
    rope = gguf_original("qwen2").config.rope_parameters | {"attention_factor": 1.5}
    target = open_model(file, hf_config_path=original(tmp_path, "qwen2", rope_parameters=rope))
    assert not target.eager_logits(PROMPTS).allclose(logits(FOLDER / "qwen2.gguf"), atol=0.01)


def test_ollamas_gemma_3_needs_its_config_for_rope(tmp_path):
    dropped = dict.fromkeys(f"gemma3.rope.{key}" for key in ("freq_base", "scaling.type", "scaling.factor"))
    file = rewritten(tmp_path, dropped, source="gemma3")
    with pytest.raises(UnsupportedModelError, match=r"no rope\.freq_base.*hf_config_path="):
        open_model(file)
    assert logits(file, hf_config_path=original(tmp_path, "gemma3")).allclose(logits(FOLDER / "gemma3.gguf"), atol=1e-5)


@pytest.mark.parametrize("source", ["mamba", "phi3"])
def test_a_table_of_rope_factors_is_not_passed_over(source, tmp_path):
    with pytest.raises(UnsupportedModelError, match="RoPE"):
        open_model(rewritten(tmp_path, tensors={"rope_freqs.weight": (np.ones(2, np.float32), None)}, source=source))


_MISTRAL_7B = {"llama.block_count": 32, "llama.feed_forward_length": 14336, "llama.attention.head_count_kv": 8}


@pytest.mark.parametrize(
    ("source", "metadata", "window"),
    [
        ("mistral", _MISTRAL_7B | {"llama.rope.freq_base": 1e4}, 4096),
        ("mistral", _MISTRAL_7B | {"llama.rope.freq_base": 1e6}, None),
        ("phi3", {"phi3.context_length": 4096, "phi3.attention.sliding_window": None}, 2047),
        ("phi3", {"phi3.context_length": 4096, "phi3.attention.sliding_window": 0}, None),
    ],
)
def test_a_window_that_the_converter_dropped_is_restored(source, metadata, window, tmp_path):
    enough = {f"blk.{layer}.attn_norm.weight": (np.ones(32, np.float32), None) for layer in range(32)}
    target = open_model(rewritten(tmp_path, metadata, enough, source=source), skip_loading_weights=True)
    config = target.build_model().config
    assert (config.sliding_window if hasattr(type(config), "sliding_window") else None) == window


def test_the_scale_of_lfm2s_experts_is_used_if_the_file_has_it(tmp_path):
    file = rewritten(tmp_path, {"lfm2moe.expert_weights_scale": 2.5}, source="lfm2-moe")
    assert open_model(file).build_model().config.routed_scaling_factor == 2.5


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"llama.something_new": 1}, "left out: llama.something_new=1"),
        ({"llama.attention.causal": False}, "left out: llama.attention.causal=False"),
        ({"llama.attention.max_alibi_bias": 8.0}, "left out: llama.attention.max_alibi_bias=8.0"),
        ({"acme.rotation": 1}, "left out: acme.rotation=1"),
    ],
)
def test_the_original_config_does_not_excuse_an_unknown_key(metadata, message, tmp_path):
    with pytest.raises(UnsupportedModelError, match=message):
        LLM(rewritten(tmp_path, metadata), hf_config_path=original(tmp_path, "llama3"))


@pytest.mark.parametrize(
    ("source", "metadata", "fields", "message"),
    [
        ("llama3", {"llama.attention.sliding_window": 8}, {}, "sliding_window is 8, .* sliding_window is absent"),
        ("llama3", {"llama.rope.freq_base": 1e6}, {}, "freq_base is 1000000.0, .*rope_theta is 500.0"),
        ("llama3", {}, {"rope_parameters": {"rope_theta": 500.0}}, "rope_freqs.weight is a table"),
        ("qwen2", {}, {"rope_parameters": {"rope_theta": 500.0}}, "rope.scaling.type is yarn, .* is default"),
        ("mixtral", {}, {"num_experts_per_tok": 1}, "expert_used_count is 2, .* num_experts_per_tok is 1"),
        ("granite", {}, {"logits_scaling": 3.0}, "logit_scale is 2.0, .* logits_scaling is 3.0"),
    ],
)
def test_a_config_that_contradicts_the_file_is_refused(source, metadata, fields, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        LLM(rewritten(tmp_path, metadata, source=source), hf_config_path=original(tmp_path, source, **fields))


def test_an_override_settles_a_contradiction(tmp_path):
    options = {"hf_config_path": original(tmp_path, "granite", logits_scaling=3.0)}
    settled = logits(FOLDER / "granite.gguf", hf_overrides={"logits_scaling": 4.0}, **options)
    assert (2 * settled).allclose(logits(FOLDER / "granite.gguf"), atol=1e-5)


_SAMPLING = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1}
SAMPLING = {f"general.sampling.{key}": value for key, value in _SAMPLING.items()}


def test_the_sampling_defaults_are_the_files(tmp_path):
    with LLM(rewritten(tmp_path, SAMPLING)) as llm:
        params = llm.get_default_sampling_params()
    assert params == SamplingParams(temperature=0.6, top_k=20, top_p=0.95, min_p=0.05, repetition_penalty=1.1)


def test_a_sampler_that_only_llama_cpp_has_is_named(tmp_path, caplog):
    stated = {"mirostat": 2, "mirostat_tau": 5.0, "xtc_probability": 0.0}
    target = open_model(rewritten(tmp_path, {f"general.sampling.{key}": value for key, value in stated.items()}))
    assert target.generation_config() == {}
    assert caplog.messages[-1].endswith("not applied: general.sampling.mirostat")


def test_the_originals_generation_config_comes_before_the_files(tmp_path):
    transformers.GenerationConfig(do_sample=True, top_k=5).save_pretrained(folder := original(tmp_path, "llama3"))
    stated = open_model(rewritten(tmp_path, SAMPLING), hf_config_path=folder).generation_config()
    assert (stated["temperature"], stated["top_k"]) == (0.6, 5)


def test_the_tokens_of_a_turn_are_control_tokens_whatever_their_type(tmp_path):
    types = {"<start_of_turn>": NORMAL, "<end_of_turn>": NORMAL, "<|eot_id|>": USER_DEFINED}
    file, ids = with_tokens(tmp_path, types)
    with LLM(file) as llm:
        assert llm.tokenizer.encode("".join(ids), add_special_tokens=False) == list(ids.values())
        assert llm.tokenizer.decode(list(ids.values()), skip_special_tokens=True) == ""
        params = [SamplingParams(max_tokens=2, logit_bias={index: 100}) for index in ids.values()]
        reasons = [result.outputs[0].finish_reason for result in llm.generate(["Hi"] * 3, params)]
    assert reasons == ["length", "stop", "stop"]


@pytest.mark.parametrize(
    ("types", "ends"),
    [
        ({"<eos>": CONTROL, "[EOS]": NORMAL, "<EOT>": USER_DEFINED, "<|end|>": NORMAL}, ["<eos>", "<|end|>"]),
        (dict.fromkeys(("<|end|>", "<|return|>", "<|call|>"), CONTROL), ["<|return|>", "<|call|>"]),
    ],
)
def test_end_tokens_are_known_by_their_text_and_from_ollamas_list(types, ends, tmp_path):
    file, ids = with_tokens(tmp_path, types, {"tokenizer.ggml.eos_token_ids": [2, 77]})
    assert open_model(file).eos_token_ids == {0, 2, 3, 77, *(ids[token] for token in ends)}


@pytest.mark.parametrize("has_original", [False, True])
def test_a_named_chat_template_serves_for_tools(has_original, tmp_path):
    metadata = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "{{ tools | length }}!"}
    folder = original(tmp_path, "llama3") if has_original else None
    if folder:
        save_tokenizer(folder)
        (folder / "chat_template.jinja").unlink(missing_ok=True)
    tokenizer = open_model(rewritten(tmp_path, metadata), hf_config_path=folder).load_tokenizer()
    chat, tools = [{"role": "user", "content": "Hi"}], [{"type": "function", "function": {"name": "f"}}]
    assert len(tokenizer) == (256 if has_original else 384)
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "[user]Hi>"
    assert tokenizer.apply_chat_template(chat, tools=tools, tokenize=False) == "1!"


@pytest.mark.parametrize(
    ("source", "key", "value", "text", "as_if"),
    [
        ("llama3", "normalizer.nfc", True, "cafe\N{COMBINING ACUTE ACCENT}", "café"),
        ("mistral", "normalizer.lowercase", True, "The Fox", "the fox"),
        ("mistral", "metaspace.prepend_scheme", "first", " the fox", "the fox"),
        ("mamba", "add_space_prefix", True, "the fox", " the fox"),
    ],
)
def test_the_tokenizers_options_apply(source, key, value, text, as_if, tmp_path):
    edited = open_model(rewritten(tmp_path, {f"tokenizer.ggml.{key}": value}, source=source)).load_tokenizer()
    plain = open_model(FOLDER / f"{source}.gguf").load_tokenizer()
    assert edited.encode(text) == plain.encode(as_if) != plain.encode(text)


def listed_in(group):
    for value in vars(group).values():
        if isinstance(value, type):
            yield from listed_in(value)
        elif isinstance(value, str) and value.startswith("{arch}."):
            yield value


def test_no_key_that_the_library_lists_for_an_architecture_is_passed_over(monkeypatch):
    """Two change nothing in text without RoPE scaling."""
    file = FOLDER / "qwen3.gguf"
    stored = GgufCheckpoint(file)
    monkeypatch.setattr("autodeploy.factories.target.gguf.GgufCheckpoint", lambda _: stored)
    keys = {key.replace("{arch}", "qwen3") for key in listed_in(gguf.Keys)}
    plain, passed_over = dict(stored.metadata), set()
    for key in keys - plain.keys() - {"qwen3.nextn_predict_layers"}:
        stored.metadata = plain | {key: 77}
        try:
            open_model(file)
        except UnsupportedModelError as error:
            assert "77" in str(error), key
        else:
            passed_over.add(key.removeprefix("qwen3."))
    assert len(keys) > 100
    assert passed_over == {"n_deepstack_layers", "rope.scaling.original_context_length"}
