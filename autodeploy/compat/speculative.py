"""Translates a `speculative_config` dict, with the names of vLLM or TensorRT-LLM, into a config."""

import itertools
from collections.abc import Mapping
from typing import Any

from autodeploy.base.validation import check_choice, check_names, without_none
from autodeploy.compat import vllm_options
from autodeploy.compat.aliases import field_names, rename
from autodeploy.core.speculative import (
    NGRAM_METHODS,
    AutoDecodingConfig,
    DecodingConfig,
    NGramDecodingConfig,
    ParallelDraftingConfig,
    SpeculativeConfig,
)
from autodeploy.factories.drafters.kinds import KINDS, parallel_names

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
_MEANINGLESS_FOR_DRAFTS = ("draft_sample_method", "greedy_sampling", "num_eagle_layers", "max_non_leaves_per_layer")


def _ngram_config(kind: type[NGramDecodingConfig], options: dict[str, Any]) -> NGramDecodingConfig:
    if (model := options.pop("model", None)) not in (None, *NGRAM_METHODS):
        raise ValueError(f"This method needs no model, and was given {model!r}. To use both, set suffix_drafts=True")
    known = *field_names(NGramDecodingConfig), *_NGRAM_NAMES, "is_keep_all", "is_use_oldest", "method"
    check_names(options, known, "speculative_config")
    options = without_none(options)
    for name, other in itertools.permutations(("prompt_lookup_min", "prompt_lookup_max")):
        if options.get(other) and _NGRAM_NAMES[name] not in options:  # As in vLLM, one alone sets both.
            options.setdefault(name, options[other])
    rename(options, _NGRAM_NAMES)
    return kind(**options)


def is_mtp_method(method: Any) -> bool:
    """vLLM also has a name for each family, such as "deepseek_mtp"."""
    return method == "mtp" or (isinstance(method, str) and method.endswith("_mtp") and method not in KINDS)


def _parallel_config(method: str | None) -> type[SpeculativeConfig]:
    if method is None:
        return ParallelDraftingConfig
    kind = KINDS.get("peagle" if method == "eagle3" else method)  # That is how vLLM asks for P-EAGLE.
    if not (kind and kind.is_parallel):
        raise ValueError(f"parallel_drafting=True needs {parallel_names()}, not the method {method!r}")
    return kind.config


def speculative_config(given: Any, unused: list[str]) -> DecodingConfig | None:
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
    rename(options, {"disable_by_batch_size": "max_concurrency"})
    method = "mtp" if is_mtp_method(method := options.pop("method", None)) else method
    method = "ngram" if method == "ngram_gpu" else method
    check_choice("speculative_config's method", method, [*KINDS, None, *NGRAM_METHODS])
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
    check_names(options, [*field_names(SpeculativeConfig), *_DRAFT_NAMES, "method"], "speculative_config")
    rename(options, _DRAFT_NAMES)
    return (parallel_config or (KINDS[method].config if method else SpeculativeConfig))(**options)
