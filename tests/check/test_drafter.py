"""A head is scored as the engine runs it, and a wrong reading of the target is found."""

import json
import shutil

import pytest
import torch

from autodeploy import LLM, SamplingParams
from autodeploy.check import drafter
from autodeploy.check.deployment import Deployment
from autodeploy.check.head_scorer import HeadScorer
from autodeploy.check.prompts import default_prompts
from autodeploy.check.readings import Neighbourhood, Reading, Score
from autodeploy.cli.main import main
from autodeploy.core.interfaces import FINAL_NORM
from tests.factories.drafters.heads.made import HEADS, IDS
from tests.factories.drafters.heads.parallel import PARALLEL_HEADS
from tests.models import SMALL, edit_config, random_prompts, save_noisy_copy
from tests.tiers import usually_without
from tests.train.test_trained_head import HEAD

ALL_HEADS = HEADS | PARALLEL_HEADS
SLOW = ["eagle3-speculators-qwen3", "eagle3-nvidia-bare", "dflash-sliding", "dflash-speculators", *PARALLEL_HEADS]


def stated_reading(head):
    return Reading(head.aux_hidden_layers, head.config.rope_parameters["rope_theta"])


@pytest.mark.parametrize("name", usually_without(SLOW, ["eagle", "eagle3", "dflash", *SLOW]))
def test_the_scorer_gives_an_independent_passs_logprobs(narrow, tmp_path, name):
    made = ALL_HEADS[name]
    deployment = Deployment(narrow, {"speculative_config": {"model": made.save(tmp_path)}, "dtype": "float32"})
    head, reference = deployment.drafter.head, made.reference(narrow)
    [prompt] = random_prompts(1, 9, 9)
    with LLM(narrow, dtype="float32") as llm:
        answers = llm.generate(prompt, SamplingParams(max_tokens=10))
    reading = stated_reading(head)
    score = HeadScorer(head, drafter._recorded(deployment, answers, reading.boundaries))(reading)

    tokens = prompt + answers[0].outputs[0].token_ids
    target_ids = torch.arange(256) if head.token_map is None else head.token_map
    stride = head.config.block_size - head.config.first_draft if hasattr(head.config, "block_size") else 1
    expected = []
    for index in range(len(prompt) + 1, len(tokens)):
        known = index - (index - len(prompt) - 1) % stride
        logprobs = reference.logits(tokens[:known], tokens[known:index]).log_softmax(0)
        expected.append(logprobs[target_ids == tokens[index]].sum())
    assert any(expected)
    torch.testing.assert_close(score.logprobs, torch.stack(expected).float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("method", "boundaries", "expected"),
    [
        ("eagle", (FINAL_NORM,), {(FINAL_NORM,), (8,), (7,)}),
        ("eagle3", (1, 4, 8), {(1, 4, 8), (0, 3, 7), (2, 5, FINAL_NORM), (1, 4, FINAL_NORM), (2, 5, 8), (2, 4, 5)}),
        ("dflash", (1, 6, 4, 8), {(1, 6, 4, 8), (0, 5, 3, 7), (2, 7, 5, FINAL_NORM), (2, 7, 5, 8), (1, 6, 4, -1)}),
    ],
)
def test_every_neighbouring_reading_has_a_setting_that_gives_it(narrow, heads, method, boundaries, expected):
    stated = Reading(boundaries, 1e4)
    readings = set(Neighbourhood(stated, 8, 7e4).around(stated))
    assert {reading.boundaries for reading in readings} == expected
    assert {reading.rope_theta for reading in readings} == {1e4, 7e4, 1e5, 5e5, 1e6}
    for reading in readings:
        setting = json.loads(json.dumps(reading.settings()))
        deployment = Deployment(narrow, {"speculative_config": {"model": heads[method], **setting}})
        assert stated_reading(deployment.drafter.head) == reading


def test_the_final_norm_can_be_read_beside_other_layers(narrow, heads):
    """With that setting, the engine drafts what the scorer predicts."""
    setting = {"eagle3_layers_to_capture": ["final_norm", "embedding", 3], "quantization": None, "max_draft_len": 1}
    deployment = Deployment(narrow, {"speculative_config": {"model": heads["eagle3"], **setting}, "dtype": "float32"})
    with deployment.open() as llm:
        answers = llm.generate(random_prompts(1, 9, 9), SamplingParams(max_tokens=40))
    reading = stated_reading(deployment.drafter.head)
    assert reading.boundaries == (0, 4, FINAL_NORM)
    score = HeadScorer(deployment.drafter.head, drafter._recorded(deployment, answers, reading.boundaries))(reading)
    index = accepted = 0
    while index < len(score.is_right) - 1:
        accepted += bool(score.is_right[index])
        index += 1 + bool(score.is_right[index])
    assert 0 < accepted == answers[0].metrics.accepted


def test_few_steps_are_not_called_a_misfit(tiny, tmp_path):
    deployment = Deployment(tiny, {"speculative_config": {"model": save_noisy_copy(tiny, tmp_path, scale=1)}})
    [finding] = drafter.check_drafter(deployment, [[1, 2, 3]], 8).findings
    assert "too few to tell" in finding


def test_a_drafter_with_a_short_context_says_where_it_stops(tiny, tmp_path):
    short = edit_config(save_noisy_copy(tiny, tmp_path, scale=0), max_position_embeddings=16)
    deployment = Deployment(tiny, {"speculative_config": {"model": short, "max_draft_len": 1}})
    verdict = drafter.check_drafter(deployment, [[1, 2, 3]], 40)
    assert (verdict.status, verdict.details["acceptance_per_position"]) == ("passed", [1])
    assert verdict.notes[0] == "It stops at its 16 positions, so 6 of the 33 steps had drafts."
    [finding] = drafter.check_drafter(deployment, [list(range(20))], 8).findings
    assert finding == "It made no drafts: the prompts pass its 16 positions."


def test_readings_are_scored_on_the_answers_that_fit_in_memory(narrow, heads, monkeypatch):
    monkeypatch.setattr(drafter, "_MAX_RECORDED_BYTES", 2 * 11 * 8 * 64 * 4)  # Tokens, boundaries, width, float32.
    deployment = Deployment(narrow, {"speculative_config": {"model": heads["eagle3"]}})
    notes = drafter.check_drafter(deployment, random_prompts(3, 5, 5), 6).notes
    assert notes[0] == "To save memory, readings were scored on 2 of 3 answers."
    assert "of 10 tokens" in notes[1]


@pytest.mark.parametrize("seed", range(10))
def test_chance_never_makes_a_reading_better(seed):
    generator = torch.Generator().manual_seed(seed)

    def score(_):
        return Score(torch.rand(2000, generator=generator) < 0.5, -torch.rand(2000, generator=generator).log().abs())

    stated = Reading((2, 15, 27), 1e6)
    assert Neighbourhood(stated, 30, 1e5).search(score)[0] == stated


def misread(folder, shift=0, rope_theta=1e6):
    shutil.copytree(HEAD, folder, dirs_exist_ok=True)
    rope = {"rope_theta": rope_theta, "rope_parameters": None}
    return edit_config(folder, **{IDS: [2 + shift, 15 + shift, 27 + shift]}, eagle_config={}, **rope)


def test_a_trained_head_off_by_one_layer_and_with_a_wrong_rope_base(tmp_path):
    deployment = Deployment(SMALL, {"speculative_config": {"model": misread(tmp_path, -1, 1e4)}})
    verdict = drafter.check_drafter(deployment, default_prompts(deployment)[:10], 128)
    assert verdict.details["better_setting"] == {"eagle3_layers_to_capture": [1, 14, 26], "rope_theta": 1e6}
    assert verdict.details["acceptance_per_position"][0] > 0.3  # So the engine's own warning would not show it.


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("fault", "setting"),
    [({"shift": 1}, '{"eagle3_layers_to_capture": [1, 14, 26]}'), ({"rope_theta": 1e4}, '{"rope_theta": 1000000.0}')],
)
def test_a_trained_head_with_one_fault_fails_the_command_until_its_setting_is_used(tmp_path, capsys, fault, setting):
    command = ["check", SMALL, "--draft", str(misread(tmp_path, **fault))]
    assert main(command) == 1
    out = capsys.readouterr().out
    assert out.count("FAILED") == 1
    assert out.endswith(f"Add this to --speculative-config: {setting}\n")
    assert main([*command, "--speculative-config", setting]) == 0
