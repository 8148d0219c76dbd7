"""A few layers at real widths, with random weights: requests in a crowd must equal their solo runs to the bit.

Tiny models never reach the tiles, the splits and the library's products that real ones do. Each check takes a folder
and a size, like those of `engine_checks`. At the interpreter's size of 1, the widths are tiny too.
"""

import contextlib
import dataclasses
import functools
import random
from typing import NamedTuple

import transformers

from autodeploy import KvCacheConfig
from benchmarks.lib import families
from benchmarks.lib.random_adapter import save_random_adapter
from tests.models import assert_all_pages_free, outcome
from tests.runtime.gpu.engine_checks import TREE, mixed_params, on_gpu, two_tiny_layers

# A dozen checks share the GPU, each with a drafter, so they have a small vocabulary and few experts.
_VOCAB_SIZE = 32064
_MOST = {"vocab_size_per_layer_input": _VOCAB_SIZE, "num_experts": 32, "n_routed_experts": 32}
_IN_EVERY_FORMAT = "Llama-3.1-8B", "Qwen3-30B-A3B", "Qwen3.5-0.8B"
_FORMATS = {
    "bfloat16": {},
    "fp8": {"quantization": "fp8"},
    "int4": {"quantization": "int4"},
    "fp8_cache": {"kv_cache_dtype": "fp8"},
}
_WITH_ADAPTERS = "+adapters"


class _Load(NamedTuple):
    prompt_lengths: list[int]
    answer_length: int
    page_size: int
    step_rows: int


# Steps have from one row to over 64, from which a library takes the products, and to over 512, which have no graph.
_REAL_LOAD = _Load([1500, 3, 70, 33, 700, 64, 260, 17, 1100, 129, 48, 520] * 2, 32, 32, 1024)
_TINY_LOAD = _Load([11, 2, 7], 4, 2, 8)


def _save_config(family, folder, *, is_tiny):
    """Returns the size of its vocabulary."""
    fields = families.TWO_LAYERS[family]
    if is_tiny:
        config = two_tiny_layers(family).config
    else:
        config = transformers.AutoConfig.for_model(**fields | {"num_hidden_layers": 2, "vocab_size": _VOCAB_SIZE})
        config.update({name: most for name, most in _MOST.items() if (getattr(config, name, None) or 0) > most})
    config.dtype = "bfloat16"
    config.save_pretrained(folder)
    return config.vocab_size


def _prompts(load, vocab_size):
    """Every other one starts with the first half of the one before it."""
    generator, prompts = random.Random(0), []
    for index, length in enumerate(load.prompt_lengths):
        shared = prompts[-1][: min(len(prompts[-1]), length) // 2] if index % 2 else []
        prompts.append(shared + generator.choices(range(vocab_size), k=length - len(shared)))
    return prompts


def _adapters(folder, count):
    """For each request, the base or one of three. The drafter is the base, so only the base's drafts are good."""
    saved = [
        save_random_adapter(folder, folder / f"adapter{n}", rank=rank, seed=n) for n, rank in enumerate((16, 64, 7))
    ]
    return [(None, *saved)[index % 4] for index in range(count)]


def a_crowd_equals_its_solo_runs(family, form, folder, size):
    """The model drafts for itself. The crowd runs on an empty prefix cache, and then in reverse on a full one.

    In bfloat16, it is compared with transformers first. Beside adapters, the base's solo runs are on an engine without.
    """
    load = _TINY_LOAD if size == 1 else _REAL_LOAD
    prompts = _prompts(load, _save_config(family, folder, is_tiny=size == 1))
    params = mixed_params(len(prompts), load.answer_length)
    cache = KvCacheConfig(max_tokens=4 * sum(load.prompt_lengths), tokens_per_block=load.page_size)
    options = {"skip_loading_weights": True, "transforms": {"check": form == "bfloat16"}, "kv_cache_config": cache}
    options |= {"max_num_tokens": load.step_rows, "max_batch_size": 16, "max_seq_len": 2 * max(load.prompt_lengths)}
    options |= _FORMATS[form.removesuffix(_WITH_ADAPTERS)]
    adapters, room = [None] * len(prompts), {}
    if form.endswith(_WITH_ADAPTERS):
        adapters, room = _adapters(folder, len(prompts)), {"enable_lora": True, "max_loras": 2, "max_lora_rank": 64}
        options["logprobs_mode"] = "processed_logprobs"
    with (
        on_gpu(folder, {"model": folder, "quantization": None, **TREE}, **options, **room) as llm,
        on_gpu(folder, **options) if room else contextlib.nullcontext(llm) as base,
    ):
        expected = []
        for prompt, settings, adapter in zip(prompts, params, adapters, strict=True):
            alone, plainly = llm if adapter else base, dataclasses.replace(settings, speculate=False)
            expected.append(outcome(alone.generate(prompt, plainly, lora_request=adapter)[0]))
            alone.reset_prefix_cache()
        cold = llm.generate(prompts, params, lora_request=adapters)
        warm = llm.generate(prompts[::-1], params[::-1], lora_request=adapters[::-1])[::-1]
        assert_all_pages_free(llm)
    for name, results in {"an empty": cold, "a full": warm}.items():
        wrong = [index for index, result in enumerate(results) if outcome(result) != expected[index]]
        assert not wrong, f"{len(wrong)} of {len(results)} requests differ on {name} cache: {wrong}"
    trees = [entry for result in cold + warm for entry in result.trace]
    assert any(tree.accepted and len(set(tree.parents)) < len(tree.parents) for tree in trees), "no tree was accepted"
    assert any(result.metrics.cached_tokens for result in warm), "no prefix was reused"


def _checks(names, forms):
    check = a_crowd_equals_its_solo_runs
    return {f"{check.__name__}-{name}-{form}": functools.partial(check, name, form) for name in names for form in forms}


CHECKS = _checks(_IN_EVERY_FORMAT[:1], [form + _WITH_ADAPTERS for form in ("bfloat16", "int4")])
CHECKS |= _checks(_IN_EVERY_FORMAT, _FORMATS)
OTHER_FAMILIES = _checks([name for name in families.TWO_LAYERS if name not in _IN_EVERY_FORMAT], ["bfloat16"])
