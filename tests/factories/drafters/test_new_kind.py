"""A new kind of head takes one module: the one that docs/internals/layout.md shows."""

import dataclasses
import json
import re
import sys

import pytest
import torch

from autodeploy import LLM
from autodeploy.cli.main import main
from autodeploy.factories import EagleDrafterFactory, drafters
from autodeploy.factories.drafters.heads.detect import detect_kind
from autodeploy.factories.drafters.kinds import KINDS
from tests.factories.drafters.heads.made import HEADS
from tests.factories.drafters.heads.probe import DYNAMIC, unrounded
from tests.factories.drafters.heads.test_drafts import accepted_by, assert_same_logits
from tests.paths import ROOT

PLAIN = HEADS["eagle3-embedding"]
SCALE = torch.rand(192, generator=torch.Generator().manual_seed(0)) * 2
LIMIT = 1.5


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    """The folder of such a head, while the module lies among the methods."""
    [source] = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/internals/layout.md").read_text(), re.M | re.S)
    modules = tmp_path_factory.mktemp("methods")
    (modules / "scaled.py").write_text(source)
    config = PLAIN.config | {"scale_config": {"scale_limit": LIMIT}}
    head = dataclasses.replace(PLAIN, tensors=PLAIN.tensors | {"feature_scale": SCALE}, config=config)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drafters.methods, "__path__", [*drafters.methods.__path__, str(modules)])
        drafters.import_methods()
        yield head.save(tmp_path_factory.mktemp("scaled"))
    del KINDS["scaled"], sys.modules[f"{drafters.methods.__name__}.scaled"]


def test_its_drafts_are_those_of_a_plain_head_with_the_scale_folded_in(narrow, scaled):
    weight = PLAIN.tensors["fc.weight"] * SCALE.clamp(max=LIMIT)
    folded = dataclasses.replace(PLAIN, tensors=PLAIN.tensors | {"fc.weight": weight})
    assert_same_logits(narrow, scaled, folded.reference(narrow))
    llm = unrounded(narrow, scaled, DYNAMIC | {"method": "scaled"})
    assert any(accepted_by(llm, folded.reference(narrow), DYNAMIC))
    with pytest.raises(AssertionError):
        assert_same_logits(narrow, scaled, PLAIN.reference(narrow))


def test_it_is_told_from_the_kind_that_it_builds_on(narrow, heads, scaled):
    assert [EagleDrafterFactory(folder).method for folder in (scaled, heads["eagle3"])] == ["scaled", "eagle3"]
    with pytest.raises(ValueError, match="is a scaled EAGLE-3 head, not an EAGLE-3 head: use ScaledDecodingConfig"):
        LLM(narrow, speculative_config={"model": scaled, "method": "eagle3"})


def test_it_can_take_over_a_kind_that_is_refused(scaled, monkeypatch):
    clues = {"medusa_num_heads": 2}, {"feature_scale": (192,)}
    with pytest.raises(ValueError, match="it is a Medusa head"):
        detect_kind(*clues)
    monkeypatch.setitem(KINDS, "scaled", dataclasses.replace(KINDS["scaled"], supports=("Medusa",)))
    assert detect_kind(*clues).method == "scaled"


def test_the_commands_take_it(narrow, scaled, tmp_path, capsys):
    assert main(["export", str(narrow), "--draft", str(scaled), "--output", str(tmp_path)]) == 0
    assert any('"method": "scaled"' in file.read_text() for file in tmp_path.glob("*.json"))
    assert main(["inspect", str(narrow), "--draft", str(scaled)]) == 0
    assert "draft_input" in capsys.readouterr().out
    main(["check", str(narrow), "--draft", str(scaled), "--max-tokens", "8", "--json"])
    assert json.loads(capsys.readouterr().out)["drafter"]["readings"]
