"""What one request costs does not grow with its neighbours, nor faster than its size."""

import pytest

from autodeploy import LLM, SamplingParams
from autodeploy.base.errors import PromptTooLongError
from autodeploy.runtime import step_budget
from autodeploy.runtime.output import builder
from autodeploy.text.prompts import PromptEncoder
from tests.models import engine_of, outcome, random_prompts
from tests.tokenizer_kinds import VOCAB_SIZE, byte_level


def watch_steps(llm, watch):
    runner = engine_of(llm).runner
    execute = runner.execute

    def watched(inputs):
        watch(inputs)
        return execute(inputs)

    runner.execute = watched


@pytest.mark.parametrize("drafts", [{}, {"max_draft_len": 2}], ids=["planned", "fixed"])
def test_wide_logprobs_do_not_widen_their_neighbours_rows(tiny, tiny_draft, plain, monkeypatch, drafts):
    prompts = random_prompts(6, 30, 60)
    fields = [{"logprobs": -1}, {}, {"prompt_logprobs": 1}, {"prompt_logprobs": -1}, {"logprobs": 2}, {"logprobs": -1}]
    params = [SamplingParams(max_tokens=8, **settings) for settings in fields]
    expected = plain.generate(prompts, params)

    monkeypatch.setattr(step_budget, "MAX_STEP_LOGPROBS", 4 * 256)
    llm, sizes = LLM(tiny, speculative_config={"model": tiny_draft, **drafts}), []
    watch_steps(llm, lambda step: sizes.append(len(step.logprob_counts) * max(step.logprob_counts.tolist(), default=0)))
    results = llm.generate(prompts, params)
    assert [(outcome(result), result.prompt_logprobs) for result in results] == [
        (outcome(result), result.prompt_logprobs) for result in expected
    ]
    assert max(sizes) == 4 * 256


def test_only_running_samples_have_a_copy_of_the_prompt(tiny):
    llm, copies = LLM(tiny, max_batch_size=4), []
    client = llm.engine_client
    params = SamplingParams(n=40, max_tokens=2, temperature=1, regex="a+")
    sequences, stream = client.prepare(client.encoder.encode("hello" * 10), params, streaming=False)
    watch_steps(llm, lambda _: copies.append(sum(sequence._buffer is not None for sequence in sequences)))
    client.submit(sequences)
    assert {out.text for out in stream.result().outputs} == {"aa"}
    assert max(copies) == 4
    assert not any(sequence.constraint for sequence in sequences)


def test_a_stream_looks_at_each_sample_only_when_it_changes(plain, monkeypatch):
    looks = []
    real = builder._Completion.snapshot
    monkeypatch.setattr(
        builder._Completion, "snapshot", lambda *args, **kwargs: looks.append(1) or real(*args, **kwargs)
    )
    params = SamplingParams(n=100, max_tokens=3, temperature=1, seed=0)
    streamed = [[] for _ in range(100)]
    for result in plain.generate_async([1], params, streaming=True):
        for out in result.outputs:
            streamed[out.index] += out.token_ids_diff
    assert len(looks) <= 100 + 2 * 300
    assert streamed == [out.token_ids for out in plain.generate([1], params)[0].outputs]
    assert (result.finished, result.metrics.steps) == (True, 300)


@pytest.mark.parametrize(("length", "most_tokenised"), [(2_000_000, 0), (1_000_000, 140_000)])
def test_an_overlong_prompt_is_not_tokenised_whole(length, most_tokenised):
    tokenizer, tokenised = byte_level(), []
    encode = tokenizer.encode
    tokenizer.encode = lambda text, **options: tokenised.append(len(text)) or encode(text, **options)
    encoder = PromptEncoder(tokenizer, VOCAB_SIZE, 100_000)
    with pytest.raises(PromptTooLongError):
        encoder.encode("1" * length)
    assert sum(tokenised) <= most_tokenised


def test_a_long_prompt_that_just_fits_is_tokenised_as_a_whole():
    tokenizer, text = byte_level(), "say no " * 10_000
    ids = tokenizer.encode(text)
    assert PromptEncoder(tokenizer, VOCAB_SIZE, len(ids) + 1).encode(text).token_ids == ids


def test_an_unknown_field_cannot_be_assigned():
    params = SamplingParams()
    params.max_tokens = 2
    for name, advice in (("max_token", "Did you mean 'max_tokens'"), ("guided_json", "Use structured_outputs")):
        with pytest.raises(ValueError, match=advice):
            setattr(params, name, 2)
