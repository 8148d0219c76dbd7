"""One test for each fault that has been reported in other engines' hybrid models. A cold, plain engine is the judge."""

import dataclasses
import itertools

import pytest
import torch

from autodeploy import LLM, KvCacheConfig, SamplingParams
from autodeploy.kernels import ops
from autodeploy.transforms.ir.graph import calls
from tests.end_to_end.architectures.trial import TREE
from tests.end_to_end.hybrids.made import save_hybrid
from tests.models import (
    assert_all_pages_free,
    check_cache_after_every_step,
    engine_of,
    outcome,
    random_prompts,
    save_noisy_copy,
    save_tokenizer,
    solo,
    speculative,
)

PAGE = 8
PARAMS = SamplingParams(max_tokens=24, logprobs=2, ignore_eos=True)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = save_hybrid(tmp_path_factory.mktemp("hybrid"))
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def cold(target):
    return LLM(target, kv_cache_config=KvCacheConfig(enable_block_reuse=False))


def drafting(target, length=4, options=None, **engine):
    """The target drafts for itself, so nearly every draft is accepted."""
    options = {"quantization": None, **(options or {})}
    llm = speculative(target, target, length, options, **{"kv_cache_config": {"tokens_per_block": PAGE}} | engine)
    check_cache_after_every_step(llm)
    return llm


def record_steps(llm):
    """Each step's spans, as lists of first row, rows, first index and tree start."""
    runner, steps = engine_of(llm).runner, []
    real = runner.execute
    runner.execute = lambda inputs: steps.append(inputs.spans.tolist()) or real(inputs)
    return steps


def answer(result):
    return list(result.outputs[0].token_ids)


def test_a_step_without_drafts_follows_one_that_accepted_some(target, cold):
    """The schedule stops drafting while a second request runs."""
    long, short = random_prompts(2, 9, 9)
    with drafting(target, None, {"draft_len_schedule": {1: 4, 2: 0}}) as llm:
        engine, steps = engine_of(llm), record_steps(llm)
        real = engine.step

        def step():
            if len(steps) == 3:
                llm.generate_async(short, SamplingParams(max_tokens=3))
            return real()

        engine.step = step
        [result] = llm.generate(long, params := dataclasses.replace(PARAMS, max_tokens=40))
    first_spans = [spans[0] for spans in steps]
    assert any(after[1] == 1 and after[2] > before[2] + 1 for before, after in itertools.pairwise(first_spans[1:]))
    assert [outcome(result)] == solo(cold, [long], params)


def test_a_prompt_as_long_as_a_draft_writes_its_state(target, cold):
    prompts = [random_prompts(1, length, length, seed=length)[0] for length in (1, 4, 5, 6)]
    with drafting(target) as llm:
        results = llm.generate(prompts, PARAMS)
    assert list(map(outcome, results)) == solo(cold, prompts, PARAMS)
    assert all(result.metrics.accepted > 15 for result in results)


@pytest.mark.parametrize("max_num_tokens", [7, 13, 64])
def test_prefix_hits_with_drafts_and_chunks_that_end_within_pages(target, cold, max_num_tokens):
    [prompt] = random_prompts(1, 53, 53)
    prompts = [prompt, prompt, [*prompt[:50], 1, 2, 3], [*prompt[:43], 9]]
    with drafting(target, 3, TREE, max_num_tokens=max_num_tokens) as llm:
        results = [llm.generate(prompt, PARAMS)[0] for prompt in prompts]
    assert list(map(outcome, results)) == solo(cold, prompts, PARAMS)
    assert [result.num_cached_tokens for result in results] == [0, 48, 48, 40]
    assert all(result.metrics.accepted > 12 for result in results), "the drafter's own checkpoint is wrong"


@pytest.mark.parametrize("length", range(14, 18))
def test_a_checkpoint_is_filed_under_its_own_length(target, cold, length):
    """Accepted drafts run past the end of a page, and past the end of the answer."""
    [prompt] = random_prompts(1, 5, 5)
    [whole] = cold.generate(prompt, dataclasses.replace(PARAMS, max_tokens=40))
    tokens = prompt + answer(whole)
    stop = next(at for at in range(length, 40) if tokens[at] not in tokens[len(prompt) : at])
    with drafting(target, 7) as llm:
        llm.generate(prompt, SamplingParams(max_tokens=40, stop_token_ids=[tokens[stop]]))
        [result] = llm.generate(tokens[:33], PARAMS)
    assert result.num_cached_tokens == stop // PAGE * PAGE
    assert [outcome(result)] == solo(cold, [tokens[:33]], PARAMS)


@pytest.mark.parametrize("header", ["", "<think>\n"])
def test_the_next_turn_of_a_chat_hits(target, cold, header):
    """With the default pages. Templates leave the tokens that opened the reasoning out of earlier turns."""
    template = cold.tokenizer.chat_template.replace(">{% endif", "[assistant]" + header + "{% endif")
    chat = [{"role": "user", "content": "Tell me about hybrid models. " * 12 + "Be brief."}]
    with LLM(target) as llm:
        [first] = llm.chat(chat, PARAMS, chat_template=template)
        chat += [{"role": "assistant", "content": "They mix layers."}, {"role": "user", "content": "Why?"}]
        [second] = llm.chat(chat, PARAMS, chat_template=template)
    assert second.num_cached_tokens >= 0.9 * len(first.prompt_token_ids)
    assert [outcome(second)] == solo(cold, [second.prompt_token_ids], PARAMS)


def test_a_step_that_fails_leaves_nothing_behind(target, cold):
    """It has overwritten its slots and its checkpoints by then."""
    [prompt] = random_prompts(1, 30, 30)
    with drafting(target) as llm:
        runner = engine_of(llm).runner
        real = runner.execute

        def fail_after_running(inputs):
            real(dataclasses.replace(inputs, tokens=inputs.tokens * 0))
            raise MemoryError("after the step")

        runner.execute = fail_after_running
        with pytest.raises(MemoryError):
            llm.generate(prompt, PARAMS)
        assert_all_pages_free(llm)
        runner.execute = real
        [result] = llm.generate(prompt, PARAMS)
    assert (result.num_cached_tokens, [outcome(result)]) == (0, solo(cold, [prompt], PARAMS))


def test_a_batch_of_prefill_decode_and_verify_changes_no_bit(target, cold, tmp_path):
    prompts = random_prompts(2, 3, 3) + random_prompts(1, 90, 90)
    params = [PARAMS, dataclasses.replace(PARAMS, speculate=False), PARAMS]
    with speculative(target, save_noisy_copy(target, tmp_path), 3, TREE, max_num_tokens=24) as llm:
        steps = record_steps(llm)
        results = llm.generate(prompts, params)
    assert [7, 1, 16] in [[rows for _, rows, _, _ in spans] for spans in steps]
    assert list(map(outcome, results)) == solo(cold, prompts, params)
    assert 0 < results[0].metrics.accepted < results[0].metrics.drafted


@pytest.mark.parametrize("options", [{"dtype": "bfloat16", "kv_cache_dtype": "float16"}, {"quantization": "int4"}])
def test_states_are_float32_whatever_else_is_rounded(target, options):
    with LLM(target, **options) as llm:
        graph = llm.graphs["target"]
        states = [buffer for name, buffer in graph.named_buffers() if name.startswith(("states_", "drafts_"))]
        assert len(calls(graph, ops.cached_recurrence)) == 2
        assert [state.dtype for state in states] == [torch.float32] * 8
