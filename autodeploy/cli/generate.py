"""Complete a prompt, streaming the answer, or a file of prompts, printing one JSON line for each."""

import argparse
import dataclasses
import json
import sys

from tqdm import tqdm

from autodeploy import LLM
from autodeploy.cli import options
from autodeploy.cli.rates import rates_of, ratio, shown
from autodeploy.cli.terminal import stream_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_engine_options(parser, max_tokens=256)
    options.add_prompt_options(parser)
    parser.add_argument(
        "--compare", action="store_true", help="answer again without the drafter, and show the speed-up"
    )


def _stream_one(llm: LLM, ids: list[int], args: argparse.Namespace) -> int:
    result = stream_text(llm.generate_async(ids, options.params_from(args), streaming=True))
    rates = rates_of([result])
    speed = f"{len(result.outputs[0].token_ids)} tokens at {shown(rates.decode_tokens_per_second, '.1f')} tok/s"
    print(f"\n{speed}, {shown(rates.tokens_per_step, '.2f')} tokens per step", file=sys.stderr)
    if not args.compare:
        return 0
    print("Answering again without speculation...", file=sys.stderr)
    [plain] = llm.generate(ids, options.params_from(args, speculate=False))
    plain_rate = rates_of([plain]).decode_tokens_per_second
    identical = plain.outputs[0].token_ids == result.outputs[0].token_ids
    speed_up = shown(ratio(rates.decode_tokens_per_second, plain_rate), ".2f")
    verdict = "identical" if identical else "DIFFERENT"
    print(
        f"{shown(plain_rate, '.1f')} tok/s without: a speed-up of {speed_up}x, with {verdict} output", file=sys.stderr
    )
    return 0 if identical else 1


def run(args: argparse.Namespace) -> int:
    if args.compare and (args.prompts or not options.speculative_config(args)):
        raise ValueError("--compare needs --draft and --prompt. For a file of prompts, use `autodeploy bench`")
    prompts = options.prompts_from(args)
    with options.open_llm(args) as llm:
        encoded = options.encode_prompts(llm, prompts, raw=args.raw)
        if not args.prompts:
            return _stream_one(llm, encoded[0], args)
        streams = [llm.generate_async(ids, options.params_from(args)) for ids in encoded]
        for prompt, stream in zip(prompts, tqdm(streams, "Generating", leave=False, disable=None), strict=True):
            result = stream.result()
            fields = {name: getattr(result.outputs[0], name) for name in ("text", "token_ids", "finish_reason")}
            tqdm.write(json.dumps({"prompt": prompt, **fields, "metrics": dataclasses.asdict(result.metrics)}))
            sys.stdout.flush()
    return 0
