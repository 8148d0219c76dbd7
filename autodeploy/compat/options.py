"""Translates the arguments of vLLM and TensorRT-LLM into an `EngineConfig`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from autodeploy.base.device import chosen_device
from autodeploy.base.errors import warn_caller
from autodeploy.base.validation import check_choice, check_names, without_none
from autodeploy.compat import vllm_options
from autodeploy.compat.aliases import field_names, rename, set_once
from autodeploy.compat.speculative import speculative_config
from autodeploy.core.config import (
    CACHE_DTYPE_NAMES,
    CACHE_OPTIONS,
    DTYPE_NAMES,
    ENGINE_OPTIONS,
    OPTIONS,
    EngineConfig,
    KvCacheConfig,
)
from autodeploy.core.option import Option

_OTHER_LOADERS = "mistral", "bitsandbytes", "fastsafetensors", "runai_streamer", "npcache"
_MEANINGLESS = ("runtime", "attention_config", "model_impl")
# Our defaults and vLLM's, which are taken silently without `enable_lora`.
_ADAPTER_LIMITS = {"max_loras": (EngineConfig.max_loras, 1), "max_lora_rank": (EngineConfig.max_lora_rank,)}
_VLLM_NAMES = [option.vllm for option in OPTIONS if option.vllm]

KEYWORDS = *field_names(EngineConfig), *_VLLM_NAMES, *_MEANINGLESS, "enable_chunked_prefill"
LACKING_KEYWORDS = vllm_options.without(vllm_options.ENGINE | vllm_options.OFFLINE, KEYWORDS)


def warn_unused(unused: list[str]) -> None:
    if unused:
        warn_caller(f"These arguments have no effect: {', '.join(unused)}")


def _move_vllm_names(source: dict[str, Any], target: dict[str, Any], table: list[Option]) -> None:
    for option in table:
        if option.vllm in source:
            value = source.pop(option.vllm)
            if option.vllm_values:
                check_choice(option.vllm, value, option.vllm_values)
                value = option.vllm_values[value]
            set_once(target, option.name, value, option.vllm)


def _cache_config(options: dict[str, Any]) -> Any:
    given = options.get("kv_cache_config", {})
    if isinstance(given, KvCacheConfig):
        given = {name: value for name, value in vars(given).items() if value != getattr(KvCacheConfig, name)}
    if not isinstance(given, Mapping):
        return given
    fields = dict(given)
    if (dtype := fields.pop("dtype", None)) not in (None, "auto"):  # TensorRT-LLM has it here.
        set_once(options, "kv_cache_dtype", dtype, "kv_cache_config's dtype")
    _move_vllm_names(options, fields, CACHE_OPTIONS)
    return KvCacheConfig(**fields)


def check_call(given: Mapping[str, Any], method: Callable[..., Any]) -> None:
    """Answers the keywords of a call that `method` has no parameter for, and so takes as `**others`."""
    options = dict(given)
    unused = vllm_options.take_lacking(options, vllm_options.CALL)
    check_names(options, inspect.signature(method).parameters.keys() - {"others"}, method.__name__)
    warn_unused(unused)


def without_unset(prompt: Any) -> Any:
    """A prompt dict loses the keys that are `None`, as vLLM's scripts give `multi_modal_data`."""
    return without_none(prompt) if isinstance(prompt, Mapping) else prompt


def encoding_options(given: Any) -> dict[str, Any]:
    """`PromptEncoder`'s keywords for vLLM's `tokenization_kwargs`, which may use transformers' names too."""
    if not isinstance(given, Mapping | None):
        raise ValueError(f"tokenization_kwargs must be a dict; got {given!r:.80}")
    known = "add_special_tokens", "truncate_prompt_tokens", "truncation", "max_length", "truncation_side"
    check_names(given or (), known, "tokenization_kwargs")
    options = without_none(given or {})
    check_choice("truncation_side", options.pop("truncation_side", "left"), ["left"])
    truncation = options.pop("truncation", False)
    check_choice("truncation", truncation, (True, "longest_first", False, "do_not_truncate"))
    if truncation in (True, "longest_first"):
        if "max_length" in options:
            rename(options, {"max_length": "truncate_prompt_tokens"})
        options.setdefault("truncate_prompt_tokens", -1)
    elif "max_length" in options:
        raise ValueError("max_length in tokenization_kwargs needs truncation=True")
    return options


def engine_config(model: Any, given: Mapping[str, Any]) -> EngineConfig:
    """`None` leaves an option unset. Options that have no effect here are named in one warning."""
    options = dict(given)
    unused = vllm_options.take_lacking(options, LACKING_KEYWORDS)
    check_names(options, KEYWORDS, "LLM")
    options = without_none(options)
    unused += [f"{name}={options.pop(name)!r}" for name in _MEANINGLESS if name in options]
    if options.get("load_format") in _OTHER_LOADERS:
        unused.append(f"load_format={options.pop('load_format')!r} (the model's Hugging Face files are read)")
    if options.get("max_model_len") in (-1, "auto"):  # As much as fits, which is the default.
        del options["max_model_len"]
    if not options.pop("enable_chunked_prefill", True):
        unused.append("enable_chunked_prefill=False (chunking never changes the output)")
    if not options.get("enable_lora"):
        limits = [name for name, usual in _ADAPTER_LIMITS.items() if options.pop(name, usual[0]) not in usual]
        unused += [f"{name} (it needs enable_lora)" for name in limits]

    _move_vllm_names(options, options, ENGINE_OPTIONS)
    options["kv_cache_config"] = _cache_config(options)
    options["speculative_config"] = speculative_config(options.get("speculative_config"), unused)
    for name, other_names in (("dtype", DTYPE_NAMES), ("kv_cache_dtype", CACHE_DTYPE_NAMES)):
        dtype = str(options.get(name, "auto")).removeprefix("torch.")
        options[name] = other_names.get(dtype, dtype)
    config = EngineConfig(model, device=chosen_device(options.pop("device", None)), **options)
    warn_unused(unused)
    return config
