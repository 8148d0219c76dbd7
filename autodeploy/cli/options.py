"""What the shared flags turn into: an engine and sampling settings."""

import argparse
from pathlib import Path
from typing import Any

import torch

from autodeploy import LLM, SamplingParams
from autodeploy.base.flag_values import flag_of
from autodeploy.base.validation import without_none
from autodeploy.cli.flags import SAMPLING_FLAGS, lacking_flags
from autodeploy.compat.options import warn_unused
from autodeploy.compat.speculative import is_mtp_method
from autodeploy.compat.vllm_flags import TRANSLATED_KEYWORDS
from autodeploy.compat.vllm_options import take_lacking
from autodeploy.core.config import CACHE_OPTIONS, ENGINE_OPTIONS
from autodeploy.core.generation_config import NONE, OF_THE_MODEL
from autodeploy.core.speculative import NGRAM_METHODS


def speculative_config(args: argparse.Namespace) -> dict[str, Any] | None:
    fields = dict(args.speculative_config or {})
    for flag, name, given in (("--draft", "model", args.draft), ("--draft-len", "max_draft_len", args.draft_len)):
        if given is not None and fields.setdefault(name, given) != given:
            raise ValueError(f"{flag} and the {name} in --speculative-config disagree: give only one")
    needs_model = fields.get("method") not in (*NGRAM_METHODS, "ngram_gpu") and not is_mtp_method(fields.get("method"))
    if fields and needs_model and not fields.keys() & {"model", "speculative_model"}:
        raise ValueError(f"{'--draft-len' if args.draft_len else '--speculative-config'} needs --draft")
    return fields or None


def llm_options(args: argparse.Namespace, *, has_replicas: bool = False) -> dict[str, Any]:
    """Those that the command has flags for. Unless `has_replicas`, it also sets the number of threads."""
    flags = dict(vars(args))
    warn_unused(take_lacking(flags, lacking_flags(args.command), as_flags=True))
    if flags.get("ray_address") is not None and not has_replicas:
        raise ValueError("--ray-address needs --replicas")
    if args.threads and not has_replicas:
        torch.set_num_threads(args.threads)
    given = {option.name: flags[option.flag_name] for option in ENGINE_OPTIONS if args.command in option.commands}
    given |= {name: flags.get(name) for name in TRANSLATED_KEYWORDS}
    cache = without_none({option.name: flags.get(option.flag_name) for option in CACHE_OPTIONS})
    drafting = speculative_config(args)
    if has_replicas and drafting and Path(drafter := str(drafting.get("model"))).exists():
        drafting["model"] = str(Path(drafter).resolve())
    for name in ("adapter", "tokenizer"):
        if has_replicas and (path := flags.get(name)) and Path(path).exists():
            given[name] = str(Path(path).resolve())
    if has_replicas and (path := flags.get("generation_config")) not in (None, OF_THE_MODEL, NONE):
        given["generation_config"] = str(Path(path).resolve())
    return given | {"kv_cache_config": cache, "speculative_config": drafting}


def leading_llm(model: str, options: dict[str, Any]) -> LLM:
    """Under torchrun, the ranks after the first only serve it, and then exit."""
    llm = LLM(model, **options)
    if llm.engine_client.is_follower:
        llm.shutdown()
        raise SystemExit(0)
    return llm


def open_llm(args: argparse.Namespace, **options: Any) -> LLM:
    params_from(args)  # So that a bad value is refused before the model is loaded.
    return leading_llm(args.model, llm_options(args) | options)


def params_from(args: argparse.Namespace, *, speculate: bool = True, seed: int | None = None) -> SamplingParams:
    """`seed` applies if none was given. Without `speculate`, a prediction or a named acceptance rule is left out."""
    names = *SAMPLING_FLAGS, "seed", "stop", "regex", "json_schema", "max_tokens", "ignore_eos"
    flags = {name: value for name in names if (value := getattr(args, name)) is not None}
    more = args.sampling_params or {}
    for name in flags.keys() & more.keys():
        raise ValueError(f"{flag_of(name)} is in --sampling-params too: give only one")
    params = SamplingParams(**{"seed": seed, "max_tokens": args.default_max_tokens, **flags, **more})
    wants_details = params.trace or params.logprobs is not None or params.prompt_logprobs is not None
    if wants_details and not (args.command == "generate" and args.prompts):
        raise ValueError("logprobs, prompt_logprobs and trace are printed only by `generate --prompts`")
    if params.n != 1:
        raise ValueError("the command gives one answer to each prompt, so n must be 1")
    return params if speculate else params._without_drafts()
