"""vLLM's flags that are no mere spelling of one of ours. The command and `EngineArgs` both have them."""

import argparse
from collections.abc import Mapping
from typing import Any

from autodeploy.base.flag_values import flag_of, json_or_text
from autodeploy.compat.vllm_options import Lacking
from autodeploy.core.config import OPTIONS

_SHORT_FLAGS = {"pipeline_parallel_size": ["-pp"], "data_parallel_size": ["-dp"]}
_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_TRANSLATED = {option.vllm: option for option in OPTIONS if option.vllm and option.vllm_values}
TRANSLATED_KEYWORDS = *_TRANSLATED, "enable_chunked_prefill"


def add_vllm_flags(parser: argparse._ActionsContainer, lacking_options: Mapping[str, Lacking]) -> None:
    """The lacking ones are unlisted. They are there so that each gets its reason, and not "unrecognized arguments"."""
    for name, option in _TRANSLATED.items():
        kind = _SWITCH if True in (option.vllm_values or ()) else {}
        parser.add_argument(flag_of(name), help=f"vLLM's way to set {option.name}", **kind)
    parser.add_argument("--enable-chunked-prefill", help="Has no effect, since it is always on", **_SWITCH)
    for name, lacking in lacking_options.items():
        kind = _SWITCH if lacking.is_switch and name != "hf_token" else {"type": json_or_text}
        parser.add_argument(flag_of(name), *_SHORT_FLAGS.get(name, []), help=argparse.SUPPRESS, **kind)
