"""Goes on training a head, and measures the acceptance of its greedy chains in the engine, before and after."""

import argparse
import re
import tempfile
from pathlib import Path

from autodeploy import LLM, SamplingParams
from autodeploy.base.flag_values import positive
from autodeploy.cli.rates import rates_of, shown
from autodeploy.train import train_head
from benchmarks.lib.prompts import encode_prompts, read_prompts

_DEPTH = 4


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--init", required=True, metavar="HEAD")
    parser.add_argument("--train", type=Path, required=True, metavar="FILE", help="the prompts to train on")
    parser.add_argument("--matching", default="", metavar="REGEX", help="train only on those in which this is found")
    parser.add_argument("--test", type=Path, nargs="+", required=True, metavar="FILE", help="the prompts to measure on")
    parser.add_argument("--limit", type=positive, default=100, help="of the prompts of each test file")
    parser.add_argument("--max-tokens", type=positive, default=128)
    parser.add_argument("--minutes", type=float, default=10)
    return parser.parse_args()


def _measured(args: argparse.Namespace, label: str, head: str) -> list[str]:
    """A row of the table for each test file."""
    rows = []
    with LLM(args.model, speculative_config={"model": head, "max_draft_len": _DEPTH}, max_seq_len=2048) as llm:
        for file in args.test:
            prompts = encode_prompts(llm, read_prompts(file)[: args.limit])
            rates = rates_of(llm.generate(prompts, SamplingParams(max_tokens=args.max_tokens)))
            accepted = ", ".join(f"{rate:.1%}" for rate in rates.acceptance_per_position)
            rows.append(f"| {file.name} | {label} | {accepted} | {shown(rates.tokens_per_step, '.2f')} |")
    return rows


def main() -> None:
    args = _arguments()
    prompts = [prompt for prompt in read_prompts(args.train) if re.search(args.matching, prompt)]
    before = _measured(args, "Before", args.init)
    with tempfile.TemporaryDirectory() as folder:
        result = train_head(args.model, folder, init=args.init, prompts=prompts, minutes=args.minutes, unroll=_DEPTH)
        after = _measured(args, "After", folder)
    print(
        f"{len(prompts):,} prompts, {result.data_tokens:,} tokens, {result.steps} steps, {result.minutes:.1f} minutes\n"
    )
    print("| Prompts | Head | Accepted up to each position | Tokens per step |\n" + "|---" * 4 + "|")
    for pair in zip(before, after, strict=True):
        print(*pair, sep="\n")


if __name__ == "__main__":
    main()
