"""What was released keeps working. The files in tests/data/release-* were written by that commit, and never change."""

import json
import re

import pytest

from tests.paths import TEST_DATA
from tests.release.interface import interface
from tests.release.tokens import REAL_MODELS, TINY_MODELS, answers, token_ids

# The lines that CHANGELOG.md withdraws, with their upgrade step: the places of `EngineArgs`' fields after `model`.
WITHDRAWN = re.compile(r"autodeploy\.EngineArgs\((?!model\)|self\))\w+\) at \d+")


def test_nothing_public_has_gone(tiny):
    released = {line for file in TEST_DATA.glob("release-*/interface.json") for line in json.loads(file.read_text())}
    assert released
    assert [line for line in sorted(released - set(interface(tiny))) if not WITHDRAWN.fullmatch(line)] == []


@pytest.mark.parametrize("name", [*TINY_MODELS, *REAL_MODELS])
def test_greedy_and_seeded_token_ids_are_those_of_the_release(name, tmp_path):
    released = json.loads((TEST_DATA / "release-69d4cc0" / "tokens.json").read_text())
    assert token_ids(answers(name, tmp_path, speculative_config="auto")) == released[name]
