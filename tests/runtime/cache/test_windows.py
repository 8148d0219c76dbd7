"""Sliding-window and chunked layers free the pages behind them, and no output or draft can tell."""

import dataclasses

import pytest
import torch

from autodeploy import LLM, KvCacheConfig, SamplingParams
from tests.factories.drafters.heads.made import HEADS
from tests.factories.drafters.heads.probe import CHAIN, DYNAMIC
from tests.models import (
    assert_all_pages_free,
    bytes_held,
    check_cache_after_every_step,
    engine_of,
    outcome,
    random_prompts,
    save_noisy_copy,
    save_tiny,
)
from tests.runtime.targets import save_target

PARAMS = SamplingParams(max_tokens=30, logprobs=1, trace=True)
WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention"]}


def cache_bytes(llm):
    return sum(buffer.nbytes for name, buffer in llm.graphs["step"].named_buffers() if "_cache_" in name)


def test_a_model_with_only_windows_holds_no_more_at_16000_tokens_than_at_1000(tmp_path):
    folder = save_tiny(tmp_path, "mistral", sliding_window=128, max_position_embeddings=16_384, num_hidden_layers=1)
    found = []
    for length in (1000, 16_000):
        llm = LLM(folder, max_seq_len=length + 32, max_num_tokens=128, max_batch_size=1, enable_prefix_caching=False)
        engine, held = engine_of(llm), []
        real = engine.runner.execute
        engine.runner.execute = lambda inputs, real=real, held=held, kv_cache=engine.kv_cache: (
            held.append(bytes_held(kv_cache)) or real(inputs)
        )
        [result] = llm.generate(random_prompts(1, length, length), SamplingParams(max_tokens=32))
        assert len(result.outputs[0].token_ids) == 32
        found.append((cache_bytes(llm), max(held), max(held[-31:])))
    bytes_per_page = 32 * 128
    assert found == [(9 * bytes_per_page, 8 * bytes_per_page, 5 * bytes_per_page)] * 2


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("mixed"), "mixed")


@pytest.fixture(scope="module")
def drafters(mixed, tmp_path_factory):
    """Each has windows of its own."""
    found = {"draft_model": save_noisy_copy(mixed, tmp_path_factory.mktemp("noisy"), 0.02)}
    for method in ("eagle3", "dflash"):
        head = HEADS[method]
        windowed = WINDOWED | {"layer_types": WINDOWED["layer_types"] * head.config.get("num_hidden_layers", 1)}
        found[method] = dataclasses.replace(head, config=head.config | windowed).save(tmp_path_factory.mktemp(method))
    return found


def poison_blank_pages(llm):
    """Before each step, fills with NaN every page that nobody holds and the prefix cache does not keep."""
    engine, step = engine_of(llm), llm.graphs["step"]
    layers = [node for node in step.graph.nodes if node.name.startswith("paged_attention")]
    values = {(layer.args[7].name, step.get_buffer(layer.args[4].target)) for layer in layers}
    pools, real = {group.spec.name: group.pool for group in engine.kv_cache.groups}, engine.runner.execute

    def execute(inputs):
        for name, cache in values:
            cache.flatten(1, 2).unflatten(1, (-1, 4))[:, pools[name]._blank] = torch.nan
        return real(inputs)

    engine.runner.execute = execute


@pytest.mark.parametrize("method", ["draft_model", "eagle3", "dflash"])
def test_outputs_and_drafts_are_those_of_a_cache_that_frees_nothing(mixed, drafters, method):
    def engine(shape, **cache):
        drafting = {"model": drafters[method], **shape}
        llm = LLM(mixed, speculative_config=drafting, max_num_tokens=12, kv_cache_config=KvCacheConfig(**cache))
        check_cache_after_every_step(llm)
        return llm

    def seen(results):
        return [(outcome(result), result.trace) for result in results]

    prompts, accepted = random_prompts(4, 20, 30), 0
    for shape, caching in ((DYNAMIC, True), (CHAIN, False)):
        whole = engine(shape, tokens_per_block=256, enable_block_reuse=False)  # One page holds a sequence.
        paged = engine(shape, tokens_per_block=4, max_tokens=96, enable_block_reuse=caching)
        assert any(group.spec.is_drafter and group.spec.lookback.window for group in engine_of(paged).kv_cache.groups)
        poison_blank_pages(paged)
        results = paged.generate(prompts, PARAMS)
        assert seen(results) == seen(whole.generate(prompts, PARAMS))
        assert sum(result.metrics.preemptions for result in results) > 0
        accepted += sum(result.metrics.accepted for result in results)

        [first] = paged.generate(prompts[0][:20], PARAMS)
        next_turn = [*first.prompt_token_ids, *first.outputs[0].token_ids, 5, 6]
        [hit] = paged.generate(next_turn, PARAMS)
        assert (seen([hit]), hit.num_cached_tokens) == (seen(whole.generate(next_turn, PARAMS)), 48 * caching)
        assert_all_pages_free(paged)
    assert accepted > 5


def test_a_mixed_model_pays_for_its_full_layers_alone(tmp_path):
    fields = {"use_sliding_window": True, "sliding_window": 64, "max_position_embeddings": 2**16}
    folder = save_tiny(tmp_path, "qwen2", layer_types=["sliding_attention", "full_attention"], **fields)
    short, long = (LLM(folder, max_seq_len=length, max_batch_size=2) for length in (2**12, 2**16))
    specs = [group.spec for group in engine_of(long).kv_cache.groups]
    assert [(spec.kind, spec.num_layers, spec.bytes_per_token) for spec in specs] == [
        ("window64", 1, 128),
        ("full", 1, 128),
    ]
    assert cache_bytes(long) - cache_bytes(short) == (2 + 4) * (2**16 - 2**12) * 128
