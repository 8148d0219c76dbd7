"""Longrope gives each token the frequencies that transformers gives a sequence which ends there."""

import pytest
import torch

from autodeploy import LLM, KvCacheConfig, SamplingParams
from autodeploy.cli.main import main
from autodeploy.testing import assert_matches_transformers
from autodeploy.train import Eagle3TargetModel
from examples import onnx_speculation
from tests.factories.drafters.heads.made import save_narrow_target
from tests.models import (
    assert_all_pages_free,
    engine_logprobs,
    outcome,
    random_prompts,
    save_tiny,
    solo,
    speculative,
    tiny_model,
)
from tests.runtime.targets import LONGROPE, ROPE_SWITCH
from tests.tiers import thorough

[LONG_PROMPT] = random_prompts(1, 30, 30)
PROMPTS = [LONG_PROMPT[:length] for length in (ROPE_SWITCH - 9, ROPE_SWITCH - 1, ROPE_SWITCH, ROPE_SWITCH + 1)]
PARAMS = SamplingParams(max_tokens=20, logprobs=2, ignore_eos=True)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    fields = {"rope_parameters": LONGROPE, "original_max_position_embeddings": ROPE_SWITCH}
    folder = save_tiny(tmp_path_factory.mktemp("phi"), "phi3", **fields)
    with LLM(folder, dtype="float32", max_num_tokens=7, kv_cache_config=KvCacheConfig(tokens_per_block=4)) as llm:
        yield folder, tiny_model("phi3", **fields), llm


@torch.no_grad()
def assert_each_token_is_transformers(llm, model, prompt):
    ids, logprobs = engine_logprobs(llm, prompt, 14)
    expected = torch.stack([model(torch.tensor([prompt + ids[:at]])).logits[0, -1] for at in range(len(ids))])
    torch.testing.assert_close(logprobs, expected.log_softmax(1), atol=1e-4, rtol=0)
    return ids


@pytest.mark.parametrize("prompt", PROMPTS, ids=len)
def test_before_at_and_beyond_the_original_length(phi, prompt):
    """The prompts share their pages, which the prefix cache must keep apart."""
    _, model, llm = phi
    ids = assert_each_token_is_transformers(llm, model, prompt)
    generated = model.generate(torch.tensor([prompt]), max_new_tokens=len(ids), do_sample=False)
    assert ids == generated[0, len(prompt) :].tolist()
    assert_all_pages_free(llm)


def test_a_prompt_is_scored_as_a_whole(phi):
    _, model, llm = phi
    for prompt in PROMPTS[2:]:
        [result] = llm.generate(prompt, SamplingParams(max_tokens=3, prompt_logprobs=0))
        scores = [row[token].logprob for row, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)]
        expected = model(torch.tensor([prompt])).logits[0].log_softmax(1)[range(len(scores)), prompt[1:]]
        torch.testing.assert_close(torch.tensor(scores), expected, atol=1e-4, rtol=0)


def test_prefixes_are_shared_on_each_side_of_the_switch_only(phi):
    _, _, llm = phi
    llm.reset_prefix_cache()
    lengths = ROPE_SWITCH - 2, ROPE_SWITCH + 2, ROPE_SWITCH - 1, ROPE_SWITCH + 3
    results = [llm.generate(LONG_PROMPT[:length], SamplingParams(max_tokens=1))[0] for length in lengths]
    assert [result.num_cached_tokens for result in results] == [0, 0, 16, 20]


def test_a_draft_model_switches_with_its_target(phi):
    """A copy of the target is right every time, but for the drafts that reach beyond the switch."""
    folder, _, plain = phi
    with speculative(folder, folder, 3, {"quantization": None}, dtype="float32") as llm:
        results = llm.generate(PROMPTS, PARAMS)
    assert list(map(outcome, results)) == solo(plain, PROMPTS, PARAMS)
    missed = [result.metrics.drafted - result.metrics.accepted for result in results]
    assert max(missed[:2]) <= 3
    assert missed[2:] == [0, 0]
    assert min(result.metrics.accepted for result in results) > 10


def test_a_draft_model_that_alone_has_a_switch(phi, tmp_path):
    """Its short frequencies are the target's, so it drafts well up to the switch."""
    target = save_tiny(tmp_path, "phi3", rope_parameters=LONGROPE | {"long_factor": LONGROPE["short_factor"]})
    with speculative(target, phi[0], 3, {"quantization": None}) as llm:
        results = llm.generate(PROMPTS, PARAMS)
        alone = SamplingParams(max_tokens=20, logprobs=2, ignore_eos=True, speculate=False)
        assert list(map(outcome, results)) == solo(llm, PROMPTS, alone)
        assert "rope_lengths" not in {node.name for node in llm.graphs["target"].graph.nodes}
    assert results[0].metrics.accepted > 5


def test_a_context_within_the_original_length_needs_no_switch(phi):
    folder, _, whole = phi
    params = SamplingParams(max_tokens=9, logprobs=2, ignore_eos=True)
    with LLM(folder, dtype="float32", max_seq_len=ROPE_SWITCH) as llm:
        assert solo(llm, PROMPTS[:1], params) == solo(whole, PROMPTS[:1], params)
        assert "rope_lengths" not in {node.name for node in llm.graphs["target"].graph.nodes}


@pytest.mark.parametrize(
    ("model_type", "more"), [("phimoe", {"short_mscale": 1.1, "long_mscale": 1.4}), thorough("llama", {})]
)
def test_other_models_that_switch(model_type, more, tmp_path):
    model = tiny_model(model_type, rope_parameters=LONGROPE | more)
    model.save_pretrained(tmp_path)
    with LLM(tmp_path, dtype="float32") as llm:
        assert_each_token_is_transformers(llm, model, PROMPTS[0])


def test_check_passes_the_switch_even_at_the_end_of_the_context(phi):
    assert_matches_transformers(phi[0], dtype="float32", max_seq_len=ROPE_SWITCH + 6)


@pytest.mark.parametrize("backend", ["hf", "graph", "engine"])
def test_a_trainer_gets_each_row_as_if_it_were_alone(phi, backend):
    folder, model, _ = phi
    target = Eagle3TargetModel.from_pretrained(folder, torch_dtype=torch.float32, backend=backend)
    target.set_aux_hidden_states_layers([0, 0, 1])
    ids = torch.tensor([LONG_PROMPT] * 2)
    lengths = ROPE_SWITCH, len(LONG_PROMPT)
    mask = torch.arange(ids.shape[1]) < torch.tensor(lengths)[:, None]
    states = target.generate_eagle3_data(ids, mask.long(), mask.long()).hidden_states
    for row, length in enumerate(lengths):
        expected = model(ids[:1, :length], output_hidden_states=True).hidden_states[1][0]
        torch.testing.assert_close(states[row, :length, : expected.shape[1]], expected, atol=1e-4, rtol=0)


@pytest.mark.thorough
def test_an_export_switches_as_the_engine_does(tmp_path, heads):
    target = save_narrow_target(tmp_path / "target", rope_parameters=LONGROPE)
    assert main(["export", str(target), "--draft", str(heads["eagle3"]), "--output", str(tmp_path / "out")]) == 0
    with LLM(target, dtype="float32") as llm:
        for prompt, result in zip(PROMPTS, llm.generate(PROMPTS, PARAMS), strict=True):
            assert onnx_speculation.generate(tmp_path / "out", prompt, 20)[0] == result.outputs[0].token_ids
