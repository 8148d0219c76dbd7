import json

import pytest
import torch

from autodeploy.cli.main import main
from tests.models import edit_config, save_edited, save_noisy_copy, save_tiny
from tests.tiers import usually_without

CHECKS = "weights", "compilation", "equality", "drafter"


@pytest.fixture
def check(capsys):
    def command(*args):
        code = main(["check", *map(str, args)])
        return code, *capsys.readouterr()

    return command


def statuses(out):
    found = json.loads(out)
    return [found[name]["status"] for name in CHECKS]


@pytest.mark.parametrize("seed", usually_without(range(1, 10), range(10)))
def test_a_sound_pair_passes(check, tmp_path, seed):
    def redraw(tensors):
        generator = torch.Generator().manual_seed(seed)
        for tensor in tensors.values():
            tensor.normal_(float(tensor.ndim == 1), 0.15, generator=generator)

    target = save_edited(save_tiny(tmp_path / "first"), tmp_path / "target", redraw)
    code, out, _ = check(target, "--draft", save_noisy_copy(target, tmp_path / "draft"), "--seed", seed, "--json")
    assert (code, statuses(out)) == (0, ["passed"] * 4)
    rates = json.loads(out)["drafter"]["acceptance_per_position"]
    assert len(rates) == 4 and rates == sorted(rates, reverse=True) and 0.5 < rates[0] < 1


def test_the_text_has_one_verdict_for_each_check(check, tiny, tmp_path):
    (tmp_path / "prompts.txt").write_text("one\ntwo\n")
    code, out, _ = check(tiny, "--prompts", tmp_path / "prompts.txt")
    verdicts = [line.split()[:2] for line in out.splitlines() if not line.startswith(" ")]
    assert code == 0
    assert verdicts == [
        ["Weights", "passed"],
        ["Compilation", "passed"],
        ["Equality", "passed"],
        ["Drafter", "skipped"],
    ]


def test_a_drafter_that_does_not_fit_fails_alone(check, tiny, tmp_path):
    draft = save_noisy_copy(tiny, tmp_path, scale=1)
    code, out, _ = check(tiny, "--draft", draft, "--prompt", "hello", "--json")
    assert (code, statuses(out)) == (1, ["passed", "passed", "passed", "failed"])
    assert "does not fit" in json.loads(out)["drafter"]["findings"][0]


def test_a_small_kv_cache_shortens_the_context_and_is_said_once(check, tiny, tiny_draft):
    """Beside a tree, it holds fewer tokens than in the engine that gives the reference."""
    tree = json.dumps({"eagle_choices": [[0], [1], [2], [0, 0], [1, 0], [2, 0], [0, 0, 0]]})
    code, out, err = check(tiny, "--draft", tiny_draft, "--speculative-config", tree, "--kv-cache-tokens", 64, "--json")
    assert (code, statuses(out)) == (0, ["passed"] * 4)
    assert err.count("The KV cache holds 64 tokens, so") == err.count("drafts, so that is max_seq_len") == 1


@pytest.mark.parametrize("fault", ["nan", "truncated", "config"])
def test_weights_that_cannot_run_end_the_check(check, tiny, tmp_path, fault):
    save_edited(tiny, tmp_path, lambda tensors: tensors["model.norm.weight"].fill_(torch.nan if fault == "nan" else 1))
    if fault == "truncated":
        (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:5000])
    if fault == "config":
        edit_config(tmp_path, model_type="unheard_of")
    code, out, _ = check(tmp_path, "--json")
    assert (code, statuses(out)) == (1, ["failed", "skipped", "skipped", "skipped"])
    named = {"nan": "model.norm.weight", "truncated": "truncated", "config": "unheard_of"}[fault]
    assert named in json.loads(out)["weights"]["findings"][0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--limit", 2], "--limit applies to your own prompts"),
        (["--max-tokens", 2], "3 or more"),
        (["--prompt", ""], "--prompt is empty"),
        (["--prompt", "x" * 300], "max_seq_len"),
        (["--max-seq-len", 999], "only 128 positions"),
        (["--transforms", '{"simplify": false}'], "cannot run without simplify"),
        (["--prompts", "absent.jsonl"], "absent.jsonl"),
    ],
)
def test_a_wrong_argument_gives_one_message_and_no_verdict(check, tiny, flags, message):
    code, out, err = check(tiny, *flags)
    assert (code, out) == (1, "")
    assert message in err.splitlines()[-1]
