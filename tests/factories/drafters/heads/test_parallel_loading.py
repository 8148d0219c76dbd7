"""Loading DSpark and P-EAGLE heads: whole, with options that are honoured, and as the method that they are."""

import dataclasses
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from autodeploy import LLM, CheckpointError, DSparkDecodingConfig, PEagleDecodingConfig, SamplingParams
from autodeploy.factories import EagleDrafterFactory
from tests.factories.drafters.heads.made import HEADS, dflash, drawn
from tests.factories.drafters.heads.parallel import (
    PARALLEL_HEADS,
    deepspec,
    dspark_speculators,
    flat_peagle,
    markov,
    mask_hidden,
    peagle,
    save_dspark,
    save_peagle,
    specforge,
)
from tests.factories.drafters.heads.test_loading import attach
from tests.models import save_edited
from tests.tiers import thorough


def drafts(llm):
    return llm.generate([1, 2], SamplingParams(max_tokens=6))[0].metrics.drafted


@pytest.mark.parametrize("name", ["dspark-specforge-rnn", "dspark-speculators-gated", "peagle"])
def test_each_missing_tensor_is_named(narrow, name, tmp_path):
    whole = PARALLEL_HEADS[name].save(tmp_path / "whole")
    pattern = r"markov|confidence" if "dspark" in name else r"mask_hidden|embed_tokens"
    keys = [key for key in load_file(whole / "model.safetensors") if re.match(pattern, key)]
    assert len(keys) >= 2
    for key in keys:
        folder = save_edited(whole, tmp_path / "cut", lambda tensors, key=key: tensors.pop(key))
        with pytest.raises(CheckpointError, match=f"missing tensors: {re.escape(key)}\\."):
            attach(narrow, folder)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (specforge(markov_head_type="lstm"), "markov_head_type is 'lstm'"),
        (specforge(confidence_head_input="pre_norm"), "confidence_head_input is 'pre_norm'"),
        (specforge(projector_type="domino"), "projector_type is 'domino'"),
        (specforge(attention_mode="mla"), "latent attention"),
        (specforge(shift_label=True), "dflash_config.shift_label"),
        (specforge(markov_rank=0), "confidence_head_with_markov needs a markov_rank"),
        (specforge(markov_rank=4), r"markov_w1.weight has shape \[256, 8\], not \[256, 4\]"),
        (specforge("gated", markov_head_type="vanilla"), "unexpected tensors: markov_head.gate_proj"),
        (specforge(enable_confidence_head=False), "unexpected tensors: confidence_head.proj"),
        (specforge(selector_rank=16), "DFlash 2"),
        (deepspec(architectures=["Gemma4DSparkModel"]), "Gemma4DSparkModel"),
        (deepspec(target_layer_ids=[-2, 2, 3, 6]), "negative layer"),
        (deepspec(dspark_block_size=5), "built-in DSpark"),
        (dspark_speculators(markov_rank=None), r"not \[256, 256\]"),
        (dflash({"architectures": ["DFlash2DraftModel"]}), "DFlash 2"),
        (dflash(options={"projector_type": "domino"}), "dflash_config.projector_type"),
        (dflash({"enable_confidence_head": True}), "enable_confidence_head has no meaning in a DFlash head"),
        (dflash(extra=markov("vanilla")), "unexpected tensors: markov_head.markov_w1"),
        (peagle(mask_token_id=None), "neither mask_token_id nor ptd_token_id"),
        (peagle(mask_token_id=256), "mask_token_id in its config must be"),
        (peagle(ptd_token_id=3), "name different tokens"),
        (peagle(added=mask_hidden(1, 1, 64)), r"mask_hidden has shape \[1, 1, 64\], not \[1, 1, 192\]"),
        (flat_peagle(drawn({"markov.gate": 64})), "unexpected tensors: markov.gate"),
        (
            dataclasses.replace(HEADS["eagle"], config={"parallel_drafting": True}),
            "parallel_drafting has no meaning in an EAGLE-1/2 head",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused(narrow, tmp_path, head, message):
    with pytest.raises(ValueError, match=message):
        attach(narrow, head.save(tmp_path))


def test_the_wrong_method_or_length_is_refused(narrow, heads, tmp_path):
    dspark_head, peagle_head = save_dspark(tmp_path / "dspark"), save_peagle(tmp_path / "peagle")
    for folder, stated, advice in [
        (dspark_head, "dflash", "use DSparkDecodingConfig"),
        (peagle_head, "eagle3", "use PEagleDecodingConfig"),
        (heads["dflash"], "dspark", "use DFlashDecodingConfig"),
        (heads["eagle3"], "peagle", "use Eagle3DecodingConfig"),
    ]:
        with pytest.raises(ValueError, match=advice):
            attach(narrow, folder, method=stated)
    with pytest.raises(ValueError, match=r"max_draft_len is 5, but .* drafts at most 4"):
        attach(narrow, dspark_head, max_draft_len=5)


def test_parallel_drafting_is_for_parallel_heads(narrow, heads, tmp_path):
    parallel = {"parallel_drafting": True, "num_speculative_tokens": 2}
    assert drafts(attach(narrow, save_peagle(tmp_path / "peagle"), method="eagle3", **parallel))
    assert drafts(attach(narrow, save_dspark(tmp_path / "dspark"), **parallel))
    for folder, method in [(heads["eagle3"], None), (narrow, None), (narrow, "draft_model"), ("ngram", None)]:
        with pytest.raises(
            ValueError, match="parallel_drafting=True needs a DFlash head or a DSpark head or a P-EAGLE head"
        ):
            attach(narrow, folder, method=method, **parallel)
    with pytest.raises(ValueError, match="is an EAGLE-3 head, not a P-EAGLE head"):
        attach(narrow, heads["eagle3"], method="eagle3", **parallel)
    with pytest.raises(ValueError, match="parallel_drafting must be"):
        attach(narrow, heads["dflash"], parallel_drafting="yes")


@pytest.mark.parametrize(
    ("save", "config"), [thorough(save_dspark, DSparkDecodingConfig), thorough(save_peagle, PEagleDecodingConfig)]
)
def test_random_weights_need_only_a_config(narrow, save, config, tmp_path):
    shutil.copy(save(tmp_path / "whole") / "config.json", tmp_path)
    assert drafts(LLM(narrow, skip_loading_weights=True, speculative_config=config(speculative_model=tmp_path)))


@pytest.mark.parametrize("name", ["dspark-deepspec-rnn", "peagle"])
def test_a_head_on_its_own(narrow, name, tmp_path):
    made, tokens = PARALLEL_HEADS[name], (3, 1, 4, 1, 5)
    factory, expected = EagleDrafterFactory(made.save(tmp_path)), made.reference(narrow)
    factory.load_or_random_init(head := factory.build_model("meta"), "cpu")
    features = expected.features(tokens[:-1]).float()[None]
    if name == "peagle":
        ids, features = head.fill_masks(torch.tensor([[*tokens[1:], -1]]), torch.cat([features, features[:, :1]], 1))
        logits = head(ids, hidden_states=head.project(features)).logits[0, -1]
    else:
        at = torch.arange(8)[None]
        [slots] = head.block_states(torch.tensor([[5, 255, 255, 255]]), at[:, 4:], features, at[:, :4])
        state = head.markov_step(torch.tensor(5), slots[0])["state"]
        logits = head.lm_head(slots[1]) + head.markov_step(torch.tensor(9), slots[1], state)["bias"]
    torch.testing.assert_close(logits.double(), expected.logits(tokens, [9]), atol=1e-4, rtol=0)
