import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from autodeploy import SamplingParams
from autodeploy.cli.main import main
from autodeploy.factories import EagleDrafterFactory
from autodeploy.train import run, train_head
from autodeploy.train.data import generation
from autodeploy.train.data.packing import Pack
from autodeploy.train.data.shards import ShardWriter, read_entries
from autodeploy.train.optimiser import Optimiser
from autodeploy.train.unroll import unroll
from tests.factories.drafters.heads.probe import CHAIN, unrounded
from tests.factories.drafters.heads.reference import Eagle, assert_same_drafts
from tests.models import random_prompts, save_tiny
from tests.train.runs import LONG, SHORT, flags, torchrun


def reported(text):
    """The held-out acceptance of the first draft, at each check."""
    return [float(line.split("position ")[1].split("%")[0]) for line in text.splitlines() if "held-out" in line]


def test_the_command_trains_a_head_that_the_engine_accepts(teacher, tmp_path, capsys):
    assert main(["train", str(teacher), "--output", str(tmp_path), *flags(LONG)]) == 0
    out, err = capsys.readouterr()
    first, *_, last = reported(err)
    trainer, engine = reported(out.lower().replace(", trainer:", "").replace(", engine:", ""))
    assert last == trainer > max(first + 10, 35)
    assert abs(engine - trainer) <= 2
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        "README.md",
        "config.json",
        "model.safetensors",
        "training.png",
    ]
    assert (tmp_path / "training.png").read_bytes().startswith(b"\x89PNG")
    card = (tmp_path / "README.md").read_text()
    assert f"autodeploy train {teacher.name} --output HEAD --max-data-tokens 16000 --max-answer-tokens 32" in card
    assert str(teacher.parent) not in card


def test_the_head_has_specforges_layout(teacher, short_run):
    tensors = load_file(short_run.output / "model.safetensors")
    layer = ["hidden_norm", "input_layernorm", "post_attention_layernorm"]
    layer += [*(f"self_attn.{name}_proj" for name in "qkvo"), *(f"mlp.{name}_proj" for name in ("gate", "up", "down"))]
    modules = ["fc", "norm", "lm_head", *(f"midlayer.{name}" for name in layer)]
    assert tensors.keys() == {"d2t", "t2d", *(f"{name}.weight" for name in modules)}
    assert (tensors["d2t"].dtype, tensors["t2d"].dtype, tensors["t2d"].shape) == (torch.int64, torch.bool, (256,))
    assert torch.equal(tensors["d2t"] + torch.arange(200), tensors["t2d"].nonzero()[:, 0])
    assert tensors["d2t"].any()
    config = json.loads((short_run.output / "config.json").read_text())
    assert config["architectures"] == ["LlamaForCausalLMEagle3"]
    assert config["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == [1, 3, 4]
    assert config["eagle_aux_hidden_state_layer_ids"] == [2, 4, 5]

    named = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in tensors.items()}
    reference = Eagle(teacher, named, [2, 4, 5], head_dim=config["head_dim"], theta=config["rope_theta"])
    results = unrounded(teacher, short_run.output, CHAIN).generate(
        random_prompts(3), SamplingParams(max_tokens=16, trace=True)
    )
    assert any([any(assert_same_drafts(result, reference, CHAIN)) for result in results])  # noqa: C419 - All are checked.


@pytest.mark.parametrize("choose", [None, lambda _, rows: rows.flip(0)[::2]])
def test_the_unroll_computes_what_drafting_does(short_run, choose):
    factory, generator = EagleDrafterFactory(short_run.output), torch.Generator().manual_seed(0)
    factory.load_or_random_init(head := factory.build_model("meta"), "cpu")
    head.model.embed_tokens = torch.nn.Embedding.from_pretrained(torch.randn(256, 64, generator=generator))
    features, tokens = torch.randn(12, 192, generator=generator), torch.randint(256, (12,), generator=generator)
    later = torch.tensor([4, 3, 2, 1, 0, 6, 5, 4, 3, 2, 1, 0])
    steps = list(unroll(head, Pack(features, tokens, None, torch.arange(12), later, None), 3, choose))
    assert [len(step.slots) for step in steps] == ([12, 5, 2] if choose else [12, 10, 8])
    for level, step in enumerate(steps):
        for slot, logits in zip(step.slots.tolist(), step.logits, strict=True):
            assert later[slot - level] >= level
            states = head.project(features[None, : slot - level + 1])
            for _ in range(level + 1):
                out = head(tokens[None, : states.shape[1]], hidden_states=states)
                states = torch.cat([states, out.last_hidden_state[:, -1:]], dim=1)
            torch.testing.assert_close(logits, out.logits[0, -1], atol=1e-4, rtol=1e-4)


def test_two_processes_train_the_head_that_one_would(teacher, tmp_path, monkeypatch):
    """Each writes half of the data, and takes half of each step."""
    options = SHORT | {"max_data_tokens": 4000, "epochs": 4}
    done = torchrun("-m", "autodeploy", "train", teacher, "--output", tmp_path, "--keep-data", *flags(options))
    assert (done.stdout.count("Try it"), len(reported(done.stderr))) == (1, 6)
    assert sorted(file.stem for file in (tmp_path / "training/shards").iterdir()) == ["000000000", "000000001"]
    assert "torchrun --nproc-per-node=2" in (tmp_path / "README.md").read_text()
    together = load_file(tmp_path / "model.safetensors")

    def distance_from_one_process(packs):
        monkeypatch.setattr("autodeploy.train.trainer._PACKS_PER_STEP", packs)
        train_head(teacher, tmp_path, overwrite=True, keep_data=True, **options)
        name = "midlayer.mlp.down_proj.weight"
        return (load_file(tmp_path / "model.safetensors")[name] - together[name]).norm() / together[name].norm()

    assert distance_from_one_process(6) < 0.1 < distance_from_one_process(3)


def test_a_base_model_without_a_tokenizer(tmp_path):
    target = save_tiny(tmp_path / "gpt2", "gpt2", num_hidden_layers=3)
    with pytest.raises(ValueError, match="no default layers to capture: name three in layers"):
        train_head(target, tmp_path / "head", **SHORT)
    result = train_head(target, tmp_path / "head", layers=[2, 0, 1], **SHORT)
    assert min(result.acceptance[0], result.engine_acceptance[0]) > 0.1


def test_the_time_limit_ends_both_phases(teacher, tmp_path, monkeypatch):
    """On this clock a conversation takes a second to write, and a step ten."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, alarm=None)

    def set_alarm(seconds, ring):
        clock.alarm = clock.now + seconds, ring
        return SimpleNamespace(start=lambda: tick(0), cancel=lambda: None)

    def tick(seconds):
        clock.now += seconds
        if clock.now >= clock.alarm[0]:
            clock.alarm[1]()

    def taking(seconds, real):
        return lambda *args, **options: (tick(seconds), real(*args, **options))[1]

    monkeypatch.setattr(run, "time", clock)
    monkeypatch.setattr(generation, "threading", SimpleNamespace(Timer=set_alarm))
    monkeypatch.setattr(ShardWriter, "add", taking(1, ShardWriter.add))
    monkeypatch.setattr(Optimiser, "step", taking(10, Optimiser.step))
    options = {"minutes": 3, "epochs": 1e6, "max_answer_tokens": 24, "max_seq_len": 64, "keep_data": True}
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="too short for the target to write any data"):
        patch.setattr(generation, "_TIME_FRACTION", 0)
        train_head(teacher, tmp_path, **options)
    result = train_head(teacher, tmp_path, **options)
    assert 81 <= len(read_entries(tmp_path / "training/shards")) <= 81 + 81  # Those that were running are kept.
    assert 180 <= round(60 * result.minutes) <= 200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minutes": float("nan")}, "minutes must be a number"),
        ({"minute": 5}, "Did you mean 'minutes'"),
        ({"own_prompts": 0.5}, "needs prompts"),
        ({"own_prompts": 1, "prompts": ["a", "b"]}, "would leave prompts unused"),
        ({"prompts": 5}, "prompts must be a file's path or a list"),
        ({"layers": [1, 1, 2]}, "three different"),
        ({"draft_vocab_size": 257}, "draft_vocab_size is 257"),
        ({"max_seq_len": 257}, "max_seq_len is 257"),
    ],
)
def test_a_bad_option(teacher, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        train_head(teacher, tmp_path / "head", **options)
    assert not (tmp_path / "head").exists()
