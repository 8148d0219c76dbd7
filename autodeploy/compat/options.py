"""Translates the arguments of vLLM and TensorRT-LLM into an `EngineConfig`."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from autodeploy.base.device import chosen_device
from autodeploy.base.errors import warn_caller
from autodeploy.base.validation import check_choice, check_names
from autodeploy.compat import vllm_options
from autodeploy.core.config import EngineConfig, KvCacheConfig
from autodeploy.core.speculative import (
    CONFIGS,
    NGRAM_METHODS,
    AutoDecodingConfig,
    DecodingConfig,
    NGramDecodingConfig,
    SpeculativeConfig,
)

_FOUND_FORMATS = "auto", "hf", "safetensors", "pt", "gguf"  # The loader tells them by a checkpoint's files.
_OTHER_LOADERS = "mistral", "bitsandbytes", "fastsafetensors", "runai_streamer", "npcache"
_ENGINE_NAMES = {
    "max_model_len": "max_seq_len",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_num_tokens",
    "tensor_parallel_size": "world_size",
}
# Each becomes a flag of ours, by the meaning of its value.
_ENGINE_SWITCHES: dict[str, tuple[str, dict[Any, bool]]] = {
    "async_scheduling": ("disable_overlap_scheduler", {True: False, False: True}),
    "load_format": ("skip_loading_weights", dict.fromkeys(_FOUND_FORMATS, False) | {"dummy": True}),
}
_CACHE_NAMES = {
    "gpu_memory_utilization": "free_gpu_memory_fraction",
    "block_size": "tokens_per_block",
    "enable_prefix_caching": "enable_block_reuse",
}
_DRAFT_NAMES = {
    "model": "speculative_model",
    "speculative_model_dir": "speculative_model",
    "num_speculative_tokens": "max_draft_len",
    "num_nextn_predict_layers": "max_draft_len",  # TensorRT-LLM's name for an MTP head's depth.
    "speculative_token_tree": "eagle_choices",
    "use_heterogeneous_vocab": "allow_tokenizer_mismatch",
}
_NGRAM_NAMES = {
    "num_speculative_tokens": "max_draft_len",
    "prompt_lookup_min": "min_matching_ngram_size",
    "prompt_lookup_max": "max_matching_ngram_size",
}
# Options of other engines' drafters, with the values that say what this one does anyway.
_DRAFT_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "draft_tensor_parallel_size": (1,),
    "eagle3_model_arch": ("llama3",),
}
# What each method means beside parallel_drafting=True, which is how vLLM asks for P-EAGLE.
_PARALLEL_METHODS = {"eagle3": "peagle", "peagle": "peagle", "dflash": "dflash", "dspark": "dspark"}
_MEANINGLESS_FOR_DRAFTS = ("draft_sample_method", "greedy_sampling", "num_eagle_layers", "max_non_leaves_per_layer")
_MEANINGLESS = ("runtime", "attention_config", "model_impl")
DTYPE_NAMES = {"float": "float32", "half": "float16"}


class ParallelDraftingConfig(SpeculativeConfig):
    """`parallel_drafting=True` without a method: the checkpoint gives one, and it must be of a parallel head."""


def _field_names(config: type) -> list[str]:
    return [field.name for field in dataclasses.fields(config)]


OPTION_NAMES = (  # Those that no table of `vllm_options` lists.
    *(name for name in _field_names(EngineConfig) if name not in vllm_options.GENERATION),
    *(*_ENGINE_NAMES, *_ENGINE_SWITCHES, *_CACHE_NAMES, *_MEANINGLESS, "enable_chunked_prefill"),
)


def warn_unused(unused: list[str]) -> None:
    if unused:
        warn_caller(f"These arguments have no effect: {', '.join(unused)}")


def _set_once(options: dict[str, Any], name: str, value: Any, alias: str) -> None:
    if options.setdefault(name, value) != value:
        raise ValueError(f"{alias} and {name} are the same setting, and they disagree: give only one")


def _rename(source: dict[str, Any], target: dict[str, Any], names: Mapping[str, str]) -> None:
    for alias in names.keys() & source.keys():
        _set_once(target, names[alias], source.pop(alias), alias)


def _ngram_config(kind: type[NGramDecodingConfig], options: dict[str, Any]) -> NGramDecodingConfig:
    if (model := options.pop("model", None)) not in (None, *NGRAM_METHODS):
        raise ValueError(f"This method needs no model, and was given {model!r}. To use both, set suffix_drafts=True")
    known = *_field_names(NGramDecodingConfig), *_NGRAM_NAMES, "is_keep_all", "is_use_oldest", "method"
    check_names(options, known, "speculative_config")
    options = {name: value for name, value in options.items() if value is not None}
    for name, other in itertools.permutations(("prompt_lookup_min", "prompt_lookup_max")):
        if options.get(other) and _NGRAM_NAMES[name] not in options:  # As in vLLM, one alone sets both.
            options.setdefault(name, options[other])
    _rename(options, options, _NGRAM_NAMES)
    return kind(**options)


def is_mtp_method(method: Any) -> bool:
    """vLLM also has a name for each family, such as "deepseek_mtp"."""
    return method == "mtp" or (isinstance(method, str) and method.endswith("_mtp") and method not in CONFIGS)


def _parallel_config(method: str | None) -> type[SpeculativeConfig]:
    if method is None:
        return ParallelDraftingConfig
    if method not in _PARALLEL_METHODS:
        raise ValueError(f"parallel_drafting=True needs a P-EAGLE, DFlash or DSpark head, not the method {method!r}")
    return CONFIGS[_PARALLEL_METHODS[method]]


def _speculative_config(given: Any, unused: list[str]) -> DecodingConfig | None:
    if given is None or isinstance(given, DecodingConfig):
        return given
    if isinstance(given, str) and given == "auto":
        return AutoDecodingConfig()
    if not isinstance(given, Mapping):
        raise ValueError(
            f"speculative_config must be 'auto', a dict or a config such as Eagle3DecodingConfig; got {given!r}"
        )
    options = dict(given)
    unused += vllm_options.take_lacking(options, vllm_options.DRAFTER)
    _rename(options, options, {"disable_by_batch_size": "max_concurrency"})
    method = "mtp" if is_mtp_method(method := options.pop("method", None)) else method
    method = "ngram" if method == "ngram_gpu" else method
    check_choice("speculative_config's method", method, [*CONFIGS, *NGRAM_METHODS])
    for name, values in _DRAFT_DEFAULTS.items():
        check_choice(name, options.pop(name, None), (*values, None))
    unused += [f"{name}={options.pop(name)!r}" for name in _MEANINGLESS_FOR_DRAFTS if name in options]
    if method is None and options.get("model") == "mtp":
        method = options.pop("model")
    named = method or options.get("model")
    check_choice("parallel_drafting", is_parallel := options.pop("parallel_drafting", None), (False, True, None))
    parallel_config = _parallel_config(named if named in NGRAM_METHODS else method) if is_parallel else None
    if named in NGRAM_METHODS:
        return _ngram_config(AutoDecodingConfig if named == "auto" else NGramDecodingConfig, options)
    check_names(options, [*_field_names(SpeculativeConfig), *_DRAFT_NAMES, "method"], "speculative_config")
    _rename(options, options, _DRAFT_NAMES)
    return (parallel_config or CONFIGS[method])(**options)


def _cache_config(options: dict[str, Any]) -> Any:
    given = options.get("kv_cache_config", {})
    if isinstance(given, KvCacheConfig):
        given = {name: value for name, value in vars(given).items() if value != getattr(KvCacheConfig, name)}
    if not isinstance(given, Mapping):
        return given
    fields = dict(given)
    _rename(options, fields, _CACHE_NAMES)
    return KvCacheConfig(**fields)


def check_call(given: Mapping[str, Any], method: Callable[..., Any]) -> None:
    """Answers the keywords of a call that `method` has no parameter for."""
    options = dict(given)
    unused = vllm_options.take_lacking(options, vllm_options.CALL)
    named = [
        name
        for name, parameter in inspect.signature(method).parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD
    ]
    check_names(options, named, method.__name__)
    warn_unused(unused)


def without_unset(prompt: Any) -> Any:
    """A prompt dict loses the keys that are `None`, as vLLM's scripts give `multi_modal_data`."""
    return {key: value for key, value in prompt.items() if value is not None} if isinstance(prompt, Mapping) else prompt


def encoding_options(given: Any) -> dict[str, Any]:
    """`PromptEncoder`'s keywords for vLLM's `tokenization_kwargs`, which may use transformers' names too."""
    if not isinstance(given, Mapping | None):
        raise ValueError(f"tokenization_kwargs must be a dict; got {given!r:.80}")
    known = "add_special_tokens", "truncate_prompt_tokens", "truncation", "max_length", "truncation_side"
    check_names(given or (), known, "tokenization_kwargs")
    options = {name: value for name, value in (given or {}).items() if value is not None}
    check_choice("truncation_side", options.pop("truncation_side", "left"), ["left"])
    truncation = options.pop("truncation", False)
    check_choice("truncation", truncation, (True, "longest_first", False, "do_not_truncate"))
    if truncation in (True, "longest_first"):
        if "max_length" in options:
            _rename(options, options, {"max_length": "truncate_prompt_tokens"})
        options.setdefault("truncate_prompt_tokens", -1)
    elif "max_length" in options:
        raise ValueError("max_length in tokenization_kwargs needs truncation=True")
    return options


def engine_config(model: Any, given: Mapping[str, Any]) -> EngineConfig:
    """`None` leaves an option unset. Options that have no effect here are named in one warning."""
    options = dict(given)
    unused = vllm_options.take_lacking(options, vllm_options.but_generation(vllm_options.ENGINE | vllm_options.OFFLINE))
    check_names(options, (*OPTION_NAMES, *vllm_options.GENERATION), "LLM")
    options = {name: value for name, value in options.items() if value is not None}
    unused += [f"{name}={options.pop(name)!r}" for name in _MEANINGLESS if name in options]
    if options.get("load_format") in _OTHER_LOADERS:
        unused.append(f"load_format={options.pop('load_format')!r} (the model's Hugging Face files are read)")
    if options.get("max_model_len") in (-1, "auto"):  # As much as fits, which is the default.
        del options["max_model_len"]
    if not options.pop("enable_chunked_prefill", True):
        unused.append("enable_chunked_prefill=False (chunking never changes the output)")

    _rename(options, options, _ENGINE_NAMES)
    for alias, (name, meanings) in _ENGINE_SWITCHES.items():
        if alias in options:
            check_choice(alias, options[alias], meanings)
            _set_once(options, name, meanings[options.pop(alias)], alias)
    options["kv_cache_config"] = _cache_config(options)
    options["speculative_config"] = _speculative_config(options.get("speculative_config"), unused)
    for name in ("dtype", "kv_cache_dtype"):
        dtype = str(options.get(name, "auto")).removeprefix("torch.")
        options[name] = DTYPE_NAMES.get(dtype, dtype)
    config = EngineConfig(model, device=chosen_device(options.pop("device", None)), **options)
    warn_unused(unused)
    return config
