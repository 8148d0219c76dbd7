"""The arguments that commands share, and what they turn into."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

import torch

from autodeploy import LLM, SamplingParams
from autodeploy.cli.prompt_files import FilePrompt, read_prompts
from autodeploy.core.config import DTYPES
from autodeploy.core.speculative import NGRAM_METHODS

_SAMPLING_FLAGS = {"temperature": float, "top_p": float, "top_k": int, "min_p": float, "seed": int, "asd_budget": float}
_RULE_FIELDS = (
    "ratio_test",
    "threshold_single",
    "threshold_acc",
    "asd_budget",
    "asd_local_ratio",
    "asd_max_mismatches",
)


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
    parser.add_argument("model", metavar="MODEL", help="a Hub id or a folder")
    parser.add_argument("--max-seq-len", type=positive, metavar="N", help="prompt and answer together")
    parser.add_argument("--threads", type=positive, metavar="N", help="default: torch's thread count")
    parser.add_argument("--revision", help="the model's branch, tag or commit on the Hub")
    parser.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the model")


def add_draft_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--draft",
        metavar="DRAFTER",
        help="a draft head, a smaller model with the same tokenizer, or 'auto' for neither",
    )
    parser.add_argument("--draft-len", type=positive, metavar="N", help="tokens per draft (default: automatic)")
    parser.add_argument(
        "--speculative-config", type=json_object, metavar="JSON", help="more options for the drafter, such as its tree"
    )


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda where there is a GPU)")


def add_precision_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=["auto", *DTYPES], default="auto")
    parser.add_argument("--quantization", choices=["int8"], help="quantise the target, which changes its output")


def add_engine_options(parser: argparse.ArgumentParser, *, max_tokens: int) -> None:
    add_model_options(parser)
    add_draft_options(parser)
    parser.add_argument(
        "--max-tokens", type=positive, default=max_tokens, metavar="N", help="per answer (default: %(default)s)"
    )
    for name, kind in _SAMPLING_FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="ends an answer; may be repeated")
    parser.add_argument("--regex", metavar="PATTERN", help="what every answer must match")
    parser.add_argument("--json-schema", metavar="JSON", help="what every answer must fit")
    parser.add_argument("--sampling-params", type=json_object, metavar="JSON", help="any other SamplingParams fields")
    parser.add_argument("--ignore-eos", action="store_true", help="generate --max-tokens tokens regardless")
    add_precision_options(parser)
    add_device_option(parser)
    parser.add_argument(
        "--world-size", "--tensor-parallel-size", type=positive, metavar="N", help="processes that share the target"
    )


def add_prompt_options(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT")
    source.add_argument("--prompts", type=Path, metavar="FILE", help="JSON Lines, JSON, or one prompt per line")
    parser.add_argument("--limit", type=positive, metavar="N", help="use only the first N prompts")
    parser.add_argument("--raw", action="store_true", help="do not wrap prompts in the model's chat template")


def prompts_from(args: argparse.Namespace) -> list[str]:
    if args.prompt == "":
        raise ValueError("--prompt is empty")
    return read_prompts(args.prompts)[: args.limit] if args.prompts else [args.prompt]


def speculative_config(args: argparse.Namespace) -> dict[str, Any] | None:
    fields = dict(args.speculative_config or {})
    for flag, name, given in (("--draft", "model", args.draft), ("--draft-len", "max_draft_len", args.draft_len)):
        if given is not None and fields.setdefault(name, given) != given:
            raise ValueError(f"{flag} and the {name} in --speculative-config disagree: give only one")
    if fields and not fields.keys() & {"model", "speculative_model"} and fields.get("method") not in NGRAM_METHODS:
        raise ValueError(f"{'--draft-len' if args.draft_len else '--speculative-config'} needs --draft")
    return fields or None


def llm_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those that the command has flags for. It also sets the number of threads."""
    if args.threads:
        torch.set_num_threads(args.threads)
    passed_on = ("device", "dtype", "quantization", "max_seq_len", "revision", "trust_remote_code", "world_size")
    return {"speculative_config": speculative_config(args), **{name: getattr(args, name, None) for name in passed_on}}


def open_llm(args: argparse.Namespace, **options: Any) -> LLM:
    """Under torchrun, the ranks after the first only serve it, and then exit."""
    params_from(args)  # So that a bad value is refused before the model is loaded.
    llm = LLM(args.model, **llm_options(args), **options)
    if llm._open().follows:
        llm.shutdown()
        raise SystemExit(0)
    return llm


def params_from(args: argparse.Namespace, *, speculate: bool = True, seed: int | None = None) -> SamplingParams:
    """`seed` applies if none was given. Without `speculate`, a named acceptance rule is left out."""
    names = *_SAMPLING_FLAGS, "stop", "regex", "json_schema", "max_tokens", "ignore_eos"
    flags = {name: value for name in names if (value := getattr(args, name)) is not None}
    more = args.sampling_params or {}
    for name in flags.keys() & more.keys() - {"max_tokens", "ignore_eos"}:  # Those two have defaults.
        raise ValueError(f"--{name.replace('_', '-')} is in --sampling-params too: give only one")
    params = SamplingParams(**{"seed": seed, **flags, **more})
    wants_details = params.trace or params.logprobs is not None or params.prompt_logprobs is not None
    if wants_details and not (args.command == "generate" and args.prompts):
        raise ValueError("logprobs, prompt_logprobs and trace are printed only by `generate --prompts`")
    if params.n != 1:
        raise ValueError("the command gives one answer to each prompt, so n must be 1")
    plain: dict[str, Any] = {"speculate": False, **dict.fromkeys(_RULE_FIELDS)}
    return params if speculate else dataclasses.replace(params, **plain)


def encode_prompts(llm: LLM, prompts: list[str], *, raw: bool = False) -> list[list[int]]:
    """Each prompt's ids, as a user's message if the model has a chat template. All are checked before any runs."""
    as_chat = not raw and getattr(llm.tokenizer, "chat_template", None)
    encoded = []
    for prompt in prompts:
        try:
            encoded.append(
                encode_chat(llm, [{"role": "user", "content": prompt}])
                if as_chat
                else llm._encoder.encode(prompt).token_ids
            )
        except ValueError as error:
            if not isinstance(prompt, FilePrompt):
                raise
            raise ValueError(f"{prompt.place}: {error}") from error
    return encoded


def encode_chat(llm: LLM, messages: list[dict[str, str]]) -> list[int]:
    return llm._encoder.encode_chat(messages, add_generation_prompt=True).token_ids
