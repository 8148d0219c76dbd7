"""Each token against a step-by-step reference that is built from transformers' own logits processors."""

import dataclasses

import pytest
import torch

from autodeploy import LLM, SamplingParams
from autodeploy.kernels.ops import noise
from tests.factories.drafters.heads.reference import load_model
from tests.models import outcome, random_prompts, solo, speculative
from tests.runtime.sampling.processors import SETTINGS, is_sampled, processed

PROMPTS = random_prompts(3, 5, 20)
TREE = {"use_dynamic_tree": True, "dynamic_tree_max_topK": 3, "max_total_draft_tokens": 9}


def reference_tokens(model, prompt, params, sample=0):
    generated, stops = [], params.stop_token_ids or []
    while len(generated) < params.max_tokens and not set(generated) & set(stops):
        ids = prompt + generated
        x = processed(model(torch.tensor([ids])).logits[0, -1], prompt, generated, params)
        if is_sampled(params):
            x += noise.gumbel(params.seed, sample, len(ids), torch.arange(256))
        generated.append(int(x.argmax()))
    return generated


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((2**32 - 1,) * 2, (2**32 - 1,) * 2, (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefrys_published_answers(key, counter, expected):
    assert noise.threefry(key, *counter) == expected


def test_every_setting_in_one_batch(tiny):
    torch.set_num_threads(1)
    pairs = [
        (prompt, SamplingParams(max_tokens=16, seed=seed, **fields))
        for fields in SETTINGS
        for seed, prompt in enumerate(PROMPTS)
    ]
    results = LLM(tiny, dtype="float32").generate(*map(list, zip(*pairs, strict=True)))
    assert [result.outputs[0].token_ids for result in results] == [
        reference_tokens(load_model(tiny), *pair) for pair in pairs
    ]
    assert len({tuple(result.outputs[0].token_ids) for result in results}) > 20


@pytest.mark.parametrize("shape", [{}, TREE], ids=["chain", "tree"])
def test_a_model_that_drafts_for_itself_shares_the_noise_and_the_settings(tiny, plain, shape):
    """Its first choice is the target's token, so no step may end on a rejected first draft."""
    llm = speculative(tiny, tiny, 4, {"quantization": None, **shape})
    params = [SamplingParams(max_tokens=24, seed=1, logprobs=1, trace=True, **fields) for fields in SETTINGS]
    results = llm.generate([PROMPTS[0]] * len(params), params)
    assert list(map(outcome, results)) == solo(plain, [PROMPTS[0]] * len(params), params)
    assert all(entry.accepted[0] == 1 for result in results for entry in result.trace)
    assert shape or all(r.metrics.accepted == r.metrics.drafted for r in results[:-1])


def test_a_head_with_its_own_vocabulary_shares_the_noise_by_the_targets_ids(narrow, heads):
    """At a high temperature the noise decides, and the head has every token that the bias leaves."""
    params = SamplingParams(max_tokens=60, temperature=500, seed=1, logit_bias={t: -1e6 for t in range(256) if t % 4})
    [result] = LLM(narrow, speculative_config={"model": heads["eagle3"], "max_draft_len": 3}).generate([1], params)
    assert result.metrics.accepted > 0.9 * result.metrics.drafted


def test_seeds(tiny, tiny_draft, plain):
    seven = SamplingParams(max_tokens=20, temperature=0.8, seed=7, logprobs=1)
    [expected] = solo(plain, PROMPTS[:1], seven)
    others = [dataclasses.replace(seven, seed=seed) for seed in (8, 7 + 2**32, -7, None, None)]
    for length, place in [(1, 0), (3, 2), (6, 5)]:
        results = speculative(tiny, tiny_draft, length).generate(
            [PROMPTS[0]] * 6, [*others[:place], seven, *others[place:]]
        )
        assert outcome(results[place]) == expected
        assert len({tuple(result.outputs[0].token_ids) for result in results}) == 6


def test_several_samples(tiny, tiny_draft):
    torch.set_num_threads(1)
    params = SamplingParams(max_tokens=12, n=4, temperature=1.0, seed=3, stop_token_ids=list(range(20)))
    llm = speculative(tiny, tiny_draft, dtype="float32", max_batch_size=3)
    *earlier, final = llm.generate_async(PROMPTS[0], params, streaming=True)
    expected = [reference_tokens(load_model(tiny), PROMPTS[0], params, sample) for sample in range(4)]
    assert [(out.index, out.token_ids) for out in final.outputs] == list(enumerate(expected))
    assert [result.finished for result in (*earlier, final)] == [False] * (final.metrics.steps - 1) + [True]
    for index, out in enumerate(final.outputs):
        assert "".join(result.outputs[index].text_diff for result in (*earlier, final)) == out.text


@pytest.mark.parametrize("count", [0, 3])
def test_logprobs_are_the_models_own_and_include_the_token(tiny, tiny_draft, count):
    params = SamplingParams(max_tokens=20, temperature=2.0, seed=0, logprobs=count, prompt_logprobs=count)
    llm = speculative(tiny, tiny_draft, dtype="float32", max_num_tokens=7, kv_cache_config={"tokens_per_block": 4})
    result, again = (llm.generate(PROMPTS[0], params)[0] for _ in range(2))
    tokens = PROMPTS[0] + result.outputs[0].token_ids
    expected = load_model(tiny)(torch.tensor([tokens])).logits[0].log_softmax(1)
    first, *ranked = result.prompt_logprobs + result.outputs[0].logprobs
    assert (first, again.prompt_logprobs) == (None, result.prompt_logprobs)
    for token, entries, row in zip(tokens[1:], ranked, expected[:-1], strict=True):
        order = row.argsort(descending=True).tolist()
        assert {t: entry.rank for t, entry in entries.items()} == {
            t: order.index(t) + 1 for t in (*order[:count], token)
        }
        assert all(entry.logprob == pytest.approx(row[t].item(), abs=1e-4) for t, entry in entries.items())
    assert max(len(entries) for entries in ranked) == count + 1


def test_forbidding_every_token_fails_only_that_request(plain):
    doomed = plain.generate_async([1], SamplingParams(n=3, logit_bias=dict.fromkeys(range(256), -torch.inf)))
    assert len(plain.generate([1], SamplingParams(max_tokens=3))[0].outputs[0].token_ids) == 3
    with pytest.raises(FloatingPointError, match="forbid every token"):
        doomed.result()
