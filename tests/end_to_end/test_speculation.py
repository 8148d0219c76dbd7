"""Speculation changes the speed and nothing else."""

import random
import shutil

import pytest
import torch
import transformers

from autodeploy import LLM, AutodeployWarning, KvCacheConfig, SamplingParams
from tests.models import (
    as_tensors,
    assert_all_pages_free,
    eager_logits,
    edit_config,
    engine_of,
    outcome,
    random_prompts,
    save_edited,
    save_tiny,
    save_tokenizer,
    solo,
    speculative,
)
from tests.oracle import record_steps
from tests.tiers import usually_without

PROMPTS = random_prompts(16)
PARAMS = [SamplingParams(max_tokens=10 + 2 * index, logprobs=index % 4) for index in range(16)]


@pytest.fixture(scope="module")
def expected(plain):
    outcomes = solo(plain, PROMPTS, PARAMS)
    assert all(len(set(ids)) > 4 for ids, *_ in outcomes)
    return outcomes


@pytest.mark.parametrize("length", [*range(1, 9), None])
def test_every_draft_length_at_every_batch_size(tiny, tiny_draft, expected, length):
    llm = speculative(tiny, tiny_draft, length)
    steps, metrics = record_steps(llm), []
    for size in range(1, 17):
        torch.set_num_threads(1 + size % 4)
        steps.clear()
        results = llm.generate(PROMPTS[:size], PARAMS[:size])
        assert list(map(outcome, results)) == expected[:size]
        assert max(len(step.spans) for step in steps) == size
        metrics += [result.metrics for result in results]
    if length:  # The planner drafts nothing in the largest batch.
        assert sum(r.metrics.accepted for r in results) > 0
    assert 0 < sum(m.accepted for m in metrics) < sum(m.drafted for m in metrics)
    assert all(r.metrics.steps + r.metrics.accepted == len(r.outputs[0].token_ids) for r in results)


@pytest.mark.parametrize("seed", usually_without(range(10, 24), range(24)))
def test_random_settings(tiny, tiny_draft, expected, seed):
    rng = random.Random(seed)
    budget = rng.choice([1, 2, 3, 7, 16, 36, 100])
    cache = KvCacheConfig(max_tokens=rng.choice([96, 200, None]), tokens_per_block=rng.choice([1, 4, 7, 16, 48]))
    options = {"max_num_tokens": budget, "max_batch_size": rng.randint(1, 16), "kv_cache_config": cache}
    llm = speculative(tiny, tiny_draft, rng.randint(1, 8), **options) if seed % 4 else LLM(tiny, **options)
    steps = record_steps(llm)
    torch.set_num_threads(rng.randint(1, 5))
    order = rng.sample(range(16), 16)
    results = llm.generate([PROMPTS[i] for i in order], [PARAMS[i] for i in order])
    assert list(map(outcome, results)) == [expected[i] for i in order]
    assert max(len(step.tokens) for step in steps) <= budget
    assert max(len(step.spans) for step in steps) <= options["max_batch_size"]
    assert_all_pages_free(llm)


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantization": "int8"}])
def test_other_model_options(tiny, tiny_draft, expected, options):
    alone = solo(LLM(tiny, **options), PROMPTS, PARAMS)
    results = speculative(tiny, tiny_draft, max_num_tokens=23, **options).generate(PROMPTS, PARAMS)
    assert list(map(outcome, results)) == alone != expected
    assert sum(result.metrics.accepted for result in results) > 0


@pytest.mark.parametrize("budget", [5, 7, 16, 36, 512])
def test_drafts_are_those_of_an_uncached_pass_of_the_drafter(tiny, tiny_draft, budget):
    drafter = transformers.AutoModelForCausalLM.from_pretrained(tiny_draft)
    llm = speculative(tiny, tiny_draft, 4, {"quantization": None}, dtype="float32", max_num_tokens=budget)
    accepted_counts = set()
    for result in llm.generate(random_prompts(3, 1, 37), SamplingParams(max_tokens=40, trace=True)):
        generated, done = result.outputs[0].token_ids, 1
        for entry in result.trace:
            root, *drafts = entry.tokens
            assert (root, entry.parents) == (generated[done - 1], list(range(-1, len(drafts))))
            assert len(drafts) == min(4, 40 - done - 1)
            assert (
                drafts == eager_logits(drafter, result.prompt_token_ids + generated[:done], drafts).argmax(1).tolist()
            )
            done += len(entry.accepted) + 1
            accepted_counts.add(len(entry.accepted))
        assert done >= 39
    assert {0, 1, 4} <= accepted_counts


def test_a_model_that_drafts_for_itself_is_always_right(tiny):
    llm = speculative(tiny, tiny, 5, {"quantization": None})
    assert all(r.metrics.accepted == r.metrics.drafted > 0 for r in llm.generate(PROMPTS, PARAMS))


def test_one_request_can_opt_out(tiny, tiny_draft):
    both = [SamplingParams(max_tokens=20, logprobs=1, speculate=flag) for flag in (False, True)]
    off, on = speculative(tiny, tiny_draft).generate([PROMPTS[0]] * 2, both)
    assert outcome(off) == outcome(on)
    assert off.metrics.drafted == 0 < on.metrics.accepted


def test_the_step_graph_is_what_runs(tiny, tiny_draft):
    llm = speculative(tiny, tiny_draft)
    engine, compared = engine_of(llm), []
    native = engine.runner.execute

    def both(inputs):
        outputs, through_fx = native(inputs), llm.graphs["step"](*inputs.to(None).values())
        torch.testing.assert_close(through_fx, as_tensors(outputs[:-1]), atol=0, rtol=0)
        compared.append(inputs)
        return outputs

    engine.runner.execute = both
    llm.generate(PROMPTS[:3], PARAMS[:3])
    assert len(compared) > 3


def padded(source, folder, likely):
    def pad(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = torch.cat([tensors[name], tensors[name][:16] * likely])

    return edit_config(save_edited(source, folder, pad), vocab_size=272)


def test_a_drafter_with_a_padded_vocabulary(tiny, tiny_draft, expected, tmp_path):
    results = speculative(tiny, padded(tiny_draft, tmp_path, 9)).generate(PROMPTS, PARAMS)
    assert list(map(outcome, results)) == expected
    assert sum(result.metrics.accepted for result in results) > 100


def test_a_target_with_a_padded_vocabulary(tiny, tiny_draft, tmp_path):
    target, prompts = padded(tiny, tmp_path, 1.1), [*PROMPTS[:15], [271, 3]]
    results = speculative(target, tiny_draft).generate(prompts, PARAMS)
    assert list(map(outcome, results)) == solo(LLM(target), prompts, PARAMS)
    assert max(token for result in results for token in result.outputs[0].token_ids) >= 256
    assert sum(result.metrics.accepted for result in results) > 0


def test_another_tokenizer_is_refused_unless_allowed(tiny, tiny_draft, expected, tmp_path):
    save_tokenizer(shutil.copytree(tiny_draft, tmp_path, dirs_exist_ok=True), swap=[(32, 33)])
    for options in ({}, {"skip_tokenizer_init": True}):
        with pytest.raises(ValueError, match=r"another tokenizer.*id 32 is 'A' to the target and 'B' to the drafter"):
            speculative(tiny, tmp_path, **options)
    llm = speculative(tiny, tmp_path, 3, {"allow_tokenizer_mismatch": True})
    assert list(map(outcome, llm.generate(PROMPTS, PARAMS))) == expected


def test_a_drafter_with_a_shorter_context(tiny, plain, tmp_path, caplog):
    # GPT-2 looks its positions up in a table, so going past the end would be an error.
    llm = speculative(tiny, save_tiny(tmp_path, "gpt2", max_position_embeddings=32), 5, max_num_tokens=16)
    prompts, params = random_prompts(1, 48, 48) + random_prompts(1, 28, 28), SamplingParams(max_tokens=20, logprobs=1)
    beyond, crossing = llm.generate(prompts, params)
    assert [outcome(beyond), outcome(crossing)] == solo(plain, prompts, params)
    assert beyond.metrics.drafted == 0 < crossing.metrics.drafted
    assert "past the drafter's 32 positions" in caplog.text


def test_a_drafter_that_emits_nan_and_a_cache_full_of_it(tiny, tiny_draft, expected, tmp_path):
    broken = save_edited(tiny_draft, tmp_path, lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    llm = speculative(tiny, broken, kv_cache_config=KvCacheConfig(max_tokens=512, tokens_per_block=4))
    caches = [buffer for name, buffer in llm.graphs["step"].named_buffers() if "_cache_" in name]
    assert len(caches) == 16
    for cache in caches:
        cache.fill_(torch.nan)
    with pytest.warns(AutodeployWarning, match="drafter's logits are not finite") as caught:
        assert list(map(outcome, llm.generate(PROMPTS, PARAMS))) == expected
    assert len(caught) == 1
