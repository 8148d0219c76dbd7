"""An engine whose drafts follow the load."""

import pytest
import transformers

from autodeploy import LLM, KvCacheConfig, SamplingParams
from autodeploy.core.step import Tree
from autodeploy.runtime.model_runner import DrafterSeconds
from autodeploy.runtime.spec_decode.planner import Planner
from autodeploy.runtime.spec_decode.step_timer import StepTimer
from tests.factories.drafters.heads.probe import DYNAMIC
from tests.models import eager_logits, engine_of, outcome, random_prompts, save_noisy_copy, solo, speculative
from tests.oracle import record_steps
from tests.runtime.spec_decode.machine import Machine

PROMPTS = random_prompts(16, 5, 30)
PARAMS = SamplingParams(max_tokens=90, logprobs=1, trace=True)


def depths_by_batch(steps):
    """For each number of requests, the depths of the trees that were verified."""
    depths = {}
    for step in steps:
        trees = [Tree([], [-1, *(p for p in parents if p >= 0)]) for parents in step.parents.tolist()]
        depths.setdefault(len(trees), set()).update(max(tree.depths()) for tree in trees)
    return depths


def drafter_rows(llm):
    """Returns a list that receives, for each step of each request, whether the drafter reads it."""
    engine, reads = engine_of(llm), []
    real = engine.runner.execute

    def step(inputs):
        reads.extend(inputs.draft_plans[:, [3, 5]].any(1).tolist())
        return real(inputs)

    engine.runner.execute = step
    return reads


def test_trees_are_wide_alone_and_gone_in_a_crowd(tiny, tiny_draft, plain):
    llm = speculative(tiny, tiny_draft, None)
    reads, expected = drafter_rows(llm), solo(plain, PROMPTS, PARAMS)
    for _ in range(2):
        [alone] = llm.generate(PROMPTS[0], PARAMS)
        assert outcome(alone) == expected[0]
        assert alone.metrics.accepted > 35
        assert any(len(set(entry.parents)) < len(entry.parents) for entry in alone.trace)
        reads.clear()
        crowd = llm.generate(PROMPTS, PARAMS)
        assert list(map(outcome, crowd)) == expected
        assert sum(result.metrics.drafted for result in crowd) < 0.05 * 16 * 90
        assert sum(reads) < 0.1 * len(reads)


def test_a_useless_drafter_is_hardly_run(tiny, tmp_path):
    llm = speculative(tiny, save_noisy_copy(tiny, tmp_path, 1.0), None)
    engine_of(llm).spec_decode.planner.machine = Machine(draft=0.01)
    llm.generate(PROMPTS[0], PARAMS)
    reads = drafter_rows(llm)
    solo(llm, PROMPTS[1:5], PARAMS)
    assert 0 < sum(reads) < 0.15 * len(reads)


def test_the_planner_is_told_the_rows_and_the_times_of_each_part(tiny, tiny_draft, monkeypatch):
    """The clock is the test's: a step takes a second for each row, and the drafter 1/4 and 1/8 of a second more."""
    llm, told, given = speculative(tiny, tiny_draft, None), [], Planner.observe_step
    monkeypatch.setattr(Planner, "observe_step", lambda self, cost: (told.append(cost), given(self, cost)))
    engine, steps, now = engine_of(llm), record_steps(llm), [100.0]
    real, real_drafter_seconds = engine.runner.execute, engine.runner.drafter_seconds

    def execute(inputs):
        now[0] += len(inputs.tokens) + 0.375
        return real(inputs)

    engine.runner.execute = execute
    engine.runner.drafter_seconds = lambda: DrafterSeconds(len(steps) / 4, len(steps) / 8)
    engine.spec_decode.timer = StepTimer(engine.runner, lambda: now[0])
    [result] = llm.generate(PROMPTS[0], PARAMS)
    assert [cost.target_rows for cost in told] == [len(step.tokens) for step in steps]
    assert [cost.target_seconds for cost in told[:20]] == [len(step.tokens) for step in steps[:20]]
    assert {(cost.first_pass_seconds, cost.later_pass_seconds) for cost in told[:20]} == {(0.25, 0.125)}
    assert [cost.first_pass_rows for cost in told[1:20]] == [len(entry.accepted) + 1 for entry in result.trace[:19]]
    assert {bool(cost.later_pass_rows) for cost in told} == {True, False}
    assert min(real_drafter_seconds()) > 0


def test_in_a_crowd_few_sequences_even_look_for_drafts(tiny, monkeypatch):
    llm, lookups, real = LLM(tiny, speculative_config="auto"), [], Planner.observe_trees
    monkeypatch.setattr(Planner, "observe_trees", lambda self, *trees: lookups.extend(trees[0]) or real(self, *trees))
    results = llm.generate(PROMPTS, SamplingParams(max_tokens=90, temperature=1, seed=0, n=2))
    assert 0 < len(lookups) <= 90
    assert sum(result.metrics.drafted for result in results) == 0


def test_only_proposed_tokens_count_as_drafted(tiny):
    """No token comes twice, so the text has nothing to propose."""
    params = SamplingParams(max_tokens=100, frequency_penalty=2, presence_penalty=2, logit_bias={1: -100}, trace=True)
    [result] = LLM(tiny, speculative_config="auto").generate([1], params)
    assert len(set(result.outputs[0].token_ids)) == 100
    assert (result.metrics.drafted, result.trace) == (0, [])


def test_passes_without_rows_are_skipped(tiny, tiny_draft):
    llm = speculative(tiny, tiny_draft, None)
    llm.generate(PROMPTS[0], SamplingParams(max_tokens=3, speculate=False))
    [executor] = engine_of(llm).runner.executors
    seconds = executor.kernel_seconds()
    assert seconds["grow_trees"] == seconds["rank_drafts"] == 0 < seconds["select_trees"]


@pytest.mark.parametrize("method", ["draft_model", "eagle3", "dflash", "ngram"])
def test_max_concurrency_and_the_schedule_are_honoured(narrow, heads, method):
    source = {"method": "ngram"} if method == "ngram" else {"model": heads.get(method, narrow)}
    params = [SamplingParams(max_tokens=10 + 16 * index) for index in range(6)]
    prompts, accepted = PROMPTS[5::-1], 0
    expected = solo(LLM(narrow), prompts, params)
    for options, deepest in [
        ({"draft_len_schedule": {"1": 3, 3: 1, 5: 0}}, [3, 3, 1, 1, 0, 0]),
        ({"max_draft_len": 2, "max_concurrency": 3}, [2, 2, 2, 0, 0, 0]),
        ({"max_concurrency": 1}, [None, 0, 0, 0, 0, 0]),
    ]:
        llm = LLM(narrow, speculative_config=source | options)
        steps = record_steps(llm)
        results = llm.generate(prompts, params)
        assert list(map(outcome, results)) == expected
        seen = {size: max(depths) for size, depths in depths_by_batch(steps).items()}
        assert seen == {size: seen[1] if depth is None else depth for size, depth in enumerate(deepest, 1)}
        assert results[-1].metrics.drafted > 0
        accepted += results[-1].metrics.accepted
    assert accepted > 0


def test_a_tree_is_cut_when_the_batch_grows(tiny, tiny_draft):
    llm = LLM(tiny, speculative_config={"model": tiny_draft, "draft_len_schedule": {1: 4, 2: 1}, **DYNAMIC})
    steps, engine, late = record_steps(llm), engine_of(llm), []
    real = engine.runner.execute

    def step(*args):
        if len(steps) == 3:
            late.append(llm.generate_async(PROMPTS[1], PARAMS))
        return real(*args)

    engine.runner.execute = step
    llm.generate(PROMPTS[0], PARAMS), late[0].result()
    assert max(depths_by_batch(steps)[2]) == 1 < max(depths_by_batch(steps)[1])


@pytest.mark.parametrize("budget", [7, 512])
def test_after_a_pause_the_drafts_are_those_of_an_uncached_pass(tiny, tiny_draft, budget):
    drafter = transformers.AutoModelForCausalLM.from_pretrained(tiny_draft)
    options = {"dtype": "float32", "max_num_tokens": budget, "kv_cache_config": KvCacheConfig(tokens_per_block=4)}
    llm = speculative(tiny, tiny_draft, 3, {"quantization": None, "max_concurrency": 1}, **options)
    [prompt] = random_prompts(1, 21, 21)
    llm.generate(prompt, SamplingParams(max_tokens=2, speculate=False))  # Its pages lack the drafter's entries.
    _, result = llm.generate([[1], prompt], [SamplingParams(max_tokens=30), PARAMS])
    assert result.num_cached_tokens == 20
    assert result.metrics.steps - len(result.trace) >= 29
    generated = result.outputs[0].token_ids
    done = 90 - sum(len(entry.accepted) + 1 for entry in result.trace)
    done -= result.trace[0].tokens[0] != generated[done - 1]  # The last token may have had a step of its own.
    for entry in result.trace:
        root, *drafts = entry.tokens
        assert root == generated[done - 1]
        assert drafts == eager_logits(drafter, prompt + generated[:done], drafts).argmax(1).tolist()
        done += len(entry.accepted) + 1
    assert result.metrics.accepted > 10


def test_an_idle_drafter_comes_back_although_prompts_take_many_steps(tiny, tiny_draft):
    llm = speculative(tiny, tiny_draft, None, max_num_tokens=16)
    solo(llm, PROMPTS[:3], SamplingParams(max_tokens=90, regex="[a-f]*", ignore_eos=True))
    assert engine_of(llm).spec_decode.planner.policy.drafter_saving == 0
    results = [llm.generate(prompt, SamplingParams(max_tokens=30))[0] for prompt in random_prompts(40, 80, 90)]
    assert sum(result.metrics.accepted for result in results[-5:]) > 40


def test_a_prefix_is_read_by_the_drafter_only_once(tiny, tiny_draft):
    llm, [prompt] = speculative(tiny, tiny_draft, 3, {"max_concurrency": 1}), random_prompts(1, 70, 70)
    llm.generate(prompt, SamplingParams(max_tokens=2, speculate=False))
    steps = record_steps(llm)
    first, second = (llm.generate(prompt, SamplingParams(max_tokens=20, trace=True))[0] for _ in range(2))
    assert [len(step.draft_backlog) for step in steps if len(step.draft_backlog)] == [64]
    assert first.trace == second.trace


@pytest.mark.parametrize("source", ["model", "auto"])
def test_asd_keeps_a_fixed_length_whatever_the_costs_and_the_load(narrow, heads, source):
    llm = LLM(narrow, speculative_config={"model": heads["eagle3"]} if source == "model" else "auto")
    relaxed = SamplingParams(max_tokens=40, asd_budget=3.0, trace=True)
    [alone] = llm.generate(PROMPTS[0], relaxed)
    engine_of(llm).spec_decode.planner.machine = Machine(knee=1, draft=1)
    llm.generate(PROMPTS[0], PARAMS)
    crowded, *_ = llm.generate(PROMPTS[:9], [relaxed, *[PARAMS] * 8])
    assert (outcome(crowded), crowded.trace) == (outcome(alone), alone.trace)
    assert all(entry.parents == list(range(-1, len(entry.parents) - 1)) for entry in alone.trace)
    assert max(len(entry.tokens) for entry in alone.trace) == 5
    assert alone.metrics.asd_regret > 0
