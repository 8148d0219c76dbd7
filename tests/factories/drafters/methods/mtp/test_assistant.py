"""Gemma 4's assistant, which drafts from the target's KV cache."""

import dataclasses
import functools

import pytest

from autodeploy import LLM, CheckpointError, UnsupportedModelError
from autodeploy.cli.main import main
from tests.end_to_end.architectures.trial import PROMPTS, TREE
from tests.factories.drafters.methods.mtp.assistants import by_hand, by_transformers, logits_after, save_gemma
from tests.factories.drafters.methods.mtp.following import assert_drafts_follow
from tests.factories.drafters.methods.mtp.test_drafts import TRACED
from tests.models import outcome, save_edited, solo
from tests.tiers import thorough


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    save_gemma(folder := tmp_path_factory.mktemp("gemma"))
    return folder


@pytest.mark.parametrize(
    ("options", "oracles"),
    [
        ({}, [by_transformers, by_hand]),
        ({"has_clusters": True}, [by_transformers]),
        thorough({"shared_layers": 2}, [by_transformers]),
    ],
)
def test_its_drafts_are_those_of_an_independent_pass(options, oracles, tmp_path):
    """In a batch, with pages freed behind the window, and with a prompt of one token."""
    target, assistant = save_gemma(tmp_path, **options)
    drafting = {"model": tmp_path / "assistant", "quantization": None, "max_draft_len": 3, **TREE}
    prompts = [*PROMPTS[:2], [7]]
    with LLM(tmp_path, speculative_config=drafting, dtype="float32", max_num_tokens=24, block_size=4) as llm:
        results = llm.generate(prompts, TRACED)
        assert list(map(outcome, results)) == solo(llm, prompts, dataclasses.replace(TRACED, speculate=False))
        assert not [name for name, _ in llm.graphs["draft"].named_buffers() if name.startswith("k_cache")]
    for oracle in oracles:
        assert_drafts_follow(results, functools.partial(logits_after, oracle, target, assistant))


def test_what_it_cannot_do_is_refused_by_name(gemma, tiny, tmp_path, capsys):
    drafting = {"method": "gemma4_mtp", "model": gemma / "assistant"}
    with pytest.raises(ValueError, match="needs world_size=1"):
        LLM(gemma, speculative_config=drafting, world_size=2)
    with pytest.raises(UnsupportedModelError, match="sliding-window attention, and this target has none"):
        LLM(tiny, speculative_config=drafting)
    half = save_edited(gemma / "assistant", tmp_path / "half", lambda tensors: tensors.pop("post_projection.weight"))
    with pytest.raises(CheckpointError, match=r"missing tensors: post_projection\.weight"):
        LLM(gemma, speculative_config={"model": half})
    assert main(["export", str(gemma), "--draft", str(gemma / "assistant"), "--output", str(tmp_path / "onnx")]) == 1
    assert "reads the target's KV cache" in capsys.readouterr().err
