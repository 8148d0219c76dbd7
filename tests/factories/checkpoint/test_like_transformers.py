"""Transformers is the authority on a checkpoint's files, tokenizer, end tokens and context length."""

import itertools
import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from autodeploy import LLM, CheckpointError, SamplingParams
from autodeploy.factories.target.models import open_model
from tests.factories.checkpoint.layouts import LAYOUTS, edit_json, from_engine, from_transformers, save_layout
from tests.factories.checkpoint.mock_hub import mock_hub
from tests.llava import save_llava
from tests.models import assert_matches_transformers, edit_config, save_edited, save_tiny, tiny_model
from tests.tiers import usually_without
from tests.tokenizer_kinds import KINDS, byte_fallback

MATRIX = list(itertools.product(LAYOUTS, KINDS))
DIAGONAL = list(zip(LAYOUTS, itertools.cycle(KINDS)))
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize("case", usually_without(set(MATRIX) - set(DIAGONAL), MATRIX), ids="-".join)
def test_a_folder(tmp_path, case):
    save_layout(tmp_path, *case)
    assert from_engine(tmp_path, case[0]) == from_transformers(tmp_path, case[0])


@pytest.mark.parametrize("cases", usually_without([tuple(MATRIX)], [tuple(DIAGONAL), tuple(MATRIX)]), ids=len)
def test_a_hub_id_its_folder_and_an_offline_cache(tmp_path, cases):
    layouts = {f"test/{layout}-{kind}": layout for layout, kind in cases}
    for repository, case in zip(layouts, cases, strict=True):
        folder = save_layout(tmp_path / repository, *case)
        for unread in ("LICENSE.txt", "consolidated.safetensors", "model.fp16.safetensors"):
            (folder / unread).write_text("Not to be loaded.")
    # For this id, transformers overrules the tokenizer's stated class.
    folder = save_layout(tmp_path / "deepseek-ai/deepseek-coder-tiny", "whole", "byte_level")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GemmaTokenizer")
    layouts["deepseek-ai/deepseek-coder-tiny"] = "whole"
    with mock_hub(tmp_path) as hub:
        command = [sys.executable, "-m", "tests.factories.checkpoint.hub_client", json.dumps(layouts)]
        subprocess.run(command, env=os.environ | hub.environment, check=True)
    assert "parts/a.safetensors" in hub.fetched
    assert not hub.fetched & {"consolidated.safetensors", "model.fp16.safetensors"}


@pytest.mark.parametrize(
    "key",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.3.mlp.up_proj.weight",
        "model.embed_norm.weight",
        "lm_head.bias",
        "adapters.q_proj.lora_A.weight",
    ],
)
def test_an_extra_tensor_that_could_change_the_result_is_refused(tmp_path, key):
    folder = save_edited(
        save_tiny(tmp_path / "a"), tmp_path / "b", lambda tensors: tensors.update({key: torch.ones(2)})
    )
    with pytest.raises(CheckpointError, match=f"unexpected tensors: {key}"):
        LLM(edit_config(folder, num_nextn_predict_layers=1))


def test_tables_that_a_trainer_saved_and_the_model_computes_are_left_out(tmp_path):
    ends = "rotary_emb.cos_cached", "rotary_emb._sin_cached", "rotary_emb.inv_freq", "q_proj._extra_state"
    tables = {f"model.layers.0.self_attn.{end}": torch.ones(4, 8) for end in ends}
    tables["model.embed_tokens.embed_scale"] = torch.tensor(3.0)  # A buffer of Gemma's that is not meant to be saved.
    folder = save_edited(
        save_tiny(tmp_path / "a", "gemma", head_dim=16), tmp_path / "b", lambda tensors: tensors.update(tables)
    )
    with LLM(folder, dtype="float32") as llm:
        assert_matches_transformers(llm, transformers.AutoModelForCausalLM.from_pretrained(folder))


def test_two_shards_that_disagree_are_refused(tmp_path):
    first, second, *_ = sorted(save_layout(tmp_path, "sharded", "metaspace").glob("model-*"))
    save_file(load_file(second) | {key: tensor + 1 for key, tensor in load_file(first).items()}, second)
    with pytest.raises(CheckpointError, match="with different values"):
        LLM(tmp_path)


def test_weights_outside_the_folder_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match="outside its folder"):
        LLM(edit_config(save_tiny(tmp_path / "model"), transformers_weights="../other.safetensors"))


def test_the_end_tokens_of_a_composite_config(tmp_path):
    save_llava(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    assert open_model(edit_config(tmp_path, eos_token_id=[1, 106])).eos_token_ids == {1, 106}


def test_the_tokenizers_eos_counts_only_if_the_model_has_none(tmp_path, caplog):
    tokenizer = byte_fallback()
    assert open_model(save_tiny(tmp_path)).stop_ids(tokenizer) == {2}
    assert not caplog.text
    assert open_model(save_tiny(tmp_path, eos_token_id=7)).stop_ids(tokenizer) == {7}
    assert "hf_overrides={'eos_token_id': [2, 7]}" in caplog.text
    assert open_model(tmp_path, hf_overrides={"eos_token_id": [2, 7]}).stop_ids(tokenizer) == {2, 7}


@pytest.mark.parametrize(
    ("scaling", "length"),
    [
        (YARN, 512),
        (YARN | {"original_max_position_embeddings": 32}, 128),
        ({"type": "linear", "factor": 2.0}, 256),
        ({"type": "dynamic", "factor": 2.0}, 128),
    ],
)
def test_rope_scaling_lengthens_the_context(tmp_path, scaling, length):
    edit_config(save_tiny(tmp_path), rope_parameters=None, rope_scaling=scaling)
    assert open_model(tmp_path).max_positions == length


def test_overrides_act_as_an_edited_config_and_keep_the_rope_base(tmp_path):
    save_tiny(tmp_path, rope_theta=500.0)
    edited = tiny_model(rope_theta=500.0, rope_scaling=dict(YARN), rms_norm_eps=0.1)
    llm = LLM(tmp_path, dtype="float32", hf_overrides={"rope_scaling": YARN, "rms_norm_eps": 0.1})
    assert_matches_transformers(llm, edited)
    assert len(llm.generate([1] * 300, SamplingParams(max_tokens=2))[0].outputs[0].token_ids) == 2
    assert LLM(tmp_path).config.max_seq_len == 128


def test_overrides_may_cut_layers_off(tmp_path):
    llm = LLM(save_tiny(tmp_path), dtype="float32", hf_overrides={"num_hidden_layers": 1})
    assert_matches_transformers(llm, transformers.AutoModelForCausalLM.from_pretrained(tmp_path, num_hidden_layers=1))


def test_overrides_of_a_sub_config_are_merged(tmp_path):
    save_llava(tmp_path)
    assert open_model(tmp_path, hf_overrides={"text_config": {"max_position_embeddings": 77}}).max_positions == 77
    with pytest.raises(ValueError, match="Put it under 'text_config'"):
        LLM(tmp_path, hf_overrides={"max_position_embeddings": 77})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rms_norm_esp": 1}, "Did you mean 'rms_norm_eps'"),
        ({"eos_token_id": "2"}, "eos_token_id"),
        ({"hidden_size": 32}, "misshapen"),
        (lambda config: config, "hf_overrides must be a dict"),
    ],
)
def test_bad_overrides_are_refused(tiny, overrides, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny, hf_overrides=overrides)
