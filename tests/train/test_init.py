"""Going on training a head."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from autodeploy import AutodeployWarning, SamplingParams
from autodeploy.cli.main import main
from autodeploy.train import optimiser, train_head
from autodeploy.train.config import TrainConfig
from autodeploy.train.data.packing import Pack
from autodeploy.train.initial_head import TRAINED_HERE
from autodeploy.train.student import Student
from autodeploy.train.target.teacher import Teacher
from autodeploy.train.unroll import unroll
from tests.factories.drafters.heads.made import HEADS, drawn, eagle3, eagle3_tensors
from tests.factories.drafters.heads.probe import CHAIN, unrounded
from tests.factories.drafters.heads.reference import load_model, target_states
from tests.models import edit_config, random_prompts, save_edited, save_noisy_copy
from tests.tiers import usually_without
from tests.train.runs import SHORT, contents, flags, torchrun, weights
from tests.train.test_run_folder import STATE, interrupted

FROZEN = "lm_head.weight", "embed_tokens.weight", "d2t", "t2d"
REFUSED = {
    "eagle": "must be an EAGLE-3 head, and .* is an EAGLE-1/2 head",
    "dflash": "must be an EAGLE-3 head, and .* is a DFlash head",
    "eagle3-nvidia-bare": "use_aux_hidden_state is false",
    "eagle3-speculators-qwen3": "reads 2 layers",
    "sliding": "sliding_window",
}
MADE = HEADS | {
    "sliding": eagle3({"model_type": "mistral", "sliding_window": 4}),
    "eagle3-fewer-ids": eagle3({"vocab_size": 253}, drawn({"embed_tokens": (253, 64)}), eagle3_tensors()),
}
LAYOUTS = [name for name in HEADS if name.startswith("eagle3") and name not in REFUSED]
LONGER = SHORT | {"max_data_tokens": 8000, "epochs": 14, "unroll": 1, "draft_vocab_size": 250}
ON_INIT = SHORT | {"draft_vocab_size": None}


def changed_keys(before, after):
    old, new = load_file(before / "model.safetensors"), load_file(after / "model.safetensors")
    assert {key: (tensor.shape, tensor.dtype) for key, tensor in old.items()} == {
        k: (t.shape, t.dtype) for k, t in new.items()
    }
    return {key for key in old if not torch.equal(old[key], new[key])}, set(old)


@pytest.fixture(scope="module")
def trained(teacher, tmp_path_factory):
    return train_head(teacher, tmp_path_factory.mktemp("trained"), **LONGER)


@pytest.mark.thorough
def test_the_command_adapts_a_head_to_a_fine_tune(teacher, trained, tmp_path, capsys):
    tuned, before = save_noisy_copy(teacher, tmp_path / "tuned", 0.003), contents(trained.output)
    options = LONGER | {"init": trained.output, "output": tmp_path / "new", "seed": 1}
    assert main(["train", str(tuned), *flags(options)]) == 0
    lines = capsys.readouterr().out.splitlines()
    initial, trainer, engine = (float(line.split(": ")[1].split("%")[0]) for line in lines[:3])
    assert "before" in lines[0]
    assert trainer > initial + 3 > 13
    assert abs(engine - trainer) <= 2
    changed, keys = changed_keys(trained.output, tmp_path / "new")
    assert changed == keys - set(FROZEN)
    assert contents(trained.output) == before
    card = (tmp_path / "new/README.md").read_text()
    assert f"--init {trained.output.name} " in card
    assert ("| Before this run |" in card, str(trained.output.parent) in card) == (True, False)


@pytest.mark.thorough
def test_it_starts_from_the_head_and_says_if_it_did_harm(teacher, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(optimiser, "_RELATIVE_MATRIX_LR", 5)
    with pytest.warns(AutodeployWarning, match="accepted less often than"):
        result = train_head(teacher, tmp_path, init=trained.output, **LONGER | {"epochs": 2})
    assert result.initial_acceptance[0] == pytest.approx(trained.acceptance[0], abs=0.02)  # It was rounded since.
    assert trained.initial_acceptance == []


@pytest.mark.parametrize("name", usually_without(set(LAYOUTS) - {"eagle3-speculators"}, LAYOUTS))
def test_a_head_keeps_its_trainers_layout(narrow, tmp_path, name):
    initial, output = MADE[name].save(tmp_path / "initial"), tmp_path / "new"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(optimiser, "_RELATIVE_MATRIX_LR", 0.03)  # A random head has far to go in a few steps.
        result = train_head(narrow, output, init=initial, **ON_INIT | {"epochs": 16, "unroll": 2})
    assert result.acceptance[0] > result.initial_acceptance[0]
    assert result.engine_acceptance[0] == pytest.approx(result.acceptance[0], abs=0.06)  # It rounds to int8.
    changed, keys = changed_keys(initial, output)
    assert changed == keys - set(FROZEN)
    configs = [json.loads((folder / "config.json").read_text()) for folder in (initial, output)]
    assert configs[1] == configs[0] | {TRAINED_HERE: True}


@pytest.mark.parametrize("name", ["eagle3-nvidia", "eagle3-fewer-ids"])
def test_the_unroll_drafts_as_the_engine_does(narrow, tmp_path, name):
    """One head has two layers and grouped queries. The other has no embedding for the prompt's last tokens."""
    folder, prompt = MADE[name].save(tmp_path), [*random_prompts(1, 9, 9)[0], 253, 255]
    llm = unrounded(narrow, folder, CHAIN, skip_tokenizer_init=True)
    root, *drafts = llm.generate(prompt, SamplingParams(max_tokens=9, trace=True))[0].trace[0].tokens
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("autodeploy.factories.target.causal_lm.CausalLMFactory.load_tokenizer", lambda _: None)
        student = Student(Teacher(narrow, TrainConfig(init=folder)), 1.0)
    tokens = [*prompt, root, *drafts]
    features = target_states(load_model(narrow), tokens[:-1], MADE[name].aux_hidden_layers).float()
    slots = torch.arange(len(features))
    pack = Pack(features, torch.tensor(tokens[1:]), features, slots, slots.flip(0), slots)
    steps = unroll(student.head, pack, len(drafts))
    assert [int(student.token_ids[step.logits[len(prompt) - 1].argmax()]) for step in steps] == drafts


@pytest.mark.parametrize("name", REFUSED)
def test_a_head_that_cannot_be_trained_is_refused_by_name(narrow, tmp_path, name):
    with pytest.raises(ValueError, match=f"^init .*{REFUSED[name]}"):
        train_head(narrow, tmp_path / "new", init=MADE[name].save(tmp_path / "initial"), **ON_INIT)
    assert not (tmp_path / "new").exists()


def test_bad_options_are_refused_before_anything_is_written(teacher, tiny, short_run, tmp_path):
    head = shutil.copytree(short_run.output, tmp_path / "head")
    quantised = edit_config(shutil.copytree(head, tmp_path / "fp8"), quantization_config={"quant_method": "fp8"})
    before = contents(tmp_path)
    for model, options, message in (
        (teacher, {"init": ""}, "init must be a head's Hub id or folder"),
        (teacher, {"init": teacher}, "is a language model"),
        (teacher, {"init": quantised}, "it is quantised"),
        (tiny, {}, "was made for a target with"),
        (teacher, {"layers": [0, 1, 2]}, r"init keeps its own, \[1, 3, 4\]"),
        (teacher, {"draft_vocab_size": 100}, "init keeps its own, 200"),
        (teacher, {"output": head, "overwrite": True}, "output is the folder of init"),
    ):
        with pytest.raises(ValueError, match=message):
            train_head(model, **SHORT | {"init": head, "output": tmp_path / "new"} | options)
    assert contents(tmp_path) == before


def test_a_run_resumes_only_with_the_same_head(teacher, short_run, tmp_path):
    head, folder = short_run.output, tmp_path / "resumed"
    other = save_edited(head, tmp_path / "other", lambda tensors: tensors["fc.weight"][-1, -1].add_(1))
    options = SHORT | {"epochs": 6, "unroll": 2, "seed": 1}
    whole = train_head(teacher, tmp_path / "whole", init=head, **options)
    interrupted(teacher, folder, init=head, **options)
    before = contents(folder)
    for init in (other, None):
        with pytest.raises(FileExistsError, match="differs in init:"):
            train_head(teacher, folder, init=init, **options)
    assert contents(folder) == before
    resumed = train_head(teacher, folder, init=shutil.copytree(head, tmp_path / "moved"), **options)
    assert (weights(folder), resumed.initial_acceptance) == (weights(whole.output), whole.initial_acceptance)


@pytest.mark.thorough
def test_only_a_head_that_is_near_the_final_hidden_states_aims_at_them(teacher, trained, tmp_path):
    for init, aims in ((trained.output, True), (MADE["eagle3"].save(tmp_path / "random"), False)):
        interrupted(teacher, folder := tmp_path / str(aims), skip=1, init=init, **ON_INIT)
        assert load_file(folder / STATE)["aims_at_finals"] == aims


@pytest.mark.thorough
def test_a_result_in_another_layout_can_be_replaced(narrow, tmp_path):
    initial, folder = MADE["eagle3-speculators"].save(tmp_path / "initial"), tmp_path / "new"
    train_head(narrow, folder, init=initial, keep_data=True, **ON_INIT)
    first = weights(folder)
    train_head(narrow, folder, init=initial, overwrite=True, **ON_INIT | {"epochs": 6})
    assert weights(folder) != first


@pytest.mark.thorough
@pytest.mark.distributed
def test_two_processes_go_on_training(teacher, short_run, tmp_path):
    torchrun("-m", "autodeploy", "train", teacher, "--output", tmp_path, "--init", short_run.output, *flags(SHORT))
    changed, keys = changed_keys(short_run.output, tmp_path)
    assert changed == keys - set(FROZEN)
