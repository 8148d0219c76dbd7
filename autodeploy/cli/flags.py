"""The flags that commands share."""

import argparse
import json
from pathlib import Path
from typing import Any

from autodeploy.compat import vllm_options
from autodeploy.compat.flag_values import add_lacking_flags, context_length, flag_names, token_count
from autodeploy.compat.options import DTYPE_NAMES
from autodeploy.core.config import DTYPES
from autodeploy.kernels.weight_format import QUANTIZATIONS

SAMPLING_FLAGS = {"temperature": float, "top_p": float, "top_k": int, "min_p": float, "asd_budget": float}


def lacking_flags(*, serves: bool) -> dict[str, vllm_options.Lacking]:
    table = vllm_options.ENGINE | vllm_options.SERVER
    return vllm_options.but_generation(table) if serves else table


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer; got {text!r}")
    return int(text)


def json_object(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise argparse.ArgumentTypeError(f"must be a JSON object; got {text!r}")
    return fields


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub id, a folder, a GGUF file, or org/repo:Q4_K_M")
    parser.add_argument(
        "--max-seq-len", "--max-model-len", type=context_length, metavar="N", help="prompt plus output tokens"
    )
    parser.add_argument("--threads", type=positive, metavar="N", help="default: one for each usable core")
    parser.add_argument("--revision", help="the model's branch, tag or commit on the Hub")
    parser.add_argument("--hf-config-path", metavar="ORIGINAL", help="the config and tokenizer for a GGUF file")
    parser.add_argument("--hf-overrides", type=json_object, metavar="JSON", help="fields to replace in config.json")
    parser.add_argument("--adapter", metavar="LORA", help="the Hub id or folder of a PEFT LoRA adapter")
    parser.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the model")


def add_draft_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--draft",
        metavar="DRAFTER",
        help="a draft head, a smaller model, or 'auto' for suffix drafts and the model's MTP head if it has one",
    )
    parser.add_argument("--draft-len", type=positive, metavar="N", help="tokens per draft (default: automatic)")
    parser.add_argument(
        "--speculative-config", type=json_object, metavar="JSON", help="more options for the drafter, such as its tree"
    )


def add_tokenizer_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokenizer", metavar="NAME", help="a Hub id or folder (default: the model's)")


def add_transforms_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--transforms", type=json_object, metavar="JSON", help="the passes to switch off")


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda where there is a GPU)")


def add_precision_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=["auto", *DTYPES, *DTYPE_NAMES], default="auto")
    parser.add_argument(
        *flag_names("quantization"), choices=list(QUANTIZATIONS), help="quantise the target, which changes its output"
    )
    parser.add_argument("--kv-cache-dtype", choices=["auto", *DTYPES], default="auto")


def add_llm_options(parser: argparse.ArgumentParser, *, serves: bool = False) -> None:
    add_model_options(parser)
    add_draft_options(parser)
    add_precision_options(parser)
    add_device_option(parser)
    parser.add_argument(
        "--world-size", *flag_names("tensor_parallel_size"), type=positive, metavar="N", help="tensor parallel size"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add_tokenizer_option(parser)
    add_transforms_option(parser)
    for name, text in {
        "--enforce-eager": "use no CUDA graphs",
        "--skip-tokenizer-init": "take and give only token ids",
        "--skip-loading-weights": "use random weights",
        "--disable-overlap-scheduler": "make the text between steps, not during them",
    }.items():
        parser.add_argument(name, action="store_true", default=None, help=text)
    parser.add_argument("--load-format", help=argparse.SUPPRESS)
    for name in ("--async-scheduling", "--enable-chunked-prefill"):
        parser.add_argument(name, action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
    add_lacking_flags(parser, lacking_flags(serves=serves))


def add_capacity_options(parser: argparse.ArgumentParser) -> None:
    for names, text in {
        ("--max-batch-size", "--max-num-seqs"): "the most sequences in a batch",
        (
            "--max-num-tokens",
            "--max-num-batched-tokens",
        ): "the most tokens in one step; longer prompts use chunked prefill",
        ("--kv-cache-tokens",): "the most tokens that the KV cache holds",
        ("--tokens-per-block", "--block-size"): "the KV cache's page size",
    }.items():
        parser.add_argument(*names, type=token_count, metavar="N", help=text)
    parser.add_argument(
        "--max-state-checkpoints",
        type=int,
        metavar="N",
        help="the states of a hybrid model that the prefix cache keeps",
    )
    parser.add_argument(
        "--free-gpu-memory-fraction", "--gpu-memory-utilization", type=float, metavar="SHARE", help="for the KV cache"
    )
    parser.add_argument("--enable-prefix-caching", action=argparse.BooleanOptionalAction, help="(default: on)")


def add_replica_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--replicas", type=positive, metavar="N", help="run this many engines on Ray")
    parser.add_argument("--ray-address", metavar="ADDRESS", help="a cluster's (default: start a local Ray)")


def add_engine_options(parser: argparse.ArgumentParser, *, max_tokens: int) -> None:
    add_llm_options(parser)
    parser.add_argument(
        "--max-tokens", type=positive, default=max_tokens, metavar="N", help="per answer (default: %(default)s)"
    )
    parser.set_defaults(default_max_tokens=max_tokens)
    for name, kind in SAMPLING_FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="ends an answer; may be repeated")
    parser.add_argument("--regex", metavar="PATTERN", help="what every answer must match")
    parser.add_argument("--json-schema", metavar="JSON", help="what every answer must fit")
    parser.add_argument("--sampling-params", type=json_object, metavar="JSON", help="any other SamplingParams fields")
    parser.add_argument("--ignore-eos", action="store_true", help="generate --max-tokens tokens regardless")


def add_prompt_options(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    source = parser.add_mutually_exclusive_group(required=required)
    source.add_argument("--prompt", metavar="TEXT")
    source.add_argument("--prompts", type=Path, metavar="FILE", help="JSON Lines, JSON, CSV, TSV or plain text")
    parser.add_argument("--limit", type=positive, metavar="N", help="use only the first N prompts")
    parser.add_argument("--raw", action="store_true", help="do not wrap prompts in the model's chat template")
