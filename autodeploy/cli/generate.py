"""Complete a prompt, streaming the answer, or a file of prompts, printing one JSON line for each."""

import argparse
import contextlib
import json
import secrets
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from tqdm import tqdm

from autodeploy import LLM
from autodeploy.cli import flags, options
from autodeploy.cli.rates import rates_of, ratio, shown
from autodeploy.cli.terminal import stream_text
from autodeploy.core.outputs import record_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_engine_options(parser, max_tokens=256)
    flags.add_prompt_options(parser)
    flags.add_capacity_options(parser)
    flags.add_replica_options(parser)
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


def _print_records(prompts: list[str], records: Iterable[dict[str, Any]], out: TextIO) -> int:
    failures = 0
    for prompt, record in zip(tqdm(prompts, "Generating", leave=False, disable=None), records, strict=True):
        failures += "error" in record
        tqdm.write(json.dumps({"prompt": prompt, **record}), out)
        out.flush()
    if failures:
        raise ValueError(f"{failures} of {len(prompts)} prompts failed; their lines have the key 'error'")
    return 0


def _answer_on_ray(prompts: list[str], args: argparse.Namespace) -> int:
    from autodeploy.scale import batches, connect

    params = options.params_from(args)
    given = options.llm_options(args, has_replicas=True)
    out = sys.stdout  # Ray prints its notices there, such as a replica's death.
    with contextlib.redirect_stdout(sys.stderr), connect(args.ray_address, replicas=args.replicas):
        given |= {"replicas": args.replicas, "threads": args.threads, "as_chat": not args.raw}
        return _print_records(prompts, batches.records_in_order(prompts, args.model, params, **given), out)


def run(args: argparse.Namespace) -> int:
    if args.compare and (args.prompts or not options.speculative_config(args)):
        raise ValueError("--compare needs --draft and --prompt. For a file of prompts, use `autodeploy bench`")
    if args.replicas and not args.prompts:
        raise ValueError("--replicas needs --prompts")
    prompts = options.prompts_from(args)
    if args.replicas:
        return _answer_on_ray(prompts, args)
    with options.open_llm(args) as llm:
        encoded = options.encode_prompts(llm, prompts, raw=args.raw)
        if not args.prompts:
            return _stream_one(llm, encoded[0], args)
        streams = [llm.generate_async(ids, options.params_from(args)) for ids in encoded]
        return _print_records(prompts, (record_of(stream.result) for stream in streams), sys.stdout)
