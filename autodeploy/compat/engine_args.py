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
_NAMES = *KEYWORDS, *LACKING_KEYWORDS

if TYPE_CHECKING:
    _Fields = Any
else:
    _Fields = dataclasses.make_dataclass(
        "EngineArgs",
        [(name, Any, dataclasses.field(default=None, kw_only=name != "model")) for name in _NAMES],
        bases=(KnownKeywords,),
    )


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
