"""vLLM's options that this engine lacks. Each is taken silently, warned about or refused, by its value."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from autodeploy.base.flag_values import flag_of


class Lacking(NamedTuple):
    """The `usual` values ask for what happens anyway. Any other is refused, unless it `is_harmless`."""

    reason: str
    usual: tuple[Any, ...] = ()
    is_harmless: bool = False

    @property
    def is_switch(self) -> bool:
        return any(isinstance(value, bool) for value in self.usual)


def _ignored(reason: str, *usual: Any) -> Lacking:
    return Lacking(reason, usual, is_harmless=True)


def _refused(reason: str, *usual: Any) -> Lacking:
    return Lacking(reason, usual)


_OWN_KERNELS = "the engine has its own kernels and compiler"
_HUB_FILES = "transformers reads the model's Hugging Face files"
_FROM_TEMPLATE = "the format is derived from the chat template"
_ONE_ADAPTER = "this command runs one LoRA adapter, by --adapter"
_OWN_SAMPLING = "only `serve` has sampling defaults; this command samples as its flags say"
_LOGS = "the server's --log-level sets what is logged"
_CACHE_SIZE = "size the KV cache by kv_cache_config's max_tokens, or --kv-cache-tokens"
_ROPE = "change the config by hf_overrides"
_GENERATES = "the engine only generates text"
_GRAMMARS = "llguidance enforces every grammar, with the options of the request's structured_outputs"
_OWN_SUFFIXES = "suffix drafts are sized by max_draft_len, max_total_draft_tokens and max_pool_bytes"

# An entry that config.py also has applies only to the commands without that option's flag.
ENGINE = {
    "pipeline_parallel_size": _refused("there is no pipeline parallelism; tensor_parallel_size splits a model", 1),
    "data_parallel_size": _refused("replicas run on Ray, by --replicas or autodeploy.scale", 1),
    "enable_expert_parallel": _ignored("tensor_parallel_size alone decides how experts are split", False),
    "distributed_executor_backend": _ignored("ranks are plain processes", "mp", "uni", "external_launcher"),
    "disable_custom_all_reduce": _ignored(_OWN_KERNELS, False),
    "compilation_config": _ignored(_OWN_KERNELS, {}),
    "attention_backend": _ignored(_OWN_KERNELS, "auto"),
    "disable_cascade_attn": _ignored(_OWN_KERNELS, False, True),
    "max_seq_len_to_capture": _ignored(_OWN_KERNELS),
    "disable_sliding_window": _refused("a model's windows are always kept", False),
    "swap_space": _ignored("a preempted request is recomputed, not swapped", 0),
    "cpu_offload_gb": _refused("weights are not offloaded; quantization makes them smaller", 0),
    "kv_cache_memory_bytes": _refused(_CACHE_SIZE),
    "num_gpu_blocks_override": _refused(_CACHE_SIZE),
    "calculate_kv_scales": _refused("an FP8 KV cache takes the checkpoint's scales, or else 1", False),
    "kv_transfer_config": _refused("the KV cache stays within one engine"),
    "scheduling_policy": _refused("requests are served first come, first served", "fcfs"),
    "enable_sleep_mode": _ignored("an engine can always sleep", False, True),
    "enable_lora": _refused(_ONE_ADAPTER, False),
    "max_loras": _ignored(_ONE_ADAPTER, 1),
    "max_lora_rank": _ignored("an adapter may have any rank"),
    "max_cpu_loras": _ignored("memory keeps four times max_loras adapters, and all that are in use"),
    "lora_dtype": _ignored("the engine chooses an adapter's precision", "auto"),
    "fully_sharded_loras": _ignored("tensor_parallel_size alone decides how adapters are split", False),
    "tokenizer_mode": _ignored(_HUB_FILES, "auto", "hf"),
    "config_format": _ignored(_HUB_FILES, "auto", "hf"),
    "tokenizer_revision": _refused("download that revision, and give its folder as the tokenizer"),
    "code_revision": _refused("a model's code comes from its own revision"),
    "download_dir": _ignored("the variable HF_HUB_CACHE sets where models are kept"),
    "hf_token": _refused("set the variable HF_TOKEN, or log in to the Hub", True),
    "use_tqdm_on_load": _ignored("progress goes to the 'autodeploy' logger", False, True),
    "rope_scaling": _refused(_ROPE, {}),
    "rope_theta": _refused(_ROPE),
    "task": _refused(_GENERATES, "auto", "generate"),
    "runner": _refused(_GENERATES, "auto", "generate"),
    "convert": _refused(_GENERATES, "auto", "none"),
    "enable_prompt_embeds": _refused("a prompt is text or token ids", False),
    "generation_config": _ignored(_OWN_SAMPLING, "vllm"),
    "override_generation_config": _refused(_OWN_SAMPLING, {}),
    "logits_processors": _refused("use logit_bias or structured_outputs", []),
    "logprobs_mode": _refused("this command gives no logprobs", "raw_logprobs"),
    "guided_decoding_backend": _ignored(_GRAMMARS, "auto", "guidance"),
    "structured_outputs_config": _ignored(_GRAMMARS, {}),
    "limit_mm_per_prompt": _ignored("the limits on images are fixed", {}),
    "disable_chunked_mm_input": _ignored("chunking never changes the output", False),
    "mm_processor_kwargs": _refused("images are processed as the checkpoint says", {}),
    "allowed_local_media_path": _ignored("an image is never opened by its path", ""),
    "disable_log_stats": _ignored("metrics are always kept, and never logged", False, True),
    **dict.fromkeys(("spec_method", "spec_model", "spec_tokens"), _refused("put it in speculative_config")),
    "reasoning_parser": _ignored(_FROM_TEMPLATE, ""),
}
# `LLM` lacks these, and the server has them.
OFFLINE = {
    "chat_template": _refused("give it to chat()"),
    "max_logprobs": _ignored("only the server limits logprobs"),
    "served_model_name": _ignored("only the server has a name for the model"),
}
SERVER = {
    "enable_auto_tool_choice": _ignored(f"tools are always on, and {_FROM_TEMPLATE}", False),
    "tool_call_parser": _ignored(_FROM_TEMPLATE),
    "chat_template_content_format": _ignored(_FROM_TEMPLATE, "auto"),
    "enable_log_requests": _ignored(_LOGS, False),
    "disable_log_requests": _ignored(_LOGS, False),
    "uvicorn_log_level": _ignored(_LOGS),
    "disable_uvicorn_access_log": _ignored(_LOGS, False),
    "weight_transfer_config": _refused("weights come from a folder or as an adapter, by --trainer-dir"),
    "return_sampling_mask": _refused("the tokens that a draw could have given are not returned", False),
    "enable_scale_out": _ignored("/inference/v1/generate is always served", False, True),
    "lora_modules": _refused(_ONE_ADAPTER),
}
DRAFTER = {
    "enforce_eager": _ignored("the engine's enforce_eager covers the drafter", False),
    "disable_padded_drafter_batch": _ignored(_OWN_KERNELS, False, True),
    "attention_backend": _ignored(_OWN_KERNELS, "auto"),
    "moe_backend": _ignored(_OWN_KERNELS, "auto"),
    "use_local_argmax_reduction": _ignored(_OWN_KERNELS, False),
    "disable_logprobs": _ignored("drafts never change logprobs", False, True),
    "tensor_parallel_size": _refused("the drafter runs whole on rank 0", 1),
    "kv_cache_dtype": _ignored("the engine's kv_cache_dtype covers the drafter", "auto"),
    "num_speculative_tokens_per_batch_size": _refused("use draft_len_schedule, such as {1: 4, 8: 2, 32: 0}"),
    "code_revision": ENGINE["code_revision"],
    "rejection_sample_method": _refused("a request names its own acceptance rule", "standard", "strict"),
    "suffix_decoding_max_tree_depth": _ignored(_OWN_SUFFIXES),
    "suffix_decoding_max_spec_factor": _ignored(_OWN_SUFFIXES),
    "suffix_decoding_min_token_prob": _ignored(_OWN_SUFFIXES),
    "suffix_decoding_max_cached_requests": _ignored(f"{_OWN_SUFFIXES}, and shared if is_public_pool"),
}
CALL = {
    "priority": ENGINE["scheduling_policy"]._replace(usual=()),
    "mm_processor_kwargs": ENGINE["mm_processor_kwargs"],
    "chat_template_content_format": SERVER["chat_template_content_format"],
    "guided_options_request": _refused("use SamplingParams(structured_outputs=...)"),
}


def without(table: Mapping[str, Lacking], supported: Collection[str]) -> dict[str, Lacking]:
    return {name: lacking for name, lacking in table.items() if name not in supported}


def take_lacking(options: dict[str, Any], table: Mapping[str, Lacking], *, as_flags: bool = False) -> list[str]:
    """Removes the table's options, and returns a note on each that has no effect. Values may be secret."""
    notes = []
    for name in [name for name in options if name in table]:
        value, lacking = options.pop(name), table[name]
        if value is None or value in lacking.usual:
            continue
        shown = flag_of(name) if as_flags else name
        if not lacking.is_harmless:
            usual = " or ".join(map(repr, lacking.usual))
            raise ValueError(f"{shown} {f'must be {usual}' if usual else 'is not supported'}: {lacking.reason}")
        notes.append(f"{shown} ({lacking.reason})")
    return notes
