"""Translates the arguments of vLLM and TensorRT-LLM into an `EngineConfig`."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from autodeploy.core.config import EngineConfig, KvCacheConfig
from autodeploy.core.device import chosen_device
from autodeploy.core.errors import warn_caller
from autodeploy.core.speculative import (
    CONFIGS,
    NGRAM_METHODS,
    AutoDecodingConfig,
    DecodingConfig,
    NGramDecodingConfig,
    SpeculativeConfig,
)
from autodeploy.core.validation import check_choice, check_names

_ENGINE_NAMES = {
    "max_model_len": "max_seq_len",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_num_tokens",
    "tensor_parallel_size": "world_size",
}
# Each becomes a flag of ours, by the meaning of its value.
_ENGINE_SWITCHES: dict[str, tuple[str, dict[Any, bool]]] = {
    "async_scheduling": ("disable_overlap_scheduler", {True: False, False: True}),
    "load_format": ("skip_loading_weights", {"auto": False, "dummy": True}),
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
_MEANINGLESS = ("runtime", "attention_config", "model_impl", "enforce_eager")
_DTYPE_NAMES = {"float": "float32", "half": "float16"}


class ParallelDraftingConfig(SpeculativeConfig):
    """`parallel_drafting=True` without a method: the checkpoint gives one, and it must be of a parallel head."""


def _field_names(config: type) -> list[str]:
    return [field.name for field in dataclasses.fields(config)]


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
    method = "mtp" if is_mtp_method(method := options.pop("method", None)) else method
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


def engine_config(model: Any, given: Mapping[str, Any]) -> EngineConfig:
    """`None` leaves an option unset. Options that have no effect here are named in one warning."""
    aliases = [*_ENGINE_NAMES, *_ENGINE_SWITCHES, *_CACHE_NAMES, *_MEANINGLESS, "enable_chunked_prefill"]
    check_names(given, [*_field_names(EngineConfig), *aliases], "LLM")
    options = {name: value for name, value in given.items() if value is not None}
    unused = [f"{name}={options.pop(name)!r}" for name in _MEANINGLESS if name in options]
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
        options[name] = _DTYPE_NAMES.get(dtype, dtype)
    config = EngineConfig(model, device=chosen_device(options.pop("device", None)), **options)

    if unused:
        warn_caller(f"These arguments have no effect: {', '.join(unused)}")
    return config
