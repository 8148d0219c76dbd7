"""The prefix cache and preemption. Drafts are compared too, since the output would hide a wrong draft cache."""

import dataclasses

import pytest

from autodeploy import LLM, KvCacheConfig, SamplingParams
from tests.factories.drafters.heads.probe import CHAIN, DYNAMIC
from tests.models import assert_all_pages_free, outcome, random_prompts, save_noisy_copy, solo
from tests.oracle import record_steps

METHODS = ["eagle", "eagle3", "dflash", "draft_model"]
PARAMS = SamplingParams(max_tokens=24, logprobs=1, trace=True)
[SHARED] = random_prompts(1, 16, 16)


@pytest.fixture(scope="module")
def engine(narrow, heads, tmp_path_factory):
    drafters = heads | {"draft_model": save_noisy_copy(narrow, tmp_path_factory.mktemp("noisy"), 0.02)}

    def build(method, shape=DYNAMIC, cache=None, **options):
        drafting = method and {"model": drafters[method], **shape}
        return LLM(
            narrow,
            speculative_config=drafting,
            kv_cache_config=KvCacheConfig(tokens_per_block=4, **cache or {}),
            **options,
        )

    return build


def seen(result):
    return outcome(result), result.trace


@pytest.mark.parametrize("method", METHODS)
def test_a_hit_gives_the_drafts_of_a_cold_run(engine, method):
    warm, cold = engine(method), engine(method, cache={"enable_block_reuse": False})
    [first] = warm.generate([*SHARED, 1, 2, 3], PARAMS)
    turn = first.prompt_token_ids + first.outputs[0].token_ids + [5, 6]
    diverging = 12 if method.startswith("eagle") else 16  # Entry 15 of an EAGLE head depends on token 16.
    for prompt, reused in [
        ([*SHARED, 9, 2, 3], diverging),
        ([*SHARED, 1, 2, 3], 16),
        (SHARED, 12),
        (turn, 40),
        ([0, *SHARED], 0),
    ]:
        [hit], [miss] = warm.generate(prompt, PARAMS), cold.generate(prompt, PARAMS)
        assert (seen(hit), hit.num_cached_tokens, miss.num_cached_tokens) == (seen(miss), reused, 0)
    assert_all_pages_free(warm)


@pytest.mark.parametrize("method", METHODS)
def test_pages_that_the_drafter_never_saw_serve_only_requests_without_drafts(engine, method):
    llm, prompt, off = engine(method), [*SHARED, 1, 2], dataclasses.replace(PARAMS, speculate=False)
    results = [llm.generate(prompt, params)[0] for params in (off, off, PARAMS, PARAMS, off)]
    assert [result.num_cached_tokens for result in results] == [0, 16, 0, 16, 16]
    assert seen(results[2]) == seen(results[3]) == seen(engine(method).generate(prompt, PARAMS)[0])


@pytest.mark.parametrize("method", METHODS)
def test_a_request_for_one_token_warms_the_drafters_cache_too(engine, method):
    llm, prompt = engine(method), [*SHARED, 1]
    llm.generate(prompt, SamplingParams(max_tokens=1))
    [result] = llm.generate(prompt, PARAMS)
    assert (result.num_cached_tokens, seen(result)) == (16, seen(engine(method).generate(prompt, PARAMS)[0]))


@pytest.mark.parametrize("budget", [7, 512])
def test_requests_that_arrive_together_compute_their_prefix_once(engine, budget):
    llm = engine(None, max_num_tokens=budget)
    steps = record_steps(llm)
    llm.generate([[*SHARED, last, 0] for last in range(5)], SamplingParams(max_tokens=1, n=2))
    assert sum(len(step.tokens) for step in steps) == 16 + 10 * 2


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("method", [None, *METHODS])
def test_preemption(engine, method, reuse):
    prompts = random_prompts(4, 8, 8)
    params = [dataclasses.replace(PARAMS, temperature=0.8 * (i % 2), seed=i, prompt_logprobs=1) for i in range(4)]
    llm, roomy = (
        engine(method, CHAIN, {"max_tokens": 48, "enable_block_reuse": reuse}, max_num_tokens=9),
        engine(method, CHAIN),
    )
    results, alone = (
        llm.generate(prompts, params),
        [roomy.generate(*pair)[0] for pair in zip(prompts, params, strict=True)],
    )
    assert [(seen(r), r.prompt_logprobs) for r in results] == [(seen(r), r.prompt_logprobs) for r in alone]
    assert list(map(outcome, results)) == solo(engine(None), prompts, params)
    assert results[0].metrics.preemptions == 0 < sum(result.metrics.preemptions for result in results)
    assert_all_pages_free(llm)
