"""What a step launches after its output layer, and which variant of the step its requests get."""

import pytest

from autodeploy import SamplingParams
from autodeploy.core.step_inputs import Axis
from autodeploy.runtime.gpu import runner
from autodeploy.runtime.gpu.blank_steps import blank_step
from autodeploy.runtime.gpu.buckets import Buckets, Variant, variant_of
from autodeploy.runtime.gpu.program import Program
from autodeploy.runtime.gpu.step_shapes import StepLimits
from autodeploy.transforms.fuse.acceptance import fuse_acceptance
from autodeploy.transforms.step.splice import splice
from tests.kernels.triton.compile_ahead import META, large_step
from tests.models import save_tiny
from tests.runtime.gpu.emulation import emulated
from tests.runtime.gpu.engine_checks import on_gpu
from tests.runtime.gpu.launches import noting_launches

GREEDY = Variant(0, 0, 0, truncates=False, samples=False, has_named_rules=False, has_drafts=False)
SAMPLED = GREEDY._replace(samples=True)
ARGMAX = ["_best_keys", "_argmax"]
NOISE = ["_best_keys", "_add_noise"]
TRUNCATION = ["_begin", *["_weigh"] * 4, "_gather", "_settle", "_cut"]
LOGPROBS = ["_rank_blocks", "_rank", "_score_blocks", "_token_logprobs"]
_QUEUE = Program._queue


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    target = save_tiny(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1)
    with emulated():
        return on_gpu(target, max_num_tokens=2, transforms={"check": False})


def launches_by_op(step, rows, variant, monkeypatch):
    """Triton's kernels and every other op that does work, listed under each op of the graph that launches any."""
    launches, by_op = [], []

    def queue_and_list(self, node, *args):
        _QUEUE(self, node, *args)
        by_op.extend((node, name) for name in launches)
        launches.clear()

    monkeypatch.setattr(Program, "_queue", queue_and_list)
    program = Program(step, META)
    inputs = blank_step(program.input_names, Buckets(512, 256), {Axis.ROWS: rows, Axis.NODES: rows}, META)
    with noting_launches(launches.append, with_empty_results=False):
        runner.queue_step([program], inputs, variant, keeps_logits=False)
    return by_op


def outside_the_models(by_op):
    return [name for node, name in by_op if "graph" not in node.meta]


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        (GREEDY, [*ARGMAX, "_accept"]),
        (SAMPLED, [*NOISE, *ARGMAX, "_accept"]),
        (SAMPLED._replace(truncates=True), [*TRUNCATION, *NOISE, *ARGMAX, "_accept"]),
        (GREEDY._replace(ranked=8), [*ARGMAX, "_accept", *LOGPROBS]),
        (SAMPLED._replace(ranked=8), ["_restrict", *NOISE, *ARGMAX, "_accept", *LOGPROBS]),
    ],
)
def test_a_plain_step_launches_only_what_its_requests_need(llm, monkeypatch, variant, expected):
    assert outside_the_models(launches_by_op(llm.graphs["step"], 1, variant, monkeypatch)) == expected


def test_processed_logprobs_cost_two_launches_in_a_step_that_has_logprobs(llm, monkeypatch):
    step = splice({"target": llm.graphs["target"]}, None, trees=False, logprobs_mode="processed_logprobs")
    fuse_acceptance(step, None)
    assert outside_the_models(launches_by_op(step, 1, SAMPLED, monkeypatch)) == [*NOISE, *ARGMAX, "_accept"]
    launches = outside_the_models(launches_by_op(step, 1, SAMPLED._replace(ranked=8), monkeypatch))
    assert launches == ["_restrict", "_best_keys", "_keep_processed", *NOISE, *ARGMAX, "_accept", *LOGPROBS]


def test_a_level_of_greedy_drafts_takes_six_launches_beside_its_pass(monkeypatch):
    step = large_step()
    launches = outside_the_models(launches_by_op(step, 16, GREEDY._replace(passes=5, has_drafts=True), monkeypatch))
    level = ["_describe", "_restrict", "_rank_blocks", "_rank", "_grow", "_pack"]
    drafting = ["_begin_draft", "_pack", "_plant", *level * 5, "_select"]
    launches = [name for name in launches if name != "index_select.default"]  # It gathers the head's hidden states.
    assert launches == [*ARGMAX, "_accept", "commit_path.default", *drafting]
    launches = outside_the_models(launches_by_op(step, 1, GREEDY, monkeypatch))
    assert launches == [*ARGMAX, "_accept", "_begin_draft", "_pack", "_plant", "_select"]


@pytest.mark.parametrize(
    ("settings", "decoding"),
    [
        ({"temperature": 0}, GREEDY),
        ({"temperature": 1}, SAMPLED),
        ({"temperature": 1, "top_p": 0.9}, SAMPLED._replace(truncates=True)),
        ({"temperature": 0, "logprobs": 0}, GREEDY._replace(ranked=8)),
    ],
)
def test_a_request_gets_its_variant_and_the_common_ones_are_captured(llm, monkeypatch, settings, decoding):
    variants = []
    monkeypatch.setattr(runner, "variant_of", lambda step: variants.append(variant_of(step)) or variants[-1])
    with emulated():
        llm.generate([1, 2], SamplingParams(max_tokens=3, ignore_eos=True, **settings))
    assert variants == [decoding._replace(samples=True), decoding, decoding]
    captured = {(sizes[Axis.ROWS], variant) for sizes, variant in StepLimits(2, 1, 4, 1, 1, 0, False).common(2)}
    assert ({(2, variants[0]), (1, decoding)} <= captured) == ("logprobs" not in settings)


@pytest.mark.parametrize(
    ("table", "row", "field"),
    [("asd_limits", [1, 1, 1], "has_named_rules"), ("settings", [0, 0, 2], "has_named_rules"),
     ("spans", [0, 2, 7, 7], "has_drafts")],
)  # fmt: skip
def test_one_request_among_others_decides_a_variant(table, row, field):
    step = Buckets(8, 4).blank({Axis.ROWS: 4, Axis.SEQUENCES: 2}, [])
    assert variant_of(step) == GREEDY
    getattr(step, table)[1, : len(row)] = row
    assert variant_of(step) == GREEDY._replace(**{field: True})
