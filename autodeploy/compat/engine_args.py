"""`LLM`'s arguments as a dataclass and as a script's flags, under vLLM's names."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from autodeploy.base.flag_values import flag_of, json_object, json_or_text
from autodeploy.base.validation import KnownKeywords
from autodeploy.compat.options import KEYWORDS, LACKING_KEYWORDS
from autodeploy.compat.vllm_flags import add_vllm_flags
from autodeploy.core.config import OPTIONS
from autodeploy.core.option import SWITCH

Parser = TypeVar("Parser", bound="argparse._ActionsContainer")

# Fields can be given by position, so these keep their released places. A new option needs no entry here.
_RELEASED_ORDER = """
    model speculative_config dtype device quantization kv_cache_dtype hf_config_path hf_overrides adapter tokenizer
    skip_tokenizer_init skip_loading_weights revision trust_remote_code kv_cache_config max_seq_len max_batch_size
    max_num_tokens world_size disable_overlap_scheduler enforce_eager seed transforms max_model_len max_num_seqs
    max_num_batched_tokens tensor_parallel_size async_scheduling load_format gpu_memory_utilization block_size
    enable_prefix_caching runtime attention_config model_impl enable_chunked_prefill pipeline_parallel_size
    data_parallel_size enable_expert_parallel distributed_executor_backend disable_custom_all_reduce compilation_config
    attention_backend disable_cascade_attn max_seq_len_to_capture disable_sliding_window swap_space cpu_offload_gb
    kv_cache_memory_bytes num_gpu_blocks_override kv_transfer_config scheduling_policy enable_sleep_mode enable_lora
    max_loras max_lora_rank tokenizer_mode config_format tokenizer_revision code_revision download_dir hf_token
    use_tqdm_on_load rope_scaling rope_theta task runner convert enable_prompt_embeds generation_config
    override_generation_config logits_processors logprobs_mode guided_decoding_backend structured_outputs_config
    limit_mm_per_prompt disable_chunked_mm_input mm_processor_kwargs allowed_local_media_path disable_log_stats
    spec_method spec_model spec_tokens reasoning_parser chat_template max_logprobs served_model_name
"""
_NAMES = dict.fromkeys((*_RELEASED_ORDER.split(), *KEYWORDS, *LACKING_KEYWORDS))

if TYPE_CHECKING:
    _Fields = Any
else:
    _Fields = dataclasses.make_dataclass("EngineArgs", [(name, Any, None) for name in _NAMES], bases=(KnownKeywords,))


class EngineArgs(_Fields):
    """Has a field for each of `LLM`'s arguments, with `None` for unset: `LLM(**dataclasses.asdict(engine_args))`."""

    @staticmethod
    def add_cli_args(parser: Parser) -> Parser:
        """Adds flags to a parser or a group, so that `LLM(**vars(parser.parse_args()))` works."""
        parser.add_argument("--model", type=str, help="A Hub id, a folder or a GGUF file")
        for option in OPTIONS:
            keyword = option.vllm or option.name
            if keyword not in KEYWORDS or option.vllm_values:  # It is set through kv_cache_config, or added below.
                continue
            flags = filter(None, (flag_of(keyword), option.short_flag))
            if option.kind is SWITCH:
                parser.add_argument(*flags, action=argparse.BooleanOptionalAction, help=option.help)
            else:  # `LLM` checks the value, and takes text such as speculative_config="auto".
                read = json_or_text if option.kind.read is json_object else option.kind.read
                parser.add_argument(*flags, type=read, metavar=option.kind.metavar, help=option.help)
        add_vllm_flags(parser, LACKING_KEYWORDS)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**{name: value for name, value in vars(args).items() if name in cls.__dataclass_fields__})


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Takes `--max_model_len` for `--max-model-len`."""

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        return super().parse_known_args(list(map(self._respelled, sys.argv[1:] if args is None else args)), namespace)

    def _respelled(self, word: str) -> str:
        flag, equals, value = word.partition("=")
        dashed = flag.replace("_", "-")
        known = self._option_string_actions
        return dashed + equals + value if flag.startswith("--") and flag not in known and dashed in known else word
