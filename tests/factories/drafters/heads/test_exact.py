"""No drafter and no shape of tree changes a token or a logprob."""

import dataclasses
import random

import pytest
import torch

from autodeploy import LLM, AutodeployWarning, KvCacheConfig, SamplingParams
from autodeploy.kernels import native
from tests.factories.drafters.heads.made import EMBEDDING, HEADS, eagle3, save_narrow_target
from tests.factories.drafters.heads.probe import CHAIN, DYNAMIC, SHAPES, STATIC
from tests.models import assert_all_pages_free, engine_of, outcome, random_prompts, save_edited, save_noisy_copy, solo
from tests.oracle import record_steps
from tests.tiers import usually_without

PROMPTS = random_prompts(16)
PARAMS = [SamplingParams(max_tokens=10 + 2 * index, logprobs=1 + index % 3, trace=True) for index in range(16)]
METHODS = ["eagle", "eagle3", "dflash", "draft_model"]


@pytest.fixture(scope="module")
def reference(narrow):
    return LLM(narrow)


@pytest.fixture(scope="module")
def expected(reference):
    return solo(reference, PROMPTS, PARAMS)


@pytest.fixture(scope="module")
def engine(narrow, heads, tmp_path_factory):
    drafters = heads | {"draft_model": save_noisy_copy(narrow, tmp_path_factory.mktemp("noisy"), 0.02)}
    return lambda method, shape, **options: LLM(
        narrow, speculative_config={"model": drafters[method], **shape}, **options
    )


@pytest.mark.parametrize("shape", [*SHAPES, "automatic"])
@pytest.mark.parametrize("method", METHODS)
def test_alone_and_in_batches(engine, expected, method, shape):
    llm, traces = engine(method, SHAPES.get(shape, {})), []
    for size in (1, 2, 5, 16):
        torch.set_num_threads(1 + size % 4)
        results = llm.generate(PROMPTS[:size], PARAMS[:size])
        assert list(map(outcome, results)) == expected[:size]
        traces.append(results[0].trace)
    assert 0 < sum(r.metrics.accepted for r in results) < sum(r.metrics.drafted for r in results)
    assert all(r.metrics.steps + r.metrics.accepted == len(r.outputs[0].token_ids) for r in results)
    assert shape == "automatic" or all(trace == traces[0] for trace in traces)


@pytest.mark.parametrize("seed", usually_without(range(10, 24), range(24)))
def test_random_settings(engine, expected, seed):
    rng = random.Random(seed)
    sizes = {"dynamic_tree_max_topK": rng.randint(1, 8), "max_total_draft_tokens": rng.randint(1, 40)}
    shape = rng.choice([CHAIN, STATIC, DYNAMIC | sizes, DYNAMIC | sizes | {"max_draft_len": None}])
    budget = rng.choice([1, 2, 3, 7, 16, 36, 100])
    cache = KvCacheConfig(max_tokens=rng.choice([160, 300, None]), tokens_per_block=rng.choice([1, 4, 7, 16, 48]))
    options = {"max_num_tokens": budget, "max_batch_size": rng.randint(1, 16), "kv_cache_config": cache}
    llm = engine(METHODS[seed % 4], shape | {"eagle3_one_model": seed % 3 > 0}, **options)
    steps, order = record_steps(llm), rng.sample(range(16), 16)
    params = [dataclasses.replace(PARAMS[i], speculate=i % 5 > 0) for i in order]
    assert list(map(outcome, llm.generate([PROMPTS[i] for i in order], params))) == [expected[i] for i in order]
    assert max(len(step.tokens) for step in steps) <= budget
    assert_all_pages_free(llm)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("method", METHODS)
def test_near_max_seq_len(narrow, engine, method, shape):
    prompts = [[length] * length for length in (*range(52, 64), 3)]
    llm = engine(
        method, SHAPES[shape], max_seq_len=64, kv_cache_config=KvCacheConfig(max_tokens=256, tokens_per_block=1)
    )
    assert list(map(outcome, llm.generate(prompts, PARAMS[15]))) == solo(
        LLM(narrow, max_seq_len=64), prompts, PARAMS[15]
    )


def test_aborts_with_a_tree_leak_nothing(engine, expected):
    llm = engine(
        "eagle3", DYNAMIC, max_num_tokens=16, kv_cache_config=KvCacheConfig(max_tokens=400, tokens_per_block=4)
    )
    streams = [llm.generate_async(PROMPTS[i % 16], PARAMS[i % 16], streaming=True) for i in range(200)]
    for stream in streams[:100:3]:
        next(iter(stream))
        stream.abort()
    for stream in streams[102::3]:
        stream.abort()
    assert all(outcome(streams[i].result()) == expected[i % 16] for i in range(200) if i % 3)
    assert_all_pages_free(llm)


def test_a_spliced_step_is_one_native_call(engine):
    for method in METHODS:
        [executor] = engine_of(engine(method, DYNAMIC)).runner.executors
        assert [isinstance(stage, native.Program) for stage in executor._stages] == [True]


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_a_head_with_a_shorter_context(narrow, reference, method, tmp_path, caplog):
    head = HEADS[method]
    folder = dataclasses.replace(head, config=head.config | {"max_position_embeddings": 32}).save(tmp_path)
    prompts, params = random_prompts(1, 48, 48) + random_prompts(1, 28, 28), PARAMS[5]
    drafting = {"model": folder, "max_draft_len": 2}
    beyond, crossing = LLM(narrow, speculative_config=drafting, max_num_tokens=16).generate(prompts, params)
    assert [outcome(beyond), outcome(crossing)] == solo(reference, prompts, params)
    assert beyond.metrics.drafted == 0 < crossing.metrics.drafted
    assert "past the drafter's 32 positions" in caplog.text
    raised = LLM(narrow, speculative_config=drafting | {"max_model_len": 128})
    assert raised.generate(prompts[0], params)[0].metrics.drafted > 0


@pytest.mark.parametrize("method", ["eagle", "eagle3", "dflash"])
def test_a_head_that_emits_nan(narrow, expected, method, tmp_path):
    head, name = HEADS[method], "layers.0.post_attention_layernorm.weight"
    folder = dataclasses.replace(head, tensors=head.tensors | {name: torch.full((64,), torch.nan)}).save(tmp_path)
    llm = LLM(narrow, speculative_config={"model": folder, **DYNAMIC})
    with pytest.warns(AutodeployWarning, match="drafter's logits are not finite") as caught:
        assert list(map(outcome, llm.generate(PROMPTS, PARAMS))) == expected
    assert len(caught) == 1


@pytest.mark.parametrize("method", METHODS)
def test_free_pages_full_of_nan(engine, expected, method):
    llm = engine(
        method, DYNAMIC, kv_cache_config=KvCacheConfig(max_tokens=512, tokens_per_block=4, enable_block_reuse=False)
    )
    clean = llm.generate(PROMPTS, PARAMS)
    for name, buffer in llm.graphs["step"].named_buffers():
        if "_cache_" in name:
            buffer.fill_(torch.nan)
    results = llm.generate(PROMPTS, PARAMS)
    assert list(map(outcome, results)) == expected
    assert [result.trace for result in results] == [result.trace for result in clean]


def test_a_rejected_branch_full_of_nan(narrow, reference, tmp_path):
    """The target embeds one token as NaN. It never chooses that token, and the head often drafts it."""
    target = save_edited(narrow, tmp_path / "target", lambda w: w["model.embed_tokens.weight"][1].fill_(torch.nan))
    head = eagle3(extra=EMBEDDING)
    head.tensors["d2t"][12] = 1 - 12
    prompts = [[token + 2 for token in prompt if token < 254] for prompt in PROMPTS]
    llm = LLM(target, speculative_config={"model": head.save(tmp_path / "head"), **DYNAMIC})
    results = llm.generate(prompts, PARAMS)
    assert list(map(outcome, results)) == solo(reference, prompts, PARAMS)
    assert any(1 in entry.tokens and entry.accepted for result in results for entry in result.trace)


@pytest.mark.parametrize("name", ["eagle", "eagle3-embedding", "dflash"])
@pytest.mark.parametrize("target_size", [272, 250])
def test_padded_vocabularies(tmp_path, name, target_size):
    target, head = save_narrow_target(tmp_path / "target", vocab_size=target_size), HEADS[name]
    if name == "dflash":
        head = dataclasses.replace(
            head, config=head.config | {"dflash_config": head.config["dflash_config"] | {"mask_token_id": 9}}
        )
    wide = DYNAMIC | {"dynamic_tree_max_topK": 32, "max_total_draft_tokens": 100, "max_draft_len": 2}
    prompts = [[target_size - 1, 3, target_size - 2], [5]]
    results = LLM(target, speculative_config={"model": head.save(tmp_path / "head"), **wide}).generate(
        prompts, PARAMS[9]
    )
    assert list(map(outcome, results)) == solo(LLM(target), prompts, PARAMS[9])
    assert all(result.metrics.accepted for result in results)
