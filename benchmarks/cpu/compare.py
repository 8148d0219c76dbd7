"""Times autodeploy beside llama.cpp and transformers: greedy, one request at a time, taking turns on each prompt."""

import argparse
import contextlib
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from autodeploy import LLM
from autodeploy.inspect.traffic import decode_traffic
from autodeploy.kernels import native
from autodeploy.text.record_files import read_records
from benchmarks.lib import tables
from benchmarks.lib.bandwidth import BandwidthMeter, bandwidth_summary
from benchmarks.lib.options import parser_for
from benchmarks.lib.peers import Side, llama_sides, transformers_side
from benchmarks.lib.prompts import encode_prompts, read_prompts
from benchmarks.lib.sides import ENGINE_OPTIONS, OURS, UNSHARED_DRAFTS, OurSide, take_turns

_LLAMA_DRAFTS = ("2:0", "3:0", "7:0.5")


def _arguments() -> argparse.Namespace:
    parser = parser_for(__doc__, needs_draft=False)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--auto", action="store_true", help="also time speculation without a drafter")
    parser.add_argument("--useless", action="store_true", help="also time a drafter of that size with random weights")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the speed on each of the prompts' tasks")
    parser.add_argument("--transformers", action="store_true", help="also time transformers, in bfloat16")
    parser.add_argument("--llama-server", metavar="PATH", help="llama.cpp's server, built for this processor")
    parser.add_argument("--gguf", metavar="FILE", help="the model, for llama.cpp")
    parser.add_argument("--draft-gguf", metavar="FILE", help="the drafter, for llama.cpp")
    parser.add_argument("--llama-drafts", nargs="+", default=_LLAMA_DRAFTS, metavar="LENGTH:MIN_PROBABILITY")
    args = parser.parse_args()
    if bool(args.llama_server) != bool(args.gguf) or (args.draft_gguf and not args.gguf):
        parser.error("--llama-server and --gguf go together, and --draft-gguf needs them")
    if args.useless and not args.draft:
        parser.error("--useless needs --draft")
    return args


def _peers(args: argparse.Namespace, stack: contextlib.ExitStack) -> dict[str, Side]:
    sides: dict[str, Side] = {}
    if args.llama_server:
        drafts = args.llama_drafts if args.draft_gguf else ()
        sides |= stack.enter_context(llama_sides("llama.cpp", args.llama_server, args.gguf, args.draft_gguf, drafts))
    if args.transformers:
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
        sides["transformers"] = transformers_side(model)
        if args.draft:
            assistant = transformers.AutoModelForCausalLM.from_pretrained(args.draft, dtype=torch.bfloat16)
            sides["transformers, assisted"] = transformers_side(model, assistant)
    return sides


def _our_sides(args: argparse.Namespace, llm: LLM, folder: Path) -> dict[str, OurSide]:
    sides, others = {OURS: OurSide(llm, speculate=False)}, dict[str, Any]()
    if args.draft:
        sides[f"{OURS}, with the drafter"] = OurSide(llm, speculate=True)
    if args.auto:
        others["no drafter"] = {"method": "suffix", "is_public_pool": False}
    if args.useless:
        config = transformers.AutoConfig.from_pretrained(args.draft)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        others["a useless drafter alone"] = {"model": folder, "suffix_drafts": False}
    for name, drafting in others.items():
        sides[f"{OURS}, {name}"] = OurSide(
            LLM(args.model, dtype=args.dtype, speculative_config=drafting, **ENGINE_OPTIONS), speculate=True
        )
    return sides


def main() -> None:
    args = _arguments()
    prompts = read_prompts(args.prompts)[: args.limit]
    rows = [record.content for record in read_records(args.prompts)][: args.limit]
    tasks = [str(row.get("task", row.get("category", "all"))) if isinstance(row, dict) else "all" for row in rows]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        drafting = {"model": args.draft, **UNSHARED_DRAFTS} if args.draft else None
        llm = LLM(args.model, dtype=args.dtype, speculative_config=drafting, **ENGINE_OPTIONS)
        meter, target, ours = BandwidthMeter(folder), llm.graphs["target"], _our_sides(args, llm, folder / "useless")
        sides: dict[str, Side] = {**ours, **_peers(args, stack)}

        encoded = encode_prompts(llm, prompts)
        bandwidths = []

        def measure_bandwidth(name: str) -> None:
            if name == OURS:
                bandwidths.append(meter.measure(decode_traffic(target, 0).weights))

        answers = take_turns(sides, encoded, args.max_tokens, measure_bandwidth)

    print(f"{len(encoded)} prompts, {torch.get_num_threads()} threads, {native.active_isa()}\n")
    tables.print_totals(answers, sum(map(len, encoded)))
    print()
    tables.print_tasks(answers, tasks)
    print()
    print(bandwidth_summary(target, encoded, answers[OURS], bandwidths))
    for name, side in ours.items():
        print(f"{name}: {side.summary(answers[name])}")
    if args.plot:
        tables.plot_tasks(answers, tasks, args.plot)


if __name__ == "__main__":
    main()
