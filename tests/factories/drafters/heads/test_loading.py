"""Loading heads: strictly, in the right method, for the right target."""

import dataclasses
import json
import logging
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from autodeploy import (
    LLM,
    CheckpointError,
    DFlashDecodingConfig,
    DraftTargetDecodingConfig,
    Eagle3DecodingConfig,
    EagleDecodingConfig,
    SamplingParams,
    UnsupportedModelError,
)
from autodeploy.core.step import Tree
from autodeploy.factories import EagleDrafterFactory
from tests.factories.drafters.heads.made import HEADS, IDS, dflash, drawn, eagle3, save_narrow_target, without
from tests.models import save_edited
from tests.paths import SHARED_DATA

CONFIGS = {
    "eagle": EagleDecodingConfig,
    "eagle3": Eagle3DecodingConfig,
    "dflash": DFlashDecodingConfig,
    "draft_model": DraftTargetDecodingConfig,
}
# The trainers' own configs are not part of this repository.
PUBLISHED = SHARED_DATA / "head-configs"


def attach(target, folder, **options):
    return LLM(target, speculative_config={"model": folder, **options})


@pytest.mark.parametrize("pickled", [False, True])
def test_scenario_a3(tmp_path, pickled):
    folder = HEADS["eagle3"].save(tmp_path, pickled=pickled)
    stored = torch.load(folder / "pytorch_model.bin") if pickled else load_file(folder / "model.safetensors")
    factory = EagleDrafterFactory(model=str(folder), skip_loading_weights=False)
    model = factory.build_model("meta")
    assert (type(model).__name__, model.config.draft_vocab_size, model.training) == (
        "Eagle3DrafterForCausalLM",
        64,
        False,
    )
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    for pattern, replacement in model._checkpoint_conversion_mapping.items():
        stored = {re.sub(pattern, replacement, key): tensor for key, tensor in stored.items()}
    assert model.state_dict().keys() - stored.keys() == {"model.embed_tokens.weight"}
    assert stored.keys() - model.state_dict().keys() == {"model.t2d"}

    factory.load_or_random_init(model, "cpu")
    assert model.state_dict().keys() == stored.keys() - {"model.t2d"}
    assert all(torch.equal(tensor, stored[name].to(tensor.dtype)) for name, tensor in model.state_dict().items())
    with pytest.raises(CheckpointError, match=r"has no model\.embed_tokens\.weight"):
        model(torch.tensor([[1]]), hidden_states=torch.zeros(1, 1, 64))


@pytest.mark.parametrize("method", ["eagle", "eagle3", "dflash"])
def test_random_weights_need_only_a_config(narrow, heads, method, tmp_path):
    shutil.copy(heads[method] / "config.json", tmp_path)
    llm = LLM(narrow, skip_loading_weights=True, speculative_config=CONFIGS[method](speculative_model=tmp_path))
    assert llm.generate([1, 2], SamplingParams(max_tokens=8))[0].metrics.drafted > 0
    factory = EagleDrafterFactory(tmp_path, skip_loading_weights=True)
    factory.load_or_random_init(model := factory.build_model("meta"), "cpu")
    assert all(parameter.std() > 0 for parameter in model.parameters())
    with pytest.raises(FileNotFoundError, match="has no weights"):
        EagleDrafterFactory(tmp_path).load_or_random_init(model, "cpu")


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs the trainers' configs")
def test_the_trainers_own_configs_build_on_meta(tmp_path):
    kinds = {"eagle1": "EagleDrafter", "eagle3": "Eagle3Drafter", "dflash": "DFlashDrafter", "dspark": "DSparkDrafter"}
    files = list(PUBLISHED.glob("*.json"))
    assert len(files) >= 9
    for file in files:
        shutil.copyfile(file, tmp_path / "config.json")
        [kind] = [kind for label, kind in kinds.items() if label in file.name]
        model, fields = EagleDrafterFactory(tmp_path).build_model("meta"), json.loads(file.read_text())
        assert type(model).__name__ == f"{kind}ForCausalLM"
        assert model.lm_head.weight.shape == (
            fields.get("draft_vocab_size", fields["vocab_size"]),
            fields["hidden_size"],
        )


@pytest.mark.parametrize("name", ["eagle", "eagle3", "eagle3-speculators-qwen3", "dflash"])
def test_each_missing_tensor_is_named(narrow, name, tmp_path):
    whole = HEADS[name].save(tmp_path / "whole")
    for key in load_file(whole / "model.safetensors").keys() - {"t2d"}:
        folder = save_edited(whole, tmp_path / "cut", lambda tensors, key=key: tensors.pop(key))
        with pytest.raises(CheckpointError, match=f"missing tensors: {re.escape(key)}\\."):
            attach(narrow, folder)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (drawn({"layers.0.gate": 64}), "unexpected tensors: midlayer.gate.weight"),
        (drawn({"fc.bias": 64}), "unexpected tensors: fc.bias"),
        (drawn({"norm": 32}), r"norm.weight has shape \[32\], not \[64\]"),
        ({"norm.weight": torch.ones(64, dtype=torch.int8)}, "not floating-point"),
        ({"d2t": torch.arange(64) * 4}, "takes the draft id 52 to 260, outside the vocabulary of 256"),
        ({"d2t": torch.full((64,), -1)}, "takes the draft id 0 to -1"),
        ({"d2t": torch.full((64,), 2**32)}, "outside the vocabulary"),
        ({"d2t": torch.zeros(64)}, "must hold integers"),
        ({"d2t": torch.zeros(63, dtype=torch.int64)}, r"d2t has shape \[63\]"),
    ],
)
def test_a_bad_tensor_is_named(narrow, tmp_path, extra, message):
    factory = EagleDrafterFactory(eagle3(extra=extra).save(tmp_path))
    with pytest.raises(CheckpointError, match=message):
        attach(narrow, tmp_path)
    with pytest.raises(CheckpointError, match=message):
        factory.load_or_random_init(factory.build_model("meta"), "cpu")


def test_a_head_survives_saving_and_reloading(narrow, tmp_path):
    factory = EagleDrafterFactory(HEADS["eagle3-embedding"].save(tmp_path / "first"))
    factory.load_or_random_init(model := factory.build_model("meta"), "cpu")
    second = dataclasses.replace(HEADS["eagle3-embedding"], tensors=model.state_dict()).save(tmp_path / "second")
    params = SamplingParams(max_tokens=20, trace=True)
    before, after = (attach(narrow, folder).generate([1], params)[0].trace for folder in (factory.folder, second))
    assert before == after
    assert all(token % 4 == 0 for entry in after for token in entry.tokens[1:])


def matrices(graph):
    return {buffer.data_ptr(): buffer.dtype for buffer in graph.buffers() if buffer.ndim == 3}


@pytest.mark.parametrize(("name", "shared"), [("eagle", 2), ("eagle3", 1), ("eagle3-embedding", 0), ("dflash", 2)])
def test_what_is_borrowed_shares_the_targets_storage(narrow, name, shared, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "autodeploy"):
        graphs = attach(narrow, HEADS[name].save(tmp_path)).graphs
    target, draft = matrices(graphs["target"]), matrices(graphs["draft"])
    assert len(target.keys() & draft.keys()) == shared
    assert {draft[address] for address in draft.keys() - target.keys()} == {torch.int8}
    assert ("shares the target's" in caplog.text) == bool(shared)


@pytest.mark.parametrize("stated", CONFIGS)
@pytest.mark.parametrize("actual", CONFIGS)
def test_the_wrong_method_is_refused(narrow, heads, actual, stated):
    config = CONFIGS[stated](speculative_model=heads.get(actual, narrow))
    if stated == actual:
        assert LLM(narrow, speculative_config=config).generate([1], SamplingParams(max_tokens=5))[0].metrics.drafted
    else:
        with pytest.raises(ValueError, match=f"use {CONFIGS[actual].__name__}"):
            LLM(narrow, speculative_config=config)


def test_a_head_that_lacks_real_tokens_is_not_taken_for_padded(narrow, tmp_path):
    with pytest.raises(ValueError, match=r"250 tokens, but .* 256 tokens"):
        attach(narrow, eagle3({"vocab_size": 250}).save(tmp_path))


def test_a_d2t_that_contradicts_t2d_is_logged(narrow, tmp_path, caplog):
    attach(narrow, eagle3(extra={"d2t": torch.arange(64)}).save(tmp_path))
    assert "d2t and t2d" in caplog.text


def test_a_language_model_is_no_head_and_a_head_no_model(narrow, heads):
    with pytest.raises(UnsupportedModelError, match="is a draft head"):
        LLM(heads["eagle3"])
    with pytest.raises(CheckpointError, match="not a draft head"):
        EagleDrafterFactory(narrow).build_model("meta")
    for option in ({"rope_theta": 1e4}, {"eagle3_layers_to_capture": {1}}):
        with pytest.raises(ValueError, match="applies to draft heads"):
            attach(narrow, narrow, **option)


@pytest.mark.parametrize(
    ("method", "target", "message"),
    [
        ("eagle3", {"hidden_size": 96}, "hidden size 64 and 256 tokens, but .* hidden size 96, 256 tokens"),
        ("eagle", {"vocab_size": 400}, "64 and 256 tokens, but .* hidden size 64, 400 tokens"),
        ("dflash", {"num_hidden_layers": 9}, "and 8 layers, but .* and 9 layers"),
        ("eagle3", {"num_hidden_layers": 2}, "no default for a target of 2"),
    ],
)
def test_a_head_for_another_target_is_refused(heads, method, target, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        attach(save_narrow_target(tmp_path, **target), heads[method])


@pytest.mark.parametrize(
    ("config", "layers", "message"),
    [
        ({IDS: [2, 4, 9]}, None, "output of layer 8, but .* has only 8 layers"),
        ({"eagle_config": {IDS: [2, 4, 8]}}, None, "output of layer 8, .*eagle3_layers_to_capture"),
        ({IDS: [-1, 2, 4]}, None, "negative layer"),
        ({IDS: [2, 4]}, None, r"fc.weight has shape \[64, 192\], not \[64, 128\]"),
        ({}, {1, 2, 8}, "output of layer 8"),
        ({}, {1, 7, -1}, "gives 2 layers, but .* reads 3"),
    ],
)
def test_impossible_layers_are_refused(narrow, tmp_path, config, layers, message):
    with pytest.raises(ValueError, match=message):
        attach(narrow, eagle3(config).save(tmp_path), eagle3_layers_to_capture=layers)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (eagle3({"rope_scaling": {"type": "dynamic", "factor": 2.0}}), "dynamic RoPE"),
        (eagle3({"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}}), "mrope"),
        (eagle3({"rope_scaling": {"rope_type": "llama3"}}), "cannot be built"),
        (eagle3({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (eagle3({"kv_lora_rank": 16}), "latent attention"),
        (eagle3({"eagle_config": {"parallel_draft_step": 2}}), "parallel_draft_step"),
        (eagle3({"eagle_config": {"eh_proj_before_attn": True}}), "eagle_config.eh_proj_before_attn"),
        (eagle3({"fc_norm": True, "norm_before_fc": True}), "exclude each other"),
        (eagle3({"fc_norm": True}), "missing tensors: fc_norm.0.weight"),
        (eagle3({"norm_output": "yes"}), "norm_output in its config must be true or false"),
        (eagle3({"hidden_size": None}), "has no hidden_size"),
        (eagle3({"num_hidden_layers": 10**9}), "num_hidden_layers"),
        (eagle3({"num_key_value_heads": 3}), "do not fit"),
        (eagle3({"hidden_act": "tanh"}), "hidden_act"),
        (eagle3({"layer_types": ["linear_attention"]}), "layer_types"),
        (eagle3({"draft_vocab_size": 300}), "draft_vocab_size"),
        (eagle3({"quantization_config": {"bits": 4}}), "quantised in a way that is not supported"),
        (eagle3({"medusa_num_heads": 4}), "Medusa"),
        (eagle3(extra={"mask_hidden": torch.zeros(1, 1, 192)}), "P-EAGLE"),
        (dflash(options={"mask_token_id": 256}), "mask_token_id"),
        (dflash(options={"target_layer_ids": None}), "names no layers"),
        (dflash({"block_size": None}), "has no block_size"),
        (dataclasses.replace(HEADS["eagle"], config={"fc_norm": True}), "fc_norm has no meaning in an EAGLE-1/2 head"),
        (dataclasses.replace(HEADS["eagle"], config={IDS: [1, 2, 3]}), "reads the target's final state"),
        (dflash({"norm_output": True}), "norm_output has no meaning"),
        (eagle3({"parallel_drafting": True}), "neither mask_token_id nor ptd_token_id"),
        (
            eagle3({"rope_scaling": {"type": "linear", "factor": 4}, "rope_parameters": {"rope_type": "default"}}),
            "both",
        ),
        (eagle3({IDS: [1, 2, 3], "eagle_config": {IDS: [4, 5, 6]}}), "layers to capture twice"),
        (
            dataclasses.replace(
                HEADS["eagle3-narrower"], tensors=without(HEADS["eagle3-narrower"].tensors, "embed_tokens")
            ),
            "missing tensors: embed_tokens",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused(narrow, tmp_path, head, message):
    with pytest.raises(ValueError, match=message):
        attach(narrow, head.save(tmp_path))


def test_lengths_that_a_head_sets(narrow, heads, tmp_path):
    with pytest.raises(ValueError, match=r"max_draft_len is 5, but .* drafts at most 4"):
        attach(narrow, heads["dflash"], max_draft_len=5)
    head = HEADS["eagle3-speculators"]
    sure = dataclasses.replace(head, tensors=head.tensors | {"norm.weight": torch.full((64,), 30.0)}).save(tmp_path)
    trace = attach(narrow, sure, suffix_drafts=False).generate([1], SamplingParams(max_tokens=20, trace=True))[0].trace
    assert max(max(Tree(entry.tokens, entry.parents).depths()) for entry in trace) == 2
