"""Complete a prompt, streaming the answer, or a file of prompts, printing one JSON line for each."""

import argparse
import dataclasses
import json
import secrets
import sys
from typing import Any

from tqdm import tqdm

from autodeploy import LLM
from autodeploy.cli import options
from autodeploy.cli.rates import rates_of, ratio, shown
from autodeploy.cli.terminal import stream_text
from autodeploy.runtime.stream import RequestStream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_engine_options(parser, max_tokens=256)
    options.add_prompt_options(parser)
    parser.add_argument(
        "--compare", action="store_true", help="answer again without the drafter, and show the speed-up"
    )


def _stream_one(llm: LLM, ids: list[int], args: argparse.Namespace) -> int:
    seed = secrets.randbits(64)  # Both answers need the same one.
    result = stream_text(llm.generate_async(ids, options.params_from(args, seed=seed), streaming=True))
    rates = rates_of([result])
    speed = f"{len(result.outputs[0].token_ids)} tokens at {shown(rates.decode_tokens_per_second, '.1f')} tok/s"
    print(f"\n{speed}, {shown(rates.tokens_per_step, '.2f')} tokens per step", file=sys.stderr)
    if result.acceptance_rule != "exact":
        print(f"Drafts were accepted by the rule {result.acceptance_rule}, so they affect the answer.", file=sys.stderr)
    if not args.compare:
        return 0
    print("Answering again without speculation...", file=sys.stderr)
    [plain] = llm.generate(ids, options.params_from(args, speculate=False, seed=seed))
    plain_rate = rates_of([plain]).decode_tokens_per_second
    identical = plain.outputs[0].token_ids == result.outputs[0].token_ids
    speed_up = shown(ratio(rates.decode_tokens_per_second, plain_rate), ".2f")
    verdict = "identical" if identical else "DIFFERENT"
    print(
        f"{shown(plain_rate, '.1f')} tok/s without: a speed-up of {speed_up}x, with {verdict} output", file=sys.stderr
    )
    return 0 if identical or result.acceptance_rule != "exact" else 1


def _record(stream: RequestStream) -> dict[str, Any]:
    try:
        result = dataclasses.asdict(stream.result())
    except (ValueError, FloatingPointError) as error:
        return {"error": str(error)}
    fields = result | result["outputs"][0]
    names = "text", "token_ids", "finish_reason", "acceptance_rule", "metrics", "logprobs", "prompt_logprobs", "trace"
    return {name: fields[name] for name in names if fields[name] is not None}


def _answer_all(llm: LLM, prompts: list[str], encoded: list[list[int]], args: argparse.Namespace) -> int:
    streams, failures = [llm.generate_async(ids, options.params_from(args)) for ids in encoded], 0
    for prompt, stream in zip(prompts, tqdm(streams, "Generating", leave=False, disable=None), strict=True):
        record = _record(stream)
        failures += "error" in record
        tqdm.write(json.dumps({"prompt": prompt, **record}))
        sys.stdout.flush()
    if failures:
        raise ValueError(f"{failures} of {len(prompts)} prompts failed; their lines have the key 'error'")
    return 0


def run(args: argparse.Namespace) -> int:
    if args.compare and (args.prompts or not options.speculative_config(args)):
        raise ValueError("--compare needs --draft and --prompt. For a file of prompts, use `autodeploy bench`")
    prompts = options.prompts_from(args)
    with options.open_llm(args) as llm:
        encoded = options.encode_prompts(llm, prompts, raw=args.raw)
        if not args.prompts:
            return _stream_one(llm, encoded[0], args)
        return _answer_all(llm, prompts, encoded, args)
