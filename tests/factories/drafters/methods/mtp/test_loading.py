"""How an MTP head is chosen, read from each kind of checkpoint, and refused."""

import copy
import shutil

import pytest
import torch
import transformers

from autodeploy import (
    LLM,
    AutodeployWarning,
    CheckpointError,
    MTPDecodingConfig,
    NGramDecodingConfig,
    UnsupportedModelError,
)
from autodeploy.cli.main import main
from autodeploy.compat.options import engine_config
from autodeploy.factories.checkpoint.reader import Checkpoint
from autodeploy.factories.drafters.methods.mtp.head import MtpHead
from autodeploy.factories.target.models import open_model
from tests.end_to_end.architectures.tiny import tiny_of
from tests.end_to_end.architectures.trial import PARAMS, PROMPTS, TREE
from tests.factories.drafters.heads.made import FAVOURED, favour
from tests.factories.drafters.methods.mtp.following import assert_drafts_follow
from tests.factories.drafters.methods.mtp.made import save_pair, save_with_head, tiny_pair
from tests.factories.drafters.methods.mtp.test_drafts import TRACED, with_head
from tests.models import edit_config, outcome, save_edited, solo


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp")
    return folder, save_with_head(folder)


@pytest.fixture
def model(saved):
    return saved[0]


def without(model, folder, prefix):
    def drop(tensors):
        for key in [key for key in tensors if key.startswith(prefix)]:
            del tensors[key]

    return save_edited(model, folder, drop)


def test_auto_takes_the_head_and_the_planner_sizes_its_trees(model):
    with LLM(model, speculative_config="auto") as llm, LLM(model) as plain:
        results = llm.generate(PROMPTS, PARAMS)
        assert list(map(outcome, results)) == solo(plain, PROMPTS, PARAMS)
        speculation = llm.config.speculative_config
        assert isinstance(speculation, MTPDecodingConfig) and speculation.is_automatic and speculation.suffixes
        assert "draft" in llm.graphs and sum(result.metrics.accepted for result in results) > 0


def test_without_speculation_the_head_is_never_read(model, monkeypatch):
    read, real = [], Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda self, key: read.append(key) or real(self, key))
    LLM(model).shutdown()
    assert read and not [key for key in read if key.startswith("mtp.")]


def test_the_head_shares_the_targets_packed_output_layer(model):
    with with_head(model) as llm:
        target, draft = ({buffer.data_ptr() for buffer in llm.graphs[role].buffers()} for role in ("target", "draft"))
        assert len(target & draft) >= 2


@pytest.mark.parametrize(
    "given",
    [
        {"method": "qwen3_next_mtp", "num_speculative_tokens": 2},
        {"method": "mtp", "num_nextn_predict_layers": 2},
        {"model": "mtp", "max_draft_len": 2},
    ],
)
def test_other_engines_names(given):
    assert engine_config("model", {"speculative_config": given}).speculative_config == MTPDecodingConfig(
        max_draft_len=2
    )


def test_a_fine_tune_without_one_can_take_its_bases(saved, tmp_path):
    model, head = saved
    tuned = without(model, tmp_path, "mtp.")
    with pytest.raises(CheckpointError, match="has no MTP head"):
        with_head(tuned)
    with LLM(tuned, speculative_config="auto") as llm:
        assert llm.config.speculative_config == NGramDecodingConfig()
    with with_head(tuned, model=model, **TREE) as llm:
        assert_drafts_follow(llm.generate(PROMPTS[:2], TRACED), head.logits_after)


def test_half_a_head_is_refused_and_auto_goes_on_without_it(model, tmp_path):
    half = without(model, tmp_path, "mtp.layers.0.mlp.")
    with pytest.raises(CheckpointError, match=r"missing tensors: layers\.0\.mtp_block\.mlp\.down_proj"):
        with_head(half)
    with pytest.warns(AutodeployWarning, match="from the text alone.*missing tensors"):
        llm = LLM(half, speculative_config="auto")
    assert "draft" not in llm.graphs


def test_a_tensor_that_the_head_has_no_place_for_is_refused_but_later_modules_are_not(model, tmp_path):
    def added(key):
        return save_edited(model, tmp_path / key, lambda tensors: tensors.update({key: torch.ones(64)}))

    with pytest.raises(CheckpointError, match=r"unexpected tensors: mtp\.fc\.bias"):
        with_head(added("mtp.fc.bias"))
    later = open_model(added("mtp.layers.1.input_layernorm.weight"))
    assert MtpHead(later, later).remapping().names["mtp.layers.1.input_layernorm.weight"] is None


def test_options_that_are_not_implemented_are_refused_by_name(model, tmp_path):
    dedicated = edit_config(shutil.copytree(model, tmp_path / "copy"), mtp_use_dedicated_embeddings=True)
    with pytest.raises(UnsupportedModelError, match="mtp_use_dedicated_embeddings"):
        with_head(dedicated)
    with pytest.raises(ValueError, match="rope_theta does not apply to an MTP head"):
        with_head(model, rope_theta=500)
    with pytest.raises(CheckpointError, match="models in memory"):
        LLM(transformers.AutoModelForCausalLM.from_pretrained(model), speculative_config={"method": "mtp"})


def test_a_head_of_layers_with_several_residual_streams_is_refused_by_name(tmp_path):
    tiny_of("hy_v4").config.save_pretrained(tmp_path)
    target = open_model(tmp_path, skip_loading_weights=True)
    with pytest.raises(UnsupportedModelError, match="several residual streams"):
        MtpHead(target, target)


def test_inspect_shows_it(model, capsys):
    assert main(["inspect", str(model), "--draft", "auto"]) == 0
    out = capsys.readouterr().out
    assert "with its MTP head" in out and "after the final norm" in out


def test_a_quantised_head_keeps_its_codes(saved, tmp_path):
    """DeepSeek's own form: FP8 with a scale for each block."""
    model, head = saved
    head = copy.deepcopy(head)

    def quantise(tensors):
        for key in [key for key in tensors if key.startswith("mtp.layers.") and key.endswith("_proj.weight")]:
            tensors[key] = (tensors[key] * 4).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = torch.full([-(-size // 128) for size in tensors[key].shape], 0.25)
            head.body.get_parameter(key.replace("mtp.", "model.")).data = tensors[key].float() / 4

    folder = save_edited(model, tmp_path, quantise)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    target = open_model(folder)
    assert MtpHead(target, target).weights.format("layers.0.mtp_block.mlp.up_proj.weight").bits == 8
    with with_head(folder, **TREE) as llm:
        assert_drafts_follow(llm.generate(PROMPTS[:2], TRACED), head.logits_after)


def test_the_target_may_be_the_text_part_of_a_vision_model(tmp_path):
    """As Qwen3.5 is published."""
    text, head = tiny_pair("qwen3_5_text")
    text.lm_head.weight.data = favour(text.lm_head.weight.data, FAVOURED)
    whole = tiny_of("qwen3_5", text_config=text.config.to_dict(), tie_word_embeddings=False)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    with with_head(save_pair(tmp_path, whole, head), **TREE) as llm:
        assert_drafts_follow(llm.generate(PROMPTS[:2], TRACED), head.logits_after)
