"""Adapters, updates and sleep on `device="cuda"`. Each check takes a folder and a size, as in `engine_checks`."""

import dataclasses
import unittest
import warnings

import torch
from safetensors.torch import load_file

from autodeploy import LLM, LoRARequest, SamplingParams
from benchmarks.lib.random_adapter import save_random_adapter
from tests.models import assert_all_pages_free, outcome, random_prompts, save_noisy_copy, save_tiny
from tests.runtime.gpu.engine_checks import CHAIN, assert_close_logprobs, model_of, named, on_gpu, small_target

_SUFFIXES = {"method": "suffix", "max_draft_len": 2}
_UNCHECKED = {"transforms": {"check": False}}


def _params(size):
    return SamplingParams(max_tokens=4 * size, logprobs=2, temperature=2, seed=0, ignore_eos=True, detokenize=False)


def _answers(llm, prompts, size, **options):
    return list(map(outcome, llm.generate(prompts, _params(size), **options)))


def adapters_share_a_batch(kind, folder, size):
    """Three of them and the base, in two slots. Their own first answers are the drafts."""
    model, options = model_of(kind, folder / "model")
    adapters = [
        save_random_adapter(model, folder / f"adapter{n}", rank=rank, seed=n) for n, rank in enumerate((4, 20, 1))
    ]
    adapters, [prompt] = [adapters[0], None, *adapters[1:]], random_prompts(1, 2 * size, 2 * size)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*keep their values in a wider format")
        llm = on_gpu(model, _SUFFIXES, enable_lora=True, max_loras=2, max_lora_rank=32, **options)
        plain = on_gpu(model, **options, **_UNCHECKED)
    with llm, plain:
        alone = [_answers(llm, prompt, size, lora_request=adapter)[0] for adapter in adapters]
        together = llm.generate([prompt] * 4, _params(size), lora_request=adapters)
        assert alone[1:2] == _answers(plain, prompt, size)
        assert_all_pages_free(llm)
    assert list(map(outcome, together)) == alone
    assert len(set(map(repr, alone))) == 4 and any(result.metrics.accepted for result in together)


def an_adapter_matches_the_cpu(kind, folder, size):
    """With DoRA, on the embedding and the output layer too. As the model's own adapter, it gives the same bits."""
    model, _ = model_of(kind, folder / "model")
    adapter = save_random_adapter(model, folder / "adapter", rank=4, everywhere=True, dora=True)
    [prompt], params = random_prompts(1, 2 * size, 2 * size), dataclasses.replace(_params(size), max_tokens=2 * size)
    with (
        on_gpu(model, enable_lora=True, dtype="float32", **_UNCHECKED) as llm,
        on_gpu(model, adapter=adapter.lora_path, dtype="float32") as single,
    ):
        [result] = llm.generate(prompt, params, lora_request=adapter)
        assert outcome(single.generate(prompt, params)[0]) == outcome(result)
    [expected] = LLM(model, adapter=adapter.lora_path, device="cpu", dtype="float32").generate(prompt, params)
    assert_close_logprobs([result], [expected])


def an_update_equals_a_new_engine(kind, folder, size):
    """Its graphs were captured, and its prompt cached, on the old weights. Those return as tensors on the GPU.

    The new ones are in float32, as a trainer's are.
    """
    model, options = model_of(kind, folder / "model")
    newer, [prompt] = save_noisy_copy(model, folder / "newer", 0.05), random_prompts(1, 3 * size, 3 * size)
    options |= {"kv_cache_config": {"tokens_per_block": 2}, **_UNCHECKED}
    with on_gpu(model, **options) as llm, on_gpu(newer, dtype=llm.config.dtype, **options) as new:
        before = _answers(llm, prompt, size)
        llm.update_weights(newer)
        assert _answers(llm, prompt, size) == _answers(new, prompt, size) != before
        device = next(llm.graphs["target"].buffers()).device
        llm.update_weights([(name, x.to(device)) for name, x in load_file(model / "model.safetensors").items()])
        assert _answers(llm, prompt, size) == before


def sleep_loses_nothing(level, folder, size):
    """Neither the drafter nor an adapter. A real GPU must also get its memory back."""
    model = small_target(folder)
    adapter, prompts = save_random_adapter(model, folder / "adapter", dora=True), random_prompts(2, 2, 2 * size)
    drafting = {"model": save_noisy_copy(model, folder / "noisy", 0.001), **CHAIN}
    with on_gpu(model, drafting, enable_lora=True, **_UNCHECKED) as llm:
        before = llm.generate(prompts, _params(size), lora_request=[adapter, None])
        awake = torch.cuda.memory_allocated()
        llm.sleep(level)
        assert torch.cuda.memory_allocated() < awake or not torch.cuda.is_available()
        llm.wake_up()
        if level == 2:
            llm.update_weights(model)
        after = llm.generate(prompts, _params(size), lora_request=[adapter, None])
    assert list(map(outcome, after)) == list(map(outcome, before))
    assert [result.metrics.accepted for result in after] == [result.metrics.accepted for result in before]
    assert before[1].metrics.accepted > 0


def a_new_drafter_replaces_the_old(folder, size):
    """The first is poor, and the second is the target itself."""
    model, [prompt] = small_target(folder), random_prompts(1, 2, 2)
    drafting = {"model": save_noisy_copy(model, folder / "noisy", 0.5), "quantization": None, **CHAIN}
    with on_gpu(model, drafting, **_UNCHECKED) as llm:
        [before] = llm.generate(prompt, _params(size))
        llm.update_weights(model, drafter=True)
        [after] = llm.generate(prompt, _params(size))
    assert outcome(after) == outcome(before)
    assert after.metrics.drafted == after.metrics.accepted > before.metrics.accepted


def save_for_ranks(folder):
    model = save_tiny(folder / "model", num_hidden_layers=1)
    save_noisy_copy(model, folder / "newer", 0.05)
    save_random_adapter(model, folder / "adapter", rank=4, everywhere=True, dora=True)
    return folder


def assert_ranks_follow_every_change(folder):
    """An adapter's request on two ranks, after an update and sleep, against one CPU on the new weights."""
    request = [1, 2, 3], dataclasses.replace(_params(1), max_tokens=2)
    adapter = LoRARequest("adapter", 1, str(folder / "adapter"))
    with on_gpu(folder / "model", world_size=2, enable_lora=True, logprobs_mode="processed_logprobs") as llm:
        llm.generate(*request, lora_request=adapter)
        llm.update_weights(folder / "newer")
        llm.sleep()
        llm.wake_up()
        results = llm.generate(*request, lora_request=adapter)
    options = {"device": "cpu", "dtype": "float32", "logprobs_mode": "processed_logprobs"}
    assert_close_logprobs(results, LLM(folder / "newer", adapter=adapter.lora_path, **options).generate(*request))


def two_gpus_follow_every_change(folder, size):
    if torch.cuda.device_count() < 2:
        raise unittest.SkipTest("needs two GPUs")
    assert_ranks_follow_every_change(save_for_ranks(folder))


_KINDS = "bfloat16", "int4", "fp8_weights_and_cache", "latent_with_experts", "hybrid"
CHECKS = named(
    [
        *((adapters_share_a_batch, kind) for kind in (*_KINDS, "gptq")),
        *((an_adapter_matches_the_cpu, kind) for kind in ("bfloat16", "latent_with_experts")),
        *((an_update_equals_a_new_engine, kind) for kind in _KINDS),
        *((sleep_loses_nothing, level) for level in (1, 2)),
        (a_new_drafter_replaces_the_old,),
    ]
)
ON_A_GPU_ALONE = named([(two_gpus_follow_every_change,)])
