"""Complete a prompt, streaming the answer, or a file of prompts, printing one JSON line for each."""

import argparse
import contextlib
import json
import secrets
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from tqdm import tqdm

from autodeploy import LLM, SamplingParams
from autodeploy.cli import flags, options, rows
from autodeploy.cli.rates import rates_of, ratio, shown
from autodeploy.cli.terminal import stream_text
from autodeploy.text.prompt_rows import PromptRow, answer_of, warn_of_unused
from autodeploy.text.prompts import Encoded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_sampling_options(parser, max_tokens=256)
    flags.add_prompt_options(parser)
    flags.add_replica_options(parser)
    parser.add_argument(
        "--compare", action="store_true", help="answer again without the drafter, and show the speed-up"
    )


def _stream_one(llm: LLM, prompt: Encoded, args: argparse.Namespace) -> int:
    seed = secrets.randbits(64)  # Both answers need the same one.
    result = stream_text(llm.engine_client.start(prompt, options.params_from(args, seed=seed), streaming=True))
    rates = rates_of([result])
    speed = f"{len(result.outputs[0].token_ids)} tokens at {shown(rates.decode_tokens_per_second, '.1f')} tok/s"
    print(f"\n{speed}, {shown(rates.tokens_per_step, '.2f')} tokens per step", file=sys.stderr)
    if result.acceptance_rule != "exact":
        print(f"Drafts were accepted by the rule {result.acceptance_rule}, so they affect the answer.", file=sys.stderr)
    if not args.compare:
        return 0
    print("Answering again without speculation...", file=sys.stderr)
    [plain] = llm.generate(prompt.token_ids, options.params_from(args, speculate=False, seed=seed))
    plain_rate = rates_of([plain]).decode_tokens_per_second
    identical = plain.outputs[0].token_ids == result.outputs[0].token_ids
    speed_up = shown(ratio(rates.decode_tokens_per_second, plain_rate), ".2f")
    verdict = "identical" if identical else "DIFFERENT"
    plain_speed = shown(plain_rate, ".1f")
    print(f"{plain_speed} tok/s without: a speed-up of {speed_up}x, with {verdict} output", file=sys.stderr)
    return 0 if identical or result.acceptance_rule != "exact" else 1


def _print_answers(given: list[PromptRow], answers: Iterable[dict[str, Any]], out: TextIO) -> int:
    failures = 0
    for row, answer in zip(tqdm(given, "Generating", leave=False, disable=None), answers, strict=True):
        failures += "error" in answer
        tqdm.write(json.dumps(row.label | answer), out)
        out.flush()
    if failures:
        raise ValueError(f"{failures} of {len(given)} prompts failed; their lines have the key 'error'")
    return 0


def _answer_on_ray(given: list[PromptRow], params: list[SamplingParams], args: argparse.Namespace) -> int:
    from autodeploy.scale import connect
    from autodeploy.scale.prompt_rows import answers_in_order

    llm_options = options.llm_options(args, has_replicas=True)
    out = sys.stdout  # Ray prints its notices there, such as a replica's death.
    with contextlib.redirect_stdout(sys.stderr), connect(args.ray_address, replicas=args.replicas):
        requests = list(zip(given, params, strict=True))
        answers = answers_in_order(
            requests, args.model, llm_options, replicas=args.replicas, threads=args.threads, raw=args.raw
        )
        return _print_answers(given, answers, out)


def _answer_here(llm: LLM, given: list[PromptRow], params: list[SamplingParams], *, raw: bool) -> int:
    """All rows are checked before any runs."""
    client = llm.engine_client
    requests = []
    for row, row_params in zip(given, params, strict=True):
        with row.naming_its_place():
            prompt = row.encoded(client.encoder, row_params, raw=raw)
            requests.append(client.prepare(prompt, row_params, streaming=False))
    client.submit([sequence for request in requests for sequence in request.sequences])
    return _print_answers(given, (answer_of(request.stream.result) for request in requests), sys.stdout)


def run(args: argparse.Namespace) -> int:
    if args.compare and (args.prompts or not options.speculative_config(args)):
        raise ValueError("--compare needs --draft and --prompt. For a file of prompts, use `autodeploy bench`")
    if args.replicas and not args.prompts:
        raise ValueError("--replicas needs --prompts")
    given = rows.rows_from(args)
    params = rows.checked_params(given, args)
    warn_of_unused(given)
    if args.replicas:
        return _answer_on_ray(given, params, args)
    with options.open_llm(args) as llm:
        if args.prompts:
            return _answer_here(llm, given, params, raw=args.raw)
        return _stream_one(llm, given[0].encoded(llm.engine_client.encoder, params[0], raw=args.raw), args)
