"""DSpark and P-EAGLE heads in `export` and `inspect`."""

import json

import numpy as np
import pytest

from autodeploy import SamplingParams
from autodeploy.cli.main import main
from tests.export.test_export import export, prefill, run
from tests.factories.drafters.heads.parallel import RANK, save_dspark, save_peagle
from tests.factories.drafters.heads.probe import CHAIN, unrounded
from tests.models import random_prompts

[PROMPT] = random_prompts(1, 9, 9)


def exported(narrow, head, folder):
    """The prompt's features, and the engine's first chain."""
    assert export(narrow, "--draft", head, "--output", folder) == 0
    [result] = unrounded(narrow, head, CHAIN).generate(PROMPT, SamplingParams(max_tokens=9, trace=True))
    return prefill(folder / "target.onnx", PROMPT)["features"], result.trace[0].tokens


@pytest.mark.thorough
def test_an_exported_dspark_head_drafts_as_in_the_engine(narrow, tmp_path):
    features, chain = exported(narrow, save_dspark(tmp_path / "head"), out := tmp_path / "out")
    facts = json.loads((out / "export.json").read_text())["drafter"]
    assert (facts["method"], facts["block_size"], facts["first_draft"]) == ("dspark", 4, 0)
    rows = {"tokens": chain[:1] + [facts["mask_token_id"]] * 3, "positions": range(9, 13), "logit_rows": range(4)}
    rows |= {"context": features, "context_positions": range(9), "past_positions": np.arange(0)}
    block = run(out / "draft.onnx", **rows, mask=np.ones((4, 13), bool))
    tokens, state = chain[:1], np.zeros((1, RANK), np.float32)
    for logits, hidden in zip(block["logits"], block["hidden"], strict=True):
        step = run(out / "draft_markov.onnx", tokens=tokens[-1:], hidden=hidden[None], state=state)
        tokens.append(block["token_ids"][(logits + step["bias"][0]).argmax()])
        state = step["next_state"]
        assert 0 < step["confidence"].item() < 1
    assert tokens == chain


@pytest.mark.thorough
def test_an_exported_peagle_head_drafts_as_in_the_engine(narrow, tmp_path):
    features, chain = exported(narrow, save_peagle(tmp_path / "head"), out := tmp_path / "out")
    at = np.arange(12)
    rows = {"tokens": [*PROMPT[1:], chain[0], -1, -1, -1], "features": np.pad(features, [(0, 3), (0, 0)])}
    results = run(
        out / "draft.onnx", **rows, positions=at, past_positions=at[:0], logit_rows=at[8:], mask=at[:, None] >= at
    )
    assert results["token_ids"][results["logits"].argmax(1)].tolist() == chain[1:]


@pytest.mark.thorough
@pytest.mark.parametrize(("save", "shown"), [(save_dspark, "draft_markov"), (save_peagle, "append_masks")])
def test_inspect_shows_the_step(narrow, save, shown, tmp_path):
    page = tmp_path / "page.html"
    assert main(["inspect", str(narrow), "--draft", str(save(tmp_path / "head")), "--html", str(page)]) == 0
    assert shown in page.read_text()
