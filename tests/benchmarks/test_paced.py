"""The stand-in's timeline and outputs, and that the paced cases run. No test depends on how long anything takes."""

import dataclasses
import json
import math
from types import SimpleNamespace

import pytest
import torch

from autodeploy import LLM, SamplingParams
from benchmarks.gpu_check import busy
from benchmarks.paced import device, patches
from benchmarks.paced.cases import CASES
from benchmarks.paced.measure import measure
from benchmarks.paced.meter import Metered, read_totals
from benchmarks.paced.model import TINY, save_model
from benchmarks.paced.setup import Pace, Setup

PACE = Pace(step_seconds=1e-4, pass_seconds=1e-5, acceptance=0.7)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("paced"), 4096, **TINY)


class Clock:
    """It moves only when it is told to."""

    def __init__(self):
        self.wall = self.cpu = 0.0

    def perf_counter(self):
        return self.wall

    def thread_time(self):
        return self.cpu

    def sleep(self, seconds):
        self.wall += seconds

    def compute(self, seconds):
        self.wall += seconds
        self.cpu += seconds


@pytest.fixture
def rig(tmp_path, monkeypatch):
    """Its steps occupy the device for 10 s, and cost the stand-in 100 s of CPU time."""

    def start():
        replay()
        return metered.download(torch.zeros(1))

    monkeypatch.setattr(device, "time", clock := Clock())
    stream = device.Stream()
    metered = Metered(device.PacedDevice(stream), tmp_path / "totals", lambda: stream.stopped_seconds)
    replay = metered.capture(lambda: stream.launch(lambda: (clock.compute(100), stream.occupy(10))))
    return SimpleNamespace(start=start, host_works=clock.compute, totals=lambda: read_totals(tmp_path / "totals"))


def test_the_device_waits_for_a_host_that_does_not_run_ahead(rig):
    for _ in range(3):
        rig.start()()
        rig.host_works(4)
    assert rig.totals()[:3] == (10 + 14 + 14, 30, 300)


@pytest.mark.parametrize(("host_seconds", "seconds"), [(4, 30), (13, 10 + 10 + 13)])
def test_running_ahead_hides_a_host_that_is_faster_than_the_device(rig, host_seconds, seconds):
    wait = rig.start()
    for _ in range(3):
        following = rig.start()
        wait()
        rig.host_works(host_seconds)
        wait = following
    assert rig.totals()[:2] == (seconds, 30)


def test_a_step_whose_results_are_not_read_is_not_busy(rig):
    rig.start()()
    rig.start()
    rig.start()()
    assert rig.totals()[:2] == (30, 20)


def answers(model, folder, case, **params):
    options = dataclasses.replace(CASES[case], clients=8).engine_options(model)
    with patches.applied(Setup(folder / "totals", model.vocab_size, PACE)), LLM(model.target, **options) as llm:
        each = [SamplingParams(temperature=1, seed=2**40 * seed + 12345, **params) for seed in range(1, 9)]
        return llm.generate([[300, 301]] * len(each), each)


def test_drafts_are_accepted_at_the_given_rate_and_change_no_token(model, tmp_path):
    plain, chain, planned = (answers(model, tmp_path, name, max_tokens=400) for name in ("plain", "chain", "planner"))
    for drafted in chain, planned:
        assert [each.outputs[0].token_ids for each in drafted] == [each.outputs[0].token_ids for each in plain]
    tokens_per_step = 400 * len(chain) / sum(each.metrics.steps for each in chain)
    assert tokens_per_step == pytest.approx(sum(PACE.acceptance**depth for depth in range(4)), rel=0.05)


def test_its_tokens_follow_a_schema(model, tmp_path):
    schema = CASES["schemas"].json_schema
    for answer in answers(model, tmp_path, "schemas", max_tokens=1500, json_schema=schema):
        assert list(json.loads(answer.outputs[0].text)) == schema["required"]


@pytest.mark.parametrize("name", ["churn", pytest.param("served", marks=pytest.mark.thorough)])
def test_a_load_is_measured(model, name):
    found = measure(dataclasses.replace(CASES[name], clients=4), model, PACE, seconds=0, steps=20)
    assert found.busy_step_seconds == pytest.approx(PACE.step_seconds, rel=1e-3)
    assert found.totals.steps >= 20 and found.tokens > 0


def test_the_gpus_section_skips_the_cases_that_it_has_no_time_for(capsys):
    busy.run_cases(-math.inf, emulate=False)
    rows = map(json.loads, capsys.readouterr().out.splitlines())
    skipped = "skipped: no time is left; pass --sections busy"
    assert {row["figure"]: row["value"] for row in rows} == {case.title: skipped for case in CASES.values()}
