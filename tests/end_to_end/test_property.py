"""Every request equals its own solo run without speculation, whatever surrounds it.

A case is one batch, and ten in turn share an engine and its prefix cache. AUTODEPLOY_TEST_CASES sets their number.
Engines take turns through every kind of drafter, of weight format and of KV cache, whose self-check runs after every
step. AUTODEPLOY_TEST_CACHES, such as "delta mamba2 jamba", keeps to some kinds of cache or to some methods.
Half of the engines run behind the GPU's runner, whose steps overlap.
A quarter of them also have an adapter for each request, and sleep or change their weights during some cases.
"""

import dataclasses
import functools
import os
import random

import pytest
import torch

from autodeploy import LLM, KvCacheConfig, SamplingParams
from tests.end_to_end.changes import WeightChanges, save_adapters
from tests.factories.checkpoint.quantized.originals import DATA
from tests.factories.drafters.heads.made import FAVOURED
from tests.factories.drafters.heads.probe import CHAIN, DYNAMIC, STATIC
from tests.models import assert_all_pages_free, check_cache_after_every_step, engine_of, save_noisy_copy
from tests.runtime.ahead import run_ahead
from tests.runtime.spec_decode.machine import Machine
from tests.runtime.targets import KINDS, METHODS, ROPE_SWITCH, save_target
from tests.tiers import thorough

ENGINES = int(os.environ.get("AUTODEPLOY_TEST_CASES", "590")) // 10
CACHES = ["full", *KINDS]
ONLY_CACHES = os.environ.get("AUTODEPLOY_TEST_CACHES", "").split()
ROUNDED = ["int8", "int4", "fp8"]
STORED = {name: DATA / name for name in ("gptq-act-order", "nf4", "modelopt-nvfp4")}
STORED["block-fp8"] = DATA / "fp8"
STORED["gguf"] = min(DATA.glob("gguf/every-type-*.gguf"))
# `make test` has every drafter and kind of cache, but leaves most of their pairs to `make test-all`.
SLOW_SEEDS = {*range(10, 5 * len(CACHES))} - {13, 14, 17, 19, 21, 23, 24, 28}
IN_TRITON = range(30, 32)  # Of each hundred engines, those whose `follow_on` is the GPU's, if they run ahead.
FP8_CACHE_EVERY = 3  # So that, round by round, each kind of engine has its turn with an FP8 KV cache.
CHANGING_EVERY = 4  # The same for adapters, processed logprobs, updates and sleep.
SCHEDULE = {"draft_len_schedule": {1: 4, 2: 0, 4: 1}}


def random_request(rng, prefixes, letters):
    choices = {
        "temperature": [0, 0.3, 0.8, 2.0],
        "top_k": [2, 3, 50],
        "top_p": [0.3, 0.9],
        "min_p": [0.05, 0.4],
        "repetition_penalty": [0.8, 1.3],
        "frequency_penalty": [-0.2, 1.0],
        "presence_penalty": [0.5],
        "logit_bias": [{rng.choice(FAVOURED): -100}, {rng.randrange(256): 2.5}],
        "stop_token_ids": [[rng.choice(FAVOURED)]],
        "stop": [["".join(rng.choices(letters, k=rng.randint(1, 3)))]],
        "include_stop_str_in_output": [True],
        "regex": [r"[)Q]{2,5}[a-z]Q+\)", "[ -~]*"],
        "prompt_logprobs": [0, 2],
        "n": [2, 3],
        "speculate": [False],
    }
    fields = {
        name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.2 + (name == "temperature")
    }
    if "min_p" in fields:
        fields.setdefault("temperature", 1)
    if "regex" in fields:  # Together they could forbid every token.
        fields.pop("stop_token_ids", None)
    length = rng.randint(1, 24)
    fields |= {"max_tokens": length, "min_tokens": rng.randint(0, length), "seed": rng.getrandbits(64)}
    prompt = rng.choice(prefixes)[: rng.randint(0, 30)] + rng.choices(range(256), k=rng.randint(1, 8))
    return prompt, SamplingParams(logprobs=rng.randrange(4), **fields)


def with_prediction(rng, params, answer):
    """Some requests predict their answer, with one character replaced."""
    if not params.speculate or rng.random() > 0.3:
        return params
    at = rng.randint(0, len(answer))
    return dataclasses.replace(params, prediction=f"{answer[:at]}?{answer[at + 1 :]}")


def compared(result):
    return [dataclasses.replace(out, text_diff="", token_ids_diff=[]) for out in result.outputs], result.prompt_logprobs


def kind_of(seed):
    """Each round has every pair of a drafter and a kind of cache, then every weight format and other method."""
    caches = ONLY_CACHES or CACHES
    kinds = [caches[sum(divmod(index, 5)) % len(caches)] for index in range(5 * len(caches))]
    kinds += [] if ONLY_CACHES else [*ROUNDED, *STORED, *METHODS]
    return kinds[seed % len(kinds)]


@pytest.fixture(scope="module")
def models(narrow, heads, tmp_path_factory):
    """Gives a kind of target: its arguments, its engine without speculation or prefix caching, and its drafters."""

    @functools.cache
    def of_kind(kind):
        if kind in METHODS:
            folder, drafter = METHODS[kind](tmp_path_factory.mktemp(kind), narrow)
            target, drafters = {"model": folder}, [drafter] * 5
        elif kind in STORED:
            target = {"model": STORED[kind], "tokenizer": None if kind == "gguf" else narrow}
            drafters = [{"model": STORED[kind]}] * 4
        else:
            folder = save_target(tmp_path_factory.mktemp(kind), kind) if kind in KINDS else narrow
            target = {"model": folder, "quantization": kind if kind in ROUNDED else None}
            noisy = save_noisy_copy(folder, tmp_path_factory.mktemp("noisy"), 0.02)
            drafters = [{"model": drafter} for drafter in (*heads.values(), noisy)]
        return target, drafters

    @functools.cache
    def with_options(kind, kv_cache_dtype, is_changing):
        target, drafters = of_kind(kind)
        target = target | {"kv_cache_dtype": kv_cache_dtype}
        adapters = []
        if is_changing:
            target |= {"enable_lora": True, "logprobs_mode": "processed_logprobs"}
            adapters = save_adapters(target["model"], tmp_path_factory.mktemp("adapters"))
        uncached = KvCacheConfig(enable_block_reuse=False)
        return target, LLM(**target, kv_cache_config=uncached, disable_overlap_scheduler=True), drafters, adapters

    return with_options


@pytest.mark.filterwarnings("ignore:.*no kernels of their own")
@pytest.mark.parametrize("seed", [thorough(seed) if seed in SLOW_SEEDS else seed for seed in range(ENGINES)])
def test_every_request_equals_its_solo_run(models, seed, record_property, monkeypatch):
    is_changing = seed % CHANGING_EVERY == 1
    kv_cache_dtype = "fp8" if seed % FP8_CACHE_EVERY == 0 else "auto"
    target, reference, drafters, adapters = models(kind_of(seed), kv_cache_dtype, is_changing)
    rng = random.Random(seed)
    sizes = {"dynamic_tree_max_topK": rng.randint(1, 4), "max_total_draft_tokens": rng.randint(1, 12)}
    suffixes = {"is_public_pool": rng.random() < 0.7, "max_pool_bytes": rng.choice([2**11, 2**20])}
    if seed % 5 == len(drafters):
        drafting = {"method": "suffix", **suffixes, **rng.choice([{}, {}, CHAIN, {"max_total_draft_tokens": 7}])}
    else:
        drafting = rng.choice([{}, {}, CHAIN, {"max_draft_len": 1}, STATIC, DYNAMIC | sizes, SCHEDULE]) | {
            **drafters[seed % 5],
            "eagle3_one_model": rng.random() < 0.8,
            "suffix_drafts": rng.choice([None, False, suffixes]),
        }
    drafting["max_concurrency"] = rng.choice([None, None, None, 2])
    cache = {
        "max_tokens": rng.choice([80, 80, 120, 400]),
        "tokens_per_block": rng.choice([1, 3, 4, 16]),
        "enable_block_reuse": rng.random() < 0.7,
        "max_state_checkpoints": rng.choice([None, None, 1, 3, 100]),
    }
    llm = LLM(
        **target,
        speculative_config=drafting,
        kv_cache_config=cache,
        max_num_tokens=rng.choice([2, 5, 16, 37, 200]),
        max_batch_size=rng.randint(2, 8),
        disable_overlap_scheduler=rng.random() < 0.3,
        **({"max_loras": rng.randint(1, 3), "max_lora_rank": rng.choice([8, 32])} if is_changing else {}),
    )
    changes = WeightChanges(llm, target["model"], drafting.get("model")) if is_changing else None
    prefixes, letters = [rng.choices(range(256), k=30) for _ in range(2)], reference.tokenizer.decode(FAVOURED[:2])
    requests = [random_request(rng, prefixes, letters) for _ in range(16)]
    if kind_of(seed) == "longrope":  # By chance, none of the others may cross the switch.
        requests[0] = prefixes[0][: ROPE_SWITCH - 3], SamplingParams(max_tokens=9, logprobs=1, ignore_eos=True)
    torch.set_num_threads(1)
    chosen = [{"lora_request": rng.choice([None, *adapters])} if adapters else {} for _ in requests]
    expected = [reference.generate(*request, **adapter)[0] for request, adapter in zip(requests, chosen, strict=True)]
    if adapters:
        assert list(map(compared, expected)) != [compared(reference.generate(*request)[0]) for request in requests]
    if kind_of(seed) == "longrope":
        spans = [(len(solo.prompt_token_ids), len(solo.outputs[0].token_ids)) for solo in expected]
        assert any(prompt <= ROPE_SWITCH < prompt + answer - 1 for prompt, answer in spans), "no request crosses it"
    if llm.engine_client.has_suffix_drafts:
        requests = [
            (prompt, with_prediction(rng, params, solo.outputs[0].text))
            for (prompt, params), solo in zip(requests, expected, strict=True)
        ]

    # A random head may never be right by luck. Under this bias it must be, unless drafting or acceptance is broken.
    check_cache_after_every_step(llm)
    if runs_ahead := rng.random() < 0.5:
        run_ahead(llm, monkeypatch, in_triton=seed % 100 in IN_TRITON)
    biased = [FAVOURED[0]] * 4, SamplingParams(max_tokens=12, logit_bias={FAVOURED[0]: 100}, logprobs=1)
    [certain] = llm.generate(*biased)
    assert compared(certain) == compared(reference.generate(*biased)[0])

    engine, doomed = engine_of(llm), {}
    totals = {"requests": 0, "aborted": 0, "accepted": certain.metrics.accepted, "preemptions": 0, "cached_tokens": 0}
    real = engine.runner.start

    def step(*args):
        for stream in doomed:
            doomed[stream] -= 1
            if doomed[stream] == 0:
                stream.abort()
        return real(*args)

    engine.runner.start = step
    for case in range(10):
        torch.set_num_threads(rng.choice([1, 1, 2, 3]))
        if planner := engine.spec_decode.planner:  # So that the drafter pauses, and catches up.
            planner.machine = Machine(knee=[40, 40, 40, 5, 1][case % 5], draft=0.05 if case == 6 else 0.0005)
        picks = rng.choices(range(16), k=rng.randint(1, 7))
        with llm.engine_client._lock:  # They arrive together.
            streams = [llm.generate_async(*requests[pick], streaming=True, **chosen[pick]) for pick in picks]
            doomed = {stream: rng.randint(1, 12) for stream in streams if rng.random() < 0.2}
        version = llm.weights_version
        if changes and case % 2:
            changes.make_next([(requests[pick], chosen[pick], expected[pick]) for pick in picks])
        for pick, stream in zip(picks, streams, strict=True):
            *earlier, result = stream
            for out, solo in zip(result.outputs, expected[pick].outputs, strict=True):
                assert "".join(piece.outputs[out.index].text_diff for piece in (*earlier, result)) == out.text
                assert (out.token_ids, out.logprobs) == (
                    solo.token_ids[: len(out.token_ids)],
                    solo.logprobs[: len(out.token_ids)],
                )
            assert result.weights_version == version
            was_aborted = any(out.finish_reason == "abort" for out in result.outputs)
            assert stream in doomed if was_aborted else compared(result) == compared(expected[pick])
            counts = vars(result.metrics) | {"requests": 1, "aborted": was_aborted}
            totals = {name: total + counts[name] for name, total in totals.items()}
        assert_all_pages_free(llm)
    assert totals["accepted"] > 0
    assert not changes or changes.num_changed or kind_of(seed) == "gguf"
    assert not runs_ahead or engine.runner.num_overlapped > 0
    record_property("totals", totals | {"overlapped_steps": engine.runner.num_overlapped if runs_ahead else 0})
