"""An engine's settings."""

import json
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import torch

from autodeploy.base.device import check_device
from autodeploy.base.validation import KnownKeywords, check_choice, check_flags, check_integer, check_number
from autodeploy.core.generation_config import OF_THE_MODEL, check_override
from autodeploy.core.speculative import DecodingConfig
from autodeploy.kernels import native
from autodeploy.kernels.weight_format import FLOAT_TYPES, QUANTIZATIONS, WeightFormat

DTYPES = FLOAT_TYPES
_MAX_RANKS = 64


def _is_json_object(value: Any) -> bool:
    try:
        json.dumps(value, sort_keys=True)
    except (TypeError, ValueError):
        return False
    return isinstance(value, dict) and all(isinstance(name, str) for name in value)


@dataclass(frozen=True, kw_only=True)
class KvCacheConfig(KnownKeywords):
    """The KV cache's settings. It holds the smaller of the two limits; on a CPU the fraction applies to free RAM."""

    free_gpu_memory_fraction: float = 0.9
    max_tokens: int | None = None
    enable_block_reuse: bool = True
    tokens_per_block: int = 32
    max_state_checkpoints: int | None = None

    def __post_init__(self) -> None:
        check_number("free_gpu_memory_fraction", self.free_gpu_memory_fraction, 0, 1)
        check_integer("KvCacheConfig.max_tokens", self.max_tokens, 1)
        check_integer("tokens_per_block", self.tokens_per_block, 1, 1024)
        check_integer("max_state_checkpoints", self.max_state_checkpoints, 0)
        check_flags(self, "enable_block_reuse")
        for name in ("free_gpu_memory_fraction", "enable_block_reuse", "tokens_per_block"):
            if getattr(self, name) is None:
                object.__setattr__(self, name, getattr(KvCacheConfig, name))


@dataclass(frozen=True)
class EngineConfig:
    """An engine's settings, named as `LLM`'s arguments; docs/reference/api.md describes them."""

    model: Any  # A name or a path, or a transformers model.
    _: KW_ONLY
    speculative_config: DecodingConfig | None = None
    dtype: str = "auto"
    device: str = "cpu"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    hf_config_path: str | os.PathLike[str] | None = None
    hf_overrides: Mapping[str, Any] | None = None
    adapter: str | os.PathLike[str] | None = None
    tokenizer: object = None
    skip_tokenizer_init: bool = False
    skip_loading_weights: bool = False
    revision: str | None = None
    trust_remote_code: bool = False
    kv_cache_config: KvCacheConfig = field(default_factory=KvCacheConfig)
    max_seq_len: int | None = None
    max_batch_size: int = 64
    max_num_tokens: int = 512
    world_size: int = 1
    disable_overlap_scheduler: bool = False
    enforce_eager: bool = False
    seed: int | None = None
    transforms: object = None
    generation_config: str | os.PathLike[str] = OF_THE_MODEL
    override_generation_config: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_choice("dtype", self.dtype, ("auto", *DTYPES))
        if self.quantization not in (*QUANTIZATIONS, None):
            raise ValueError(
                f"quantization must be one of {', '.join(map(repr, QUANTIZATIONS))}; got {self.quantization!r}. "
                "Leave it out for a quantised checkpoint, which loads by its own config"
            )
        check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        check_choice("kv_cache_dtype", self.kv_cache_dtype, ("auto", *DTYPES))
        check_integer("max_seq_len", self.max_seq_len, 2)
        for name in ("max_batch_size", "max_num_tokens"):
            check_integer(name, getattr(self, name), 1)
        check_integer("world_size (tensor_parallel_size)", self.world_size, 1, _MAX_RANKS)
        check_flags(self, "skip_tokenizer_init", "skip_loading_weights", "trust_remote_code")
        check_flags(self, "disable_overlap_scheduler", "enforce_eager")
        if not isinstance(self.kv_cache_config, KvCacheConfig):
            raise ValueError(f"kv_cache_config must be a KvCacheConfig or a dict; got {self.kv_cache_config!r}")
        check_device(self.device)
        if self.hf_overrides is not None and not _is_json_object(self.hf_overrides):
            raise ValueError(f"hf_overrides must be a dict that config.json could hold; got {self.hf_overrides!r:.80}")
        if not isinstance(self.generation_config, str | os.PathLike):
            raise ValueError(
                f"generation_config must be 'auto', 'vllm' or a folder; got {self.generation_config!r:.80}"
            )
        if (override := self.override_generation_config) is not None:
            if not _is_json_object(override):
                raise ValueError(f"override_generation_config must be a dict of JSON values; got {override!r:.80}")
            check_override(override)
        if self.tokenizer is not None and self.skip_tokenizer_init:
            raise ValueError("tokenizer and skip_tokenizer_init=True contradict each other: drop one")

    @property
    def async_scheduling(self) -> bool:
        """Whether scheduling and detokenising overlap the running step."""
        return not self.disable_overlap_scheduler

    @property
    def cache_dtype(self) -> torch.dtype:
        return DTYPES.get(self.kv_cache_dtype) or DTYPES.get(self.dtype, torch.float16)

    def weight_format(self, quantization: str | None) -> WeightFormat | None:
        """What floating-point matrices run in. `None` keeps the checkpoint's type, which a CPU widens exactly."""
        if quantization is not None:
            return QUANTIZATIONS[quantization]
        if self.dtype == "auto" or (self.dtype == "float32" and self.device == "cpu"):
            return None
        on_dot_products = self.dtype == "bfloat16" and self.device == "cpu" and native.has_bfloat16_products()
        return WeightFormat(self.dtype, bfloat16_products=on_dot_products)

    def for_checkpoint(self, stored: torch.dtype) -> "EngineConfig":
        """The config with dtype "auto" resolved. A GPU computes in its weights' type, so takes the checkpoint's."""
        if self.device == "cpu" or self.dtype != "auto":
            return self
        return replace(self, dtype=next((name for name, dtype in DTYPES.items() if dtype == stored), "float32"))
