"""Acceptance per position, and the warning of a drafter that does not fit."""

import json
import warnings

import pytest

from autodeploy import AutodeployWarning, SamplingParams
from autodeploy.cli.main import main
from tests.factories.drafters.heads.probe import STATIC
from tests.models import random_prompts, save_noisy_copy, speculative


@pytest.fixture(scope="module")
def useless(tiny, tmp_path_factory):
    return save_noisy_copy(tiny, tmp_path_factory.mktemp("useless"), 1.0)


def warnings_of(llm, **params):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AutodeployWarning)
        for _ in range(2):
            llm.generate(random_prompts(6), SamplingParams(max_tokens=60, **params))
    return [str(warning.message) for warning in caught]


def test_the_counts_per_position_follow_the_trace(tiny, tiny_draft):
    llm = speculative(tiny, tiny_draft, None, STATIC)
    [result] = llm.generate([1, 2, 3], SamplingParams(max_tokens=60, n=2, temperature=0.5, seed=0, trace=True))

    def depth(parents, node):
        return depth(parents, parents[node]) + 1 if node else 0

    depths = [max(depth(entry.parents, node) for node in range(len(entry.parents))) for entry in result.trace]
    runs, metrics = [len(entry.accepted) for entry in result.trace], result.metrics
    assert metrics.drafted_per_position == tuple(sum(depth > at for depth in depths) for at in range(4))
    assert metrics.accepted_per_position == tuple(sum(run > at for run in runs) for at in range(4))
    assert metrics.accepted == sum(metrics.accepted_per_position) > metrics.accepted_per_position[0]


def test_the_engine_warns_once_of_a_drafter_that_does_not_fit(tiny, tiny_draft, useless):
    assert warnings_of(speculative(tiny, tiny_draft)) == []
    assert warnings_of(speculative(tiny, tiny), regex="[a-f]{60}") == []
    assert len(warnings_of(speculative(tiny, useless, None, max_batch_size=1))) == 1  # Although the planner stops it.
    llm = speculative(tiny, useless)
    assert warnings_of(llm, temperature=1.1, top_k=2) == []
    [message] = warnings_of(llm)
    assert "probably mismatched" in message


def test_bench_says_so(tiny, tiny_draft, useless, capsys):
    for drafter, is_poor in ((tiny_draft, False), (useless, True)):
        command = [
            "bench",
            str(tiny),
            "--draft",
            str(drafter),
            "--draft-len",
            "3",
            "--prompt",
            "hi",
            "--max-tokens",
            "118",
        ]
        assert main(command) == 0
        out = capsys.readouterr().out
        assert ("probably mismatched" in out, "Accepted at each position" in out) == (is_poor, True)
        main([*command, "--json"])
        report = json.loads(capsys.readouterr().out)
        first, _, third = report["speculative"]["acceptance_per_position"]
        assert (report["probably_mismatched"], first < 0.1, first >= third) == (is_poor, is_poor, True)
