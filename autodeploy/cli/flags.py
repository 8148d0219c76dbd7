"""The flags that commands share."""

import argparse
from pathlib import Path
from typing import Any

from autodeploy.base.flag_values import flag_of, json_object, positive
from autodeploy.compat import vllm_options
from autodeploy.compat.vllm_flags import add_vllm_flags
from autodeploy.core.config import OPTIONS, RUNNING
from autodeploy.core.option import SWITCH, Option

SAMPLING_FLAGS = {"temperature": float, "top_p": float, "top_k": int, "min_p": float, "asd_budget": float}


def lacking_flags(command: str) -> dict[str, vllm_options.Lacking]:
    supported = [option.vllm or option.name for option in OPTIONS if command in option.commands]
    supported += ["lora_modules"] if command in ("serve", "run-batch") else []
    return vllm_options.without(vllm_options.ENGINE | vllm_options.SERVER, supported)


def spellings(option: Option) -> list[str]:
    vllm_flag = flag_of(option.vllm) if option.vllm and not option.vllm_values else None
    return [flag for flag in dict.fromkeys((flag_of(option.flag_name), vllm_flag, option.short_flag)) if flag]


def _how_to_read(option: Option) -> dict[str, Any]:
    if option.kind is SWITCH:
        return {"action": argparse.BooleanOptionalAction}
    return {"type": option.kind.read, "metavar": option.kind.metavar, "choices": option.kind.choices}


def add_engine_options(parser: argparse.ArgumentParser, command: str) -> None:
    """The model, and the flags that the table of options gives this command. One that is left out is `None`."""
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a Hub id, a folder, a GGUF file, or org/repo:Q4_K_M")
    parser.add_argument("--threads", type=positive, metavar="N", help="default: one for each usable core")
    if command != "train":
        parser.add_argument(
            "--draft",
            metavar="DRAFTER",
            help="a draft head, a smaller model, or 'auto' for suffix drafts and the model's MTP head if it has one",
        )
        parser.add_argument("--draft-len", type=positive, metavar="N", help="tokens per draft (default: automatic)")
    group = parser.add_argument_group("engine options")
    for option in OPTIONS:
        if command in option.commands:
            group.add_argument(*spellings(option), default=None, help=option.help, **_how_to_read(option))
    if command in RUNNING:
        add_vllm_flags(group, lacking_flags(command))


def add_replica_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--replicas", type=positive, metavar="N", help="run this many engines on Ray")
    parser.add_argument("--ray-address", metavar="ADDRESS", help="a cluster's (default: start a local Ray)")


def add_sampling_options(parser: argparse.ArgumentParser, *, max_tokens: int) -> None:
    parser.add_argument("--max-tokens", type=positive, metavar="N", help=f"per answer (default: {max_tokens})")
    parser.set_defaults(default_max_tokens=max_tokens)
    for name, kind in SAMPLING_FLAGS.items():
        parser.add_argument(flag_of(name), type=kind, metavar="N")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="ends an answer; may be repeated")
    parser.add_argument("--regex", metavar="PATTERN", help="what every answer must match")
    parser.add_argument("--json-schema", metavar="JSON", help="what every answer must fit")
    parser.add_argument("--sampling-params", type=json_object, metavar="JSON", help="any other SamplingParams fields")
    parser.add_argument("--ignore-eos", action="store_true", default=None, help="go on until --max-tokens")


def add_prompt_options(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    source = parser.add_mutually_exclusive_group(required=required)
    source.add_argument("--prompt", metavar="TEXT")
    source.add_argument("--prompts", type=Path, metavar="FILE", help="JSON Lines, JSON, CSV, TSV or plain text")
    parser.add_argument("--limit", type=positive, metavar="N", help="use only the first N prompts")
    parser.add_argument("--raw", action="store_true", help="do not wrap prompts in the model's chat template")
