"""ASD, the thresholds and the ratio test, in the engine."""

import dataclasses

import pytest
import torch

from autodeploy import LLM, SamplingParams
from autodeploy.kernels import ops
from autodeploy.kernels.ops.sampling import Row
from tests.factories.drafters.heads.probe import SHAPES
from tests.factories.drafters.heads.reference import load_model
from tests.models import outcome, random_prompts, save_noisy_copy, solo

PROMPTS = random_prompts(6, 3, 20)
GREEDY = SamplingParams(max_tokens=40, trace=True, logprobs=0)
SAMPLED = dataclasses.replace(GREEDY, temperature=0.7, seed=5)


@pytest.fixture(scope="module")
def engine(tiny, tmp_path_factory):
    draft = save_noisy_copy(tiny, tmp_path_factory.mktemp("rough"), 0.012)
    return lambda shape, **options: LLM(tiny, dtype="float32", speculative_config={"model": draft, **shape}, **options)


def asd(costs, limits):
    """A chain whose drafts have those regrets, or match where one is None. Returns how many are accepted."""
    logits = torch.tensor([[0, -(cost or 0), -9] for cost in (*costs, 0)], dtype=torch.float32)
    drafts = [Row(0, n, n, -1, n - 1, int(cost is not None), len(costs) - n + 1) for n, cost in enumerate(costs, 1)]
    chosen = torch.zeros(len(logits), dtype=torch.int64)
    ops.relax_asd(chosen, logits, torch.tensor([Row(0, 0, 0), *drafts]), torch.tensor([limits], dtype=torch.float32))
    return next((n for n, row in enumerate(drafts) if chosen[n] != row.token), len(drafts))


@pytest.mark.parametrize(
    ("costs", "limits", "accepted"),
    [
        ([0.5, None, 0.25, None], (2, 0.25, 2), 4),
        ([0.5, None, 0.25, None], (0.625, 0.25, 2), 2),  # The budget.
        ([0.5, None, 0.25, None], (0.75, 0.25, 2), 4),
        ([None, None, None, 0.5], (2, 0.25, 2), 3),  # The ratio is per draft still to come.
        ([None, None, 0.5, None], (2, 0.25, 2), 4),
        ([0.0, 0.0, 0.0, None], (2, 0.25, 2), 2),  # A tie is free, but is a mismatch.
        ([0.0, None], (2, 0.25, 0), 0),
        ([torch.inf], (1e30, 1e30, 2), 0),
    ],
)
def test_asds_three_conditions(costs, limits, accepted):
    assert asd(costs, limits) == accepted


@pytest.mark.parametrize("shape", SHAPES)
def test_asd_keeps_to_each_requests_budget_and_reports_what_it_spent(tiny, engine, shape):
    llm, budgets = engine(SHAPES[shape]), [0.3, 1.0, 2.0, 0.3, 1.0, 9.0]
    results = llm.generate(PROMPTS, [dataclasses.replace(GREEDY, asd_budget=budget) for budget in budgets])
    for result, budget in zip(results, budgets, strict=True):
        generated = result.outputs[0].token_ids
        logits = load_model(tiny)(torch.tensor([result.prompt_token_ids + generated[:-1]])).logits[0, -40:]
        regrets = logits.amax(1) - logits[range(40), generated]
        assert 0 < result.metrics.asd_regret <= budget
        assert result.metrics.asd_regret == pytest.approx(regrets.sum().item(), abs=1e-3)
        assert [entries[t].rank > 1 for t, entries in zip(generated, result.outputs[0].logprobs, strict=True)] == (
            regrets > 0
        ).tolist()
        done = 1
        for entry in result.trace:
            *drafts, bonus = regrets[done : done + len(entry.accepted) + 1].tolist()
            assert (bonus, sum(regret > 0 for regret in drafts) <= 2) == (0, True)
            done += len(drafts) + 1
    strict = llm.generate(PROMPTS, GREEDY)
    assert sum(r.metrics.steps for r in results) < sum(r.metrics.steps for r in strict)
    assert {r.acceptance_rule for r in results} | {r.acceptance_rule for r in strict} == {"asd", "exact"}


@pytest.mark.parametrize(
    "knobs", [{"asd_budget": 0}, {"asd_budget": 5, "asd_local_ratio": 0}, {"asd_budget": 5, "asd_max_mismatches": 0}]
)
def test_asd_with_a_knob_at_zero_is_strict(engine, knobs):
    llm = engine(SHAPES["dynamic"])
    assert solo(llm, PROMPTS, dataclasses.replace(GREEDY, **knobs)) == solo(llm, PROMPTS, GREEDY)


RULES = {
    "asd": dataclasses.replace(GREEDY, asd_budget=3.0),
    "ratio_test": dataclasses.replace(SAMPLED, ratio_test=True),
    "thresholds": dataclasses.replace(SAMPLED, threshold_single=0.05, threshold_acc=0.5),
}


@pytest.mark.parametrize("shape", [*SHAPES, "automatic"])
def test_a_named_rule_is_repeatable_in_any_batch_and_leaves_its_neighbours_exact(engine, shape):
    params = [*RULES.values(), SAMPLED, RULES["ratio_test"], GREEDY]
    alone = solo(engine(SHAPES.get(shape, {})), PROMPTS, params)
    crowded = engine(
        SHAPES.get(shape, {}), max_num_tokens=23, kv_cache_config={"max_tokens": 140, "tokens_per_block": 4}
    )
    results = crowded.generate(PROMPTS, params)
    assert list(map(outcome, results)) == alone
    assert [result.acceptance_rule for result in results] == [*RULES, "exact", "ratio_test", "exact"]
    assert all(result.metrics.accepted for result in results)
    assert any(result.metrics.preemptions for result in results)
    assert all(entry.parents == list(range(-1, len(entry.tokens) - 1)) for entry in results[1].trace)


@pytest.mark.parametrize("method", ["eagle", "eagle3", "dflash"])
def test_heads_take_every_rule(narrow, heads, method):
    llm = LLM(narrow, speculative_config={"model": heads[method], **SHAPES["dynamic"]})
    results = llm.generate(PROMPTS[:3], list(RULES.values()))
    assert list(map(outcome, results)) == solo(llm, PROMPTS[:3], list(RULES.values()))
    assert all(result.metrics.accepted for result in results)


def test_the_ratio_test_accepts_all_of_a_perfect_drafter(tiny):
    llm = LLM(tiny, speculative_config={"model": tiny, "quantization": None, "max_draft_len": 4})
    params = dataclasses.replace(RULES["ratio_test"], top_p=0.8, repetition_penalty=1.3)
    assert all(r.metrics.accepted == r.metrics.drafted > 0 for r in llm.generate(PROMPTS, params))


def test_lower_thresholds_accept_more_but_never_what_is_forbidden(engine):
    llm = engine(SHAPES["chain"])

    def accepted(**rule):
        results = llm.generate(PROMPTS, dataclasses.replace(SAMPLED, **rule))
        return sum(r.metrics.accepted for r in results) / sum(r.metrics.drafted for r in results)

    assert accepted(threshold_acc=1) < accepted(threshold_acc=0.2) < accepted(threshold_single=0) == 1
    assert accepted(threshold_single=0, top_k=2) < 1
