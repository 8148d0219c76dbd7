"""What a server must know of an engine's options, and what it says of them at its start."""

from typing import Any, NamedTuple, Self

import torch

from autodeploy.base.device import torch_device
from autodeploy.base.log import logger
from autodeploy.core.config import EngineConfig
from autodeploy.core.generation_config import GenerationConfig
from autodeploy.core.kv_cache_spec import KVCacheSpec
from autodeploy.core.speculative import DecodingConfig, SpeculativeConfig
from autodeploy.llm import LLM
from autodeploy.runtime.cache.manager import KVCacheManager


def _device(config: EngineConfig) -> str:
    device = torch_device(config.device)
    shown = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
    return shown if config.world_size == 1 else f"{shown}, for the first of {config.world_size} ranks"


def _cache(kv_cache: KVCacheManager) -> str:
    """Layers with a window keep few tokens, so they set the number only if all layers have one."""
    size = sum(group.pool.num_pages * group.spec.page_bytes(kv_cache.page_size) for group in kv_cache.groups)
    shown = f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
    paged = [
        (bool(group.spec.lookback.limit), group.pool.num_pages)
        for group in kv_cache.groups
        if isinstance(group.spec, KVCacheSpec) and not group.spec.is_drafter
    ]
    return f"{min(paged)[1] * kv_cache.page_size:,} tokens in {shown}" if paged else f"states alone, in {shown}"


def _drafters(speculation: DecodingConfig | None) -> str:
    sources = [speculation.name] if isinstance(speculation, SpeculativeConfig) else []
    sources += ["suffix drafts"] if speculation and speculation.suffixes else []
    return " and ".join(sources) or "none"


def _vllm_config(config: EngineConfig, max_seq_len: int) -> dict[str, Any]:
    """The parts of vLLM's `/server_info` that trainers read."""
    model = {
        "model": str(config.model),
        "dtype": config.dtype if config.dtype == "auto" else f"torch.{config.dtype}",
        "quantization": config.quantization,
        "max_model_len": max_seq_len,
        "logprobs_mode": config.logprobs_mode,
        "return_sampling_mask": False,
    }
    limits = {"max_loras": config.max_loras, "max_lora_rank": config.max_lora_rank}
    ranks = {"tensor_parallel_size": config.world_size, "data_parallel_size": 1, "world_size": config.world_size}
    return {
        "model_config": model,
        "lora_config": limits if config.enable_lora else None,
        "parallel_config": ranks,
        "weight_transfer_config": None,
    }


class ServedModel(NamedTuple):
    name: str
    max_batch_size: int
    max_seq_len: int
    has_public_pool: bool  # Of suffix drafts.
    generation: GenerationConfig
    facts: dict[str, str]  # For the log.
    vllm_config: dict[str, Any]

    @classmethod
    def of(cls, llm: LLM) -> Self:
        config, client = llm.config, llm.engine_client
        speculation = config.speculative_config
        suffixes = speculation.suffixes if speculation else None
        has_public_pool = bool(suffixes and suffixes.is_public_pool)
        max_seq_len = client.encoder.max_seq_len
        facts = {
            "Device": _device(config),
            "Threads": str(torch.get_num_threads()),
            "Context length": f"{max_seq_len:,} tokens",
            "KV cache": _cache(client.engine.kv_cache) if client.engine else "none",
            "Drafter": _drafters(speculation),
            "Adapter": llm._adapter_name or ("by a request's model" if config.enable_lora else "none"),
        }
        limits = config.max_batch_size, max_seq_len
        vllm_config = _vllm_config(config, max_seq_len)
        return cls(str(config.model), *limits, has_public_pool, llm._generation_config, facts, vllm_config)

    @property
    def takes_adapters(self) -> bool:
        return self.vllm_config["lora_config"] is not None

    def log(self) -> None:
        for name, value in self.facts.items():
            logger.info("%s: %s", name, value)
        self.generation.log(self.max_seq_len)
