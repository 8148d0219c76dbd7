"""`LLM`'s arguments as a dataclass and as a script's flags, under vLLM's names."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from autodeploy.base.validation import KnownKeywords
from autodeploy.compat import vllm_options
from autodeploy.compat.flag_values import add_lacking_flags, context_length, flag_names, json_or_text, token_count
from autodeploy.compat.options import OPTION_NAMES

Parser = TypeVar("Parser", bound="argparse._ActionsContainer")

_LACKING = vllm_options.ENGINE | vllm_options.OFFLINE
_SWITCHES = (
    *("trust_remote_code", "skip_tokenizer_init", "enforce_eager", "async_scheduling"),
    *("enable_prefix_caching", "enable_chunked_prefill"),
)
_FLAG_TYPES = {
    **dict.fromkeys(("model", "tokenizer", "revision", "hf_config_path", "adapter", "load_format"), str),
    **dict.fromkeys(("device", "dtype", "kv_cache_dtype", "quantization"), str),
    **dict.fromkeys(("seed", "tensor_parallel_size", "max_num_seqs", "block_size"), int),
    **dict.fromkeys(("speculative_config", "hf_overrides", "kv_cache_config", "transforms"), json_or_text),
    "max_model_len": context_length,
    "max_num_batched_tokens": token_count,
    "gpu_memory_utilization": float,
}

if TYPE_CHECKING:
    _Fields = Any
else:
    _Fields = dataclasses.make_dataclass(
        "EngineArgs", [(name, Any, None) for name in (*OPTION_NAMES, *_LACKING)], bases=(KnownKeywords,)
    )


class EngineArgs(_Fields):
    """Has a field for each of `LLM`'s arguments, with `None` for unset: `LLM(**dataclasses.asdict(engine_args))`."""

    @staticmethod
    def add_cli_args(parser: Parser) -> Parser:
        """Adds flags to a parser or a group, so that `LLM(**vars(parser.parse_args()))` works."""
        for name, kind in _FLAG_TYPES.items():
            parser.add_argument(*flag_names(name), type=kind)
        for name in _SWITCHES:
            parser.add_argument(*flag_names(name), action=argparse.BooleanOptionalAction)
        add_lacking_flags(parser, _LACKING)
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
