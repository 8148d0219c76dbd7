"""Time plain against speculative decoding, one request at a time, and check that they agree."""

import argparse
import json

import torch
from tqdm import tqdm

from autodeploy import RequestOutput, SamplingParams
from autodeploy.cli import flags, options, rows
from autodeploy.cli.rates import Rates, rates_of, ratio, shown
from autodeploy.text.prompt_rows import warn_of_unused


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_sampling_options(parser, max_tokens=96)
    flags.add_prompt_options(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _print_table(rates: dict[str, Rates]) -> None:
    print(f"{'':12}{'decode tok/s':>14}{'prefill tok/s':>15}{'tokens/step':>13}{'accepted':>10}")
    for side, (decode, prefill, per_step, accepted, _) in rates.items():
        cells = shown(decode, ".2f"), shown(prefill, ".1f"), shown(per_step, ".2f"), shown(accepted, ".0%")
        print("{:12}{:>14}{:>15}{:>13}{:>10}".format(side, *cells))


def run(args: argparse.Namespace) -> int:
    prompts = rows.rows_from(args)
    each = rows.checked_params(prompts, args)
    rules = [params.acceptance_rule for params in each]
    warn_of_unused(prompts, lambda row: row.ids)
    with options.open_llm(args, enable_prefix_caching=False) as llm:  # Each side must run its own prefill.
        draft = llm.config.speculative_config and llm.config.speculative_config.name
        results: dict[str, list[RequestOutput]] = {"plain": [], "speculative": []} if draft else {"plain": []}
        client = llm.engine_client
        encoded = rows.encoded(client.encoder, prompts, each, raw=args.raw)
        llm.generate(encoded[0].token_ids[:8], SamplingParams(max_tokens=4))  # Warms up.
        for index, row in enumerate(tqdm(prompts, "Timing", leave=False, disable=None)):
            for side in sorted(results, reverse=index % 2 == 1):  # Taking turns to go first evens out drift.
                params = rows.params_of(row, args, speculate=side != "plain", seed=index)
                with row.naming_its_place():
                    results[side].append(client.start(encoded[index], params, streaming=False).result())
        warning = client.drafter_warning

    rates = {side: rates_of(outputs) for side, outputs in results.items()}
    speed_up = identical = None
    differing: list[str] = []  # The rule of each prompt whose two answers differ.
    if draft:
        speed_up = ratio(rates["speculative"].decode_tokens_per_second, rates["plain"].decode_tokens_per_second)
        answers = zip(rules, results["plain"], results["speculative"], strict=True)
        differing = [rule for rule, plain, other in answers if plain.outputs[0].token_ids != other.outputs[0].token_ids]
        identical = not differing
    if args.json:
        setting = {
            "model": args.model,
            "draft": draft,
            "acceptance_rule": ", ".join(dict.fromkeys(rules)),
            "prompts": len(prompts),
            "threads": torch.get_num_threads(),
        }
        sides = {side: figures._asdict() for side, figures in rates.items()}
        verdicts = {"speed_up": speed_up, "identical": identical, "probably_mismatched": draft and bool(warning)}
        print(json.dumps({**setting, **sides, **verdicts}, indent=2))
    else:
        _print_table(rates)
        if draft:
            shares = ", ".join(f"{share:.0%}" for share in rates["speculative"].acceptance_per_position)
            print(f"\nAccepted at each position: {shares or '-'}")
            print(f"Speed-up: {shown(speed_up, '.2f')}x. Outputs identical: {'yes' if identical else 'NO'}.")
        if warning:
            print(warning)
    return 1 if "exact" in differing else 0
