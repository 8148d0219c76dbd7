"""Stops, limits and rollback, with a drafter that is right or wrong on demand."""

import itertools
import shutil

import pytest

from autodeploy import LLM, KvCacheConfig, SamplingParams
from tests.models import assert_all_pages_free, outcome, random_prompts, save_tiny, solo, speculative
from tests.oracle import chain, install_oracle, last_branch, wrong

PROMPTS = [[first, *rest] for first, rest in enumerate(random_prompts(3, 5, 20))]
PARAMS = SamplingParams(max_tokens=30, logprobs=2)


def with_oracle(folder, grow, prompts=PROMPTS, **options):
    sequences = [
        r.prompt_token_ids + r.outputs[0].token_ids
        for r in LLM(folder, **options).generate(prompts, SamplingParams(max_tokens=40, ignore_eos=True))
    ]
    llm = speculative(folder, folder, 1, **options)
    install_oracle(llm, sequences, grow)
    return llm


def with_eos(source, folder, token):
    shutil.copytree(source, folder)
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": [{token}]}}')
    return folder


@pytest.mark.parametrize("index", range(12))
def test_eos_inside_an_accepted_run(tiny, plain, tmp_path, index):
    reference = plain.generate(PROMPTS[0], PARAMS)[0].outputs[0].token_ids
    kept = reference[: reference.index(reference[index]) + 1]
    llm = with_oracle(with_eos(tiny, tmp_path / "model", kept[-1]), lambda future: chain(future[:5]))
    stopped, unstopped = llm.generate([PROMPTS[0]] * 2, [PARAMS, SamplingParams(max_tokens=30, ignore_eos=True)])
    ids, text, logprobs, _, finish_reason, stop_reason = outcome(stopped)
    assert (ids, len(logprobs), finish_reason, stop_reason) == (kept, len(kept), "stop", None)
    assert text == plain.tokenizer.decode(kept[:-1])
    assert stopped.metrics.accepted == len(kept) - 1 - (len(kept) - 1) // 6
    assert unstopped.outputs[0].token_ids == reference


def test_a_stop_token_is_named_and_outlives_ignore_eos(plain):
    reference = plain.generate(PROMPTS[0], PARAMS)[0].outputs[0].token_ids
    out = plain.generate(PROMPTS[0], SamplingParams(stop_token_ids=[reference[4]], ignore_eos=True))[0].outputs[0]
    assert (out.token_ids, out.stop_reason) == (reference[: reference.index(reference[4]) + 1], reference[4])


def test_a_false_eos_among_the_drafts_ends_nothing(tiny, plain, tmp_path):
    expected = solo(plain, PROMPTS, PARAMS)
    unused = min(set(range(256)).difference(*(ids for ids, *_ in expected)))
    llm = with_oracle(
        with_eos(tiny, tmp_path / "model", unused), lambda future: chain([*future[:1], unused, *future[2:4]])
    )
    assert list(map(outcome, llm.generate(PROMPTS, PARAMS))) == expected


def test_drafts_never_overshoot_max_tokens(tiny, plain):
    llm = with_oracle(tiny, lambda future: chain(future[:4]))
    for count in range(1, 11):
        params = SamplingParams(max_tokens=count, logprobs=1)
        [result] = llm.generate(PROMPTS[0], params)
        assert [outcome(result)] == solo(plain, PROMPTS[:1], params)
        assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (count, "length")
        assert result.metrics.steps == 1 + (count + 3) // 5


def test_each_request_accepts_its_own_length(tiny, plain):
    right = itertools.cycle([0, 2, 4, 4])

    def grow(future):
        count = next(right)
        return chain(future[:count] + [wrong(token) for token in future[count:4]])

    assert list(map(outcome, with_oracle(tiny, grow).generate(PROMPTS, PARAMS))) == solo(plain, PROMPTS, PARAMS)


@pytest.mark.parametrize(("model_type", "overrides"), [("llama", {}), ("mistral", {"sliding_window": 8})])
def test_a_tree_keeps_its_last_branch(tmp_path, model_type, overrides):
    folder = save_tiny(tmp_path, model_type, **overrides)
    llm = with_oracle(folder, last_branch, kv_cache_config=KvCacheConfig(tokens_per_block=4))
    results = llm.generate(PROMPTS, SamplingParams(max_tokens=30, logprobs=2, trace=True))
    assert list(map(outcome, results)) == solo(LLM(folder), PROMPTS, PARAMS)
    assert all(entry.accepted == [3, 6, 9, 12] for result in results for entry in result.trace)
    assert_all_pages_free(llm)


@pytest.mark.parametrize("tree", [False, True])
def test_near_max_seq_len(tiny, tiny_draft, tree):
    prompts = [[length] * length for length in (*range(56, 64), 3)]
    options = {"max_seq_len": 64, "kv_cache_config": KvCacheConfig(max_tokens=256, tokens_per_block=4)}
    llm = with_oracle(tiny, last_branch, prompts, **options) if tree else speculative(tiny, tiny_draft, 5, **options)
    results = llm.generate(prompts, PARAMS)
    assert list(map(outcome, results)) == solo(LLM(tiny, max_seq_len=64), prompts, PARAMS)
    assert [len(result.outputs[0].token_ids) for result in results] == [*range(8, 0, -1), 30]
    with pytest.raises(ValueError, match=r"65 tokens, and max_seq_len \(max_model_len\) allows 64"):
        llm.generate([1] * 65)
