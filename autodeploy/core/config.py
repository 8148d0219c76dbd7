"""The table of an engine's options.

`LLM`'s keywords, the command's flags, `EngineArgs` and docs/reference/options.md all follow from these entries.
After changing one, rewrite that page with `python -m tests.core.options_page`.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

import torch

from autodeploy.base.device import check_device
from autodeploy.base.flag_values import context_length, json_object, positive, token_count
from autodeploy.base.validation import KnownKeywords, check_number
from autodeploy.core.generation_config import OF_THE_MODEL, check_override
from autodeploy.core.option import SWITCH, Kind, check_options, integer, one_of, option, options_of
from autodeploy.core.speculative import DecodingConfig
from autodeploy.kernels import native
from autodeploy.kernels.cache_format import CACHE_FORMATS, CacheFormat
from autodeploy.kernels.weight_format import FLOAT_TYPES, QUANTIZATIONS, WeightFormat

# The commands that have an option's flag.
BATCHING = "generate", "serve", "run-batch", "check"
RUNNING = *BATCHING, "chat", "bench"
INSPECTING = *RUNNING, "inspect"
EVERY_COMMAND = *INSPECTING, "export", "train"
_WITH_ADAPTERS = "serve", "run-batch", "inspect"

LOGPROBS_MODES = "raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"
LEAST_DEFAULT_STEP_ROWS = 512
DTYPES = FLOAT_TYPES
DTYPE_NAMES = {"float": "float32", "half": "float16"}
CACHE_DTYPE_NAMES = DTYPE_NAMES | {"fp8_e4m3": "fp8"}
# vLLM's load formats, and whether each skips loading. The loader tells the real ones by a checkpoint's files.
_LOAD_FORMATS = dict.fromkeys(("auto", "hf", "safetensors", "pt", "gguf"), False) | {"dummy": True}


def _is_json_object(value: Any) -> bool:
    try:
        json.dumps(value, sort_keys=True)
    except (TypeError, ValueError):
        return False
    return isinstance(value, dict) and all(isinstance(name, str) for name in value)


def _check_quantization(name: str, value: Any) -> None:
    if value not in (*QUANTIZATIONS, None):
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, QUANTIZATIONS))}; got {value!r}. "
            "Leave it out for a quantised checkpoint, which loads by its own config"
        )


def _check_hf_overrides(name: str, value: Any) -> None:
    if value is not None and not _is_json_object(value):
        raise ValueError(f"{name} must be a dict that config.json could hold; got {value!r:.80}")


def _check_generation_source(name: str, value: Any) -> None:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{name} must be 'auto', 'vllm' or a folder; got {value!r:.80}")


def _check_generation_override(name: str, value: Any) -> None:
    if value is not None and not _is_json_object(value):
        raise ValueError(f"{name} must be a dict of JSON values; got {value!r:.80}")
    check_override(value or {})


_SHARE = Kind("SHARE", float, lambda name, value: check_number(name, value, 0, 1))
_JSON = Kind("JSON", json_object)
_DTYPE = one_of("auto", *DTYPES)._replace(choices=("auto", *DTYPES, *DTYPE_NAMES))
_CACHE_DTYPE = one_of("auto", *CACHE_FORMATS)._replace(choices=("auto", *CACHE_FORMATS, *CACHE_DTYPE_NAMES))
_QUANTIZATION = Kind(None, check=_check_quantization, choices=tuple(QUANTIZATIONS))


@dataclass(frozen=True, kw_only=True)
class KvCacheConfig(KnownKeywords):
    """The KV cache's settings. It holds the smaller of the two limits; on a CPU the fraction applies to free RAM."""

    _ADVICE: ClassVar[Mapping[str, str]] = {"dtype": "LLM's kv_cache_dtype"}

    free_gpu_memory_fraction: float = option(0.9, _SHARE, BATCHING, vllm="gpu_memory_utilization")
    """The KV cache's limit, as a share of the device's free memory."""
    max_tokens: int | None = option(
        None, integer(1, read=token_count), BATCHING, flag_name="kv_cache_tokens", shown_name="KvCacheConfig.max_tokens"
    )
    """The most tokens that the KV cache holds. The limit is for each
    [group of layers](../internals/architecture.md#the-kv-cache), and is rounded up to whole pages."""
    enable_block_reuse: bool = option(
        True, SWITCH, BATCHING, vllm="enable_prefix_caching", flag_name="enable_prefix_caching"
    )
    """Turns on the prefix cache."""
    tokens_per_block: int = option(32, integer(1, 1024, token_count), BATCHING, vllm="block_size")
    """The KV cache's page size, from 1 to 1024."""
    max_state_checkpoints: int | None = option(None, integer(0), BATCHING, shown_default="by batch size and memory")
    """How many states of a [hybrid model](hybrids.md#memory) the prefix cache keeps."""

    def __post_init__(self) -> None:
        check_options(self, CACHE_OPTIONS)
        self._default_unset_fields()


CACHE_OPTIONS = options_of(KvCacheConfig)


@dataclass(frozen=True)
class EngineConfig:
    """An engine's settings, named as `LLM`'s arguments."""

    model: Any  # A name or a path, or a transformers model.
    _: KW_ONLY
    speculative_config: DecodingConfig | None = option(None, _JSON, (*INSPECTING, "export"))
    """A [drafter](../guide/drafters.md) and its options, such as its tree. [`"auto"`](../guide/automatic.md) means
    the model's own MTP head, if any, and suffix drafts."""
    dtype: str = option("auto", _DTYPE, INSPECTING)
    """The [precision](api.md#precision) of the weights and the KV cache."""
    device: str = option("cpu", Kind("DEVICE"), (*INSPECTING, "train"), shown_default="auto")
    """`"cpu"`, `"cuda"`, `"cuda:N"`, or `"auto"` for a [GPU](../guide/gpu.md) if there is one that can be used."""
    quantization: str | None = option(None, _QUANTIZATION, INSPECTING, short_flag="-q")
    """[Quantises the target](../guide/quantization.md#while-loading), which changes its output."""
    kv_cache_dtype: str = option("auto", _CACHE_DTYPE, INSPECTING)
    """The KV cache's type, in place of what `dtype` implies. An
    [FP8 cache](../guide/quantization.md#the-kv-cache) changes the output."""
    hf_config_path: str | os.PathLike[str] | None = option(None, Kind("ORIGINAL"), EVERY_COMMAND)
    """The Hub id or folder whose config and tokenizer to use, [for a GGUF file](gguf.md)."""
    hf_overrides: Mapping[str, Any] | None = option(None, Kind("JSON", json_object, _check_hf_overrides), EVERY_COMMAND)
    """[Fields to replace](checkpoints.md#overriding-the-config) in the target's config."""
    adapter: str | os.PathLike[str] | None = option(None, Kind("LORA"), EVERY_COMMAND)
    """The Hub id or folder of a PEFT [LoRA adapter](checkpoints.md#lora-adapters)."""
    enable_lora: bool = option(False, SWITCH, _WITH_ADAPTERS)
    """Lets each request name [its own adapter](../guide/adapters.md)."""
    max_loras: int = option(4, integer(1, 256), _WITH_ADAPTERS)
    """The most adapters in one batch, with `enable_lora`. Requests for others wait."""
    max_lora_rank: int = option(16, integer(1, 512), _WITH_ADAPTERS)
    """The highest rank that a request's adapter may have."""
    tokenizer: object = option(None, Kind("NAME"), INSPECTING, shown_default="the model's")
    """The tokenizer's Hub id or folder. `LLM` also takes a transformers tokenizer."""
    skip_tokenizer_init: bool = option(False, SWITCH, RUNNING)
    """Prompts must be token ids, and outputs have no text."""
    skip_loading_weights: bool = option(False, SWITCH, RUNNING, vllm="load_format", vllm_values=_LOAD_FORMATS)
    """Gives the target and the drafter random weights, so that only their configs are needed."""
    revision: str | None = option(None, Kind("REVISION"), EVERY_COMMAND)
    """The model's branch, tag or commit on the Hub."""
    trust_remote_code: bool = option(False, SWITCH, EVERY_COMMAND)
    """Runs code that comes with a model."""
    kv_cache_config: KvCacheConfig = option(KvCacheConfig(), _JSON, commands=(), shown_default="KvCacheConfig()")
    """A `KvCacheConfig`, or a dict of [its fields](#the-kv-cache)."""
    max_seq_len: int | None = option(None, integer(2, read=context_length), EVERY_COMMAND, vllm="max_model_len")
    """The most tokens in a prompt and its answer together. By default it is the model's context length."""
    max_batch_size: int = option(64, integer(1, read=token_count), BATCHING, vllm="max_num_seqs")
    """The most sequences that run at once."""
    max_num_tokens: int | None = option(
        None, integer(1, read=token_count), BATCHING, vllm="max_num_batched_tokens", shown_default="by device"
    )
    """The most tokens in one pass of the target; longer prompts get chunked prefill. By default it is 512 on a CPU.
    A GPU takes 4096, or as few as 512 where the weights leave little memory."""
    world_size: int = option(
        1,
        integer(1, 64, positive),
        RUNNING,
        vllm="tensor_parallel_size",
        short_flag="-tp",
        shown_name="world_size (tensor_parallel_size)",
    )
    """The number of [processes that share the target](../guide/ranks.md), up to 64."""
    disable_overlap_scheduler: bool = option(
        False, SWITCH, RUNNING, vllm="async_scheduling", vllm_values={True: False, False: True}
    )
    """Detokenises on the engine's thread, between steps, and keeps a GPU from running ahead.
    `llm.config.async_scheduling` is the opposite."""
    enforce_eager: bool = option(False, SWITCH, RUNNING)
    """A [GPU](../guide/gpu.md) uses no CUDA graphs."""
    seed: int | None = option(None, integer(-(2**63), 2**64 - 1), RUNNING)
    """Makes sampling repeatable. It fixes the seeds of the requests that have none, by the order in which they come."""
    logprobs_mode: str = option("raw_logprobs", one_of(*LOGPROBS_MODES), ("generate", "serve", "run-batch"))
    """What an answer's [logprobs](../guide/sampling.md#what-logprobs-hold) are: the model's own, or those that
    tokens are drawn from, after penalties, temperature and truncation. The modes with `logits` leave out the
    softmax."""
    transforms: object = option(None, _JSON, INSPECTING)
    """[Configures or switches off passes](../guide/extending.md). `LLM` can also add some."""
    generation_config: str | os.PathLike[str] = option(
        OF_THE_MODEL, Kind("SOURCE", check=_check_generation_source), ("serve", "run-batch")
    )
    """Where a server's [sampling defaults](../guide/serving.md#sampling-defaults) come from: `"auto"` for the model's,
    `"vllm"` for none, or a folder. `get_default_sampling_params()` gives the same."""
    override_generation_config: Mapping[str, Any] | None = option(
        None, Kind("JSON", json_object, _check_generation_override), ("serve", "run-batch")
    )
    """Sampling defaults that replace those of `generation_config`."""

    def __post_init__(self) -> None:
        check_options(self, ENGINE_OPTIONS)
        check_device(self.device)
        if not isinstance(self.kv_cache_config, KvCacheConfig):
            raise ValueError(f"kv_cache_config must be a KvCacheConfig or a dict; got {self.kv_cache_config!r}")
        if self.tokenizer is not None and self.skip_tokenizer_init:
            raise ValueError("tokenizer and skip_tokenizer_init=True contradict each other: drop one")

    @property
    def async_scheduling(self) -> bool:
        """Whether scheduling and detokenising overlap the running step."""
        return not self.disable_overlap_scheduler

    @property
    def step_rows(self) -> int:
        """`max_num_tokens`, or until an engine has chosen that, the least that it would."""
        return self.max_num_tokens or LEAST_DEFAULT_STEP_ROWS

    @property
    def cache_format(self) -> CacheFormat:
        return CACHE_FORMATS.get(self.kv_cache_dtype) or CACHE_FORMATS.get(self.dtype, CACHE_FORMATS["float16"])

    def weight_format(self, quantization: str | None) -> WeightFormat | None:
        """What floating-point matrices run in. `None` keeps the checkpoint's type, which a CPU widens exactly."""
        if quantization is not None:
            return QUANTIZATIONS[quantization]
        if self.dtype == "auto" or (self.dtype == "float32" and self.device == "cpu"):
            return None
        on_dot_products = self.dtype == "bfloat16" and self.device == "cpu" and native.has_bfloat16_products()
        return WeightFormat(self.dtype, bfloat16_products=on_dot_products)

    def for_checkpoint(self, stored: torch.dtype, has_fp8_weights: bool) -> "EngineConfig":
        """The config with dtype "auto" resolved. A GPU computes in its weights' type, so takes the checkpoint's.

        As in vLLM, quantization "fp8" only names an FP8 checkpoint's scheme, and leaves its floats alone.
        """
        config = replace(self, quantization=None) if has_fp8_weights and self.quantization == "fp8" else self
        if self.device == "cpu" or self.dtype != "auto":
            return config
        return replace(config, dtype=next((name for name, dtype in DTYPES.items() if dtype == stored), "float32"))


ENGINE_OPTIONS = options_of(EngineConfig)
OPTIONS = *ENGINE_OPTIONS, *CACHE_OPTIONS
