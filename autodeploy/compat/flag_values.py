"""Reads the values of engine flags, for the command and for `EngineArgs`."""

import argparse
import json
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from autodeploy.compat.vllm_options import Lacking

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
SHORT_FLAGS = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "quantization": "-q",
}


def flag_names(name: str) -> list[str]:
    return [f"--{name.replace('_', '-')}", *([SHORT_FLAGS[name]] if name in SHORT_FLAGS else [])]


def token_count(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if parts := re.fullmatch(r"(\d{1,18}(?:\.\d{1,6})?)([kmKM]?)", text):
        count = Fraction(parts[1]) * _UNITS[parts[2]]
        if count.denominator == 1 and count > 0:
            return int(count)
    raise argparse.ArgumentTypeError(f"must be a positive integer, which may end in k or K; got {text!r}")


def context_length(text: str) -> int | None:
    return None if text in ("auto", "-1") else token_count(text)


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def add_lacking_flags(parser: Any, table: Mapping[str, Lacking]) -> None:
    """Adds them to a parser or a group, unlisted, so that each gets its reason and not "unrecognized arguments"."""
    for name, lacking in table.items():
        kind: dict[str, Any] = {"type": json_or_text}
        if lacking.is_switch and name != "hf_token":
            kind = {"action": argparse.BooleanOptionalAction}
        parser.add_argument(*flag_names(name), help=argparse.SUPPRESS, **kind)
