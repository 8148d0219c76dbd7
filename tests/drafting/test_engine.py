"""An engine whose drafts follow the load."""

import pytest
import transformers

from autodeploy import LLM, KvCacheConfig, SamplingParams
from autodeploy.core.step import Tree
from autodeploy.runtime.drafting.planner import Planner
from tests.drafting.machine import Machine
from tests.heads.probe import DYNAMIC
from tests.models import eager_logits, engine_of, outcome, random_prompts, save_noisy_copy, solo, speculative
from tests.oracle import record_steps

PROMPTS = random_prompts(16, 5, 30)
PARAMS = SamplingParams(max_tokens=90, logprobs=1, trace=True)


def depths_by_batch(steps):
    """For each number of requests, the depths of the trees that were verified."""
    depths = {}
    for step in steps:
        trees = [Tree([], [-1, *(p for p in parents if p >= 0)]) for parents in step.target.parents.tolist()]
        depths.setdefault(len(trees), set()).update(max(tree.depths()) for tree in trees)
    return depths


def drafter_rows(llm):
    """Returns a list that receives, for each step of each request, whether the drafter reads it."""
    engine, reads = engine_of(llm), []
    real = engine.step

    def step(inputs, threads):
        reads.extend(inputs.draft_plans[:, [3, 5]].any(1).tolist())
        return real(inputs, threads)

    engine.step = step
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
    engine_of(llm).drafting.planner.machine = Machine(draft=0.01)
    llm.generate(PROMPTS[0], PARAMS)
    reads = drafter_rows(llm)
    solo(llm, PROMPTS[1:5], PARAMS)
    assert 0 < sum(reads) < 0.15 * len(reads)


def test_the_planner_is_told_the_rows_and_the_times_of_each_part(tiny, tiny_draft, monkeypatch):
    llm, told, given = speculative(tiny, tiny_draft, None), [], Planner.observe
    monkeypatch.setattr(Planner, "observe", lambda self, *seen: (told.append(seen), given(self, *seen)))
    steps = record_steps(llm)
    [result] = llm.generate(PROMPTS[0], PARAMS)
    assert [load.verified for load, _ in told] == [len(step.target.tokens) for step in steps]
    assert [load.first for load, _ in told[1:20]] == [len(entry.accepted) + 1 for entry in result.trace[:19]]
    assert all(seconds.first > 0 and (seconds.later > 0) >= bool(load.later) for load, seconds in told[:20])
    assert {bool(load.later) for load, _ in told} == {True, False}


def test_passes_without_rows_are_skipped(tiny, tiny_draft):
    llm = speculative(tiny, tiny_draft, None)
    llm.generate(PROMPTS[0], SamplingParams(max_tokens=3, speculate=False))
    [executor] = llm._open().executors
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
    real = engine.step

    def step(*args):
        if len(steps) == 3:
            late.append(llm.generate_async(PROMPTS[1], PARAMS))
        return real(*args)

    engine.step = step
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
    assert engine_of(llm).drafting.planner.policy.depth == 0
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
    engine_of(llm).drafting.planner.machine = Machine(knee=1, draft=1)
    llm.generate(PROMPTS[0], PARAMS)
    crowded, *_ = llm.generate(PROMPTS[:9], [relaxed, *[PARAMS] * 8])
    assert (outcome(crowded), crowded.trace) == (outcome(alone), alone.trace)
    assert all(entry.parents == list(range(-1, len(entry.parents) - 1)) for entry in alone.trace)
    assert max(len(entry.tokens) for entry in alone.trace) == 5
    assert alone.metrics.asd_regret > 0
