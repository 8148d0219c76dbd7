"""Heads whose outputs were computed by their authors' code; see tests/data/draft-heads/README.md."""

import pytest
import torch
from safetensors.torch import load_file

from autodeploy import LLM, KvCacheConfig, SamplingParams
from autodeploy.factories import EagleDrafterFactory
from tests.factories.drafters.heads import reference
from tests.factories.drafters.heads.probe import DYNAMIC, Probe, unrounded
from tests.models import outcome, solo
from tests.paths import TEST_DATA

DATA = TEST_DATA / "draft-heads"
TARGET = DATA / "target"
MEANINGS = {
    "eagle1-safeailab": ([reference.FINAL], {"theta": 5e4, "eps": 1e-5}),
    "eagle3-safeailab": ([2, 5, 7], {"eps": 1e-5}),
    "eagle3-speculators": ([1, 4, 8], {"theta": 5e4, "normed_residual": True}),
    "eagle3-specforge": ([1, 4, 8], {"theta": 1e6, "head_dim": 12, "normed_feedback": True}),
    "dflash-specforge": ([2, 4, 7, 9], {"theta": 1e6, "block": 4, "mask_token": 127}),
}
PARAMS = SamplingParams(max_tokens=16, ignore_eos=True, trace=True, logprobs=1)


def case(name):
    expected = load_file(DATA / name / "expected.safetensors")
    return expected, expected["input_ids"].tolist(), expected["draft_tokens"].tolist()


def reference_for(name):
    pickled, (aux_hidden_layers, meaning) = DATA / name / "pytorch_model.bin", MEANINGS[name]
    stored = (
        torch.load(pickled, weights_only=True) if pickled.exists() else load_file(DATA / name / "model.safetensors")
    )
    tensors = {key.replace("midlayer", "layers.0"): tensor for key, tensor in stored.items()}
    kind = reference.DFlash if "dflash" in name else reference.Eagle
    return kind(TARGET, tensors, aux_hidden_layers, **{"head_dim": 8, **meaning})


def assert_close(actual, expected):
    torch.testing.assert_close(actual.float(), expected, atol=1e-4, rtol=0)


def test_every_case_is_covered():
    assert {file.parent.name for file in DATA.glob("*/expected.safetensors")} == set(MEANINGS)


@pytest.mark.parametrize("name", MEANINGS)
def test_features_logits_and_chain_through_the_engine(name):
    expected, tokens, drafts = case(name)
    llm = unrounded(TARGET, DATA / name, {"max_draft_len": len(drafts)}, kv_cache_config=KvCacheConfig(max_tokens=300))
    probe = Probe(llm)
    [result] = llm.generate(tokens[:-1], PARAMS)
    assert result.trace[0].tokens == [tokens[-1], *drafts]
    assert_close(probe.features[0], expected["features"])
    assert_close(torch.cat(probe.logits[0]), expected["draft_logits"])


@pytest.mark.parametrize("one_model", [True, False])
def test_the_dynamic_tree(one_model):
    expected, tokens, _ = case("eagle3-safeailab")
    llm = unrounded(TARGET, DATA / "eagle3-safeailab", DYNAMIC | {"eagle3_one_model": one_model})
    first = llm.generate(tokens[:-1], PARAMS)[0].trace[0]
    assert (first.tokens, first.parents) == (expected["tree_tokens"].tolist(), expected["tree_parents"].tolist())


@pytest.mark.parametrize("name", MEANINGS)
def test_the_reference_of_the_other_tests_agrees(name):
    (expected, tokens, drafts), head = case(name), reference_for(name)
    assert_close(head.features(tuple(tokens[:-1])), expected["features"])
    assert_close(torch.stack([head.logits(tokens, drafts[:n]) for n in range(len(drafts))]), expected["draft_logits"])


@pytest.mark.parametrize("name", MEANINGS)
def test_later_steps_after_accepted_and_rejected_drafts(name):
    """The heads are random, so it takes a wide tree to have some drafts accepted."""
    _, tokens, _ = case(name)
    wide = {"eagle_choices": [[rank] for rank in range(48)] + [[rank, 0] for rank in range(48)] + [[47, 0, 0]]}
    prompts = [tokens[:-1], tokens[3:8]]
    results = unrounded(TARGET, DATA / name, wide).generate(prompts, PARAMS)
    assert list(map(outcome, results)) == solo(LLM(TARGET, dtype="float32"), prompts, PARAMS)
    head = reference_for(name)
    accepted = [nodes for result in results for nodes in reference.assert_same_drafts(result, head, wide)]
    assert {0, 1} <= set(map(len, accepted))


def test_the_module_on_its_own():
    name = "eagle3-speculators"
    (expected, tokens, _), factory = case(name), EagleDrafterFactory(DATA / name)
    model = factory.build_model("meta")
    factory.load_or_random_init(model, "cpu")
    out = model(torch.tensor([tokens[1:]]), hidden_states=model.project(expected["features"][None]))
    assert_close(out.logits[0, -1], expected["draft_logits"][0])
    assert out.last_hidden_state.shape == (1, 12, 32)
