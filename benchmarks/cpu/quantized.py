"""Times quantised weights: GGUF files in autodeploy and in llama.cpp, and the model quantised while loading.

Requests are greedy and run one at a time, and all engines take turns on each prompt.
"""

import argparse
import collections
import contextlib
import tempfile
from pathlib import Path
from typing import Any

import torch

from autodeploy import LLM
from autodeploy.inspect.traffic import decode_traffic
from autodeploy.kernels import native
from benchmarks.lib import tables
from benchmarks.lib.bandwidth import BandwidthMeter, bandwidth_summary
from benchmarks.lib.options import parser_for
from benchmarks.lib.peers import Side, llama_sides
from benchmarks.lib.prompts import encode_prompts, read_prompts
from benchmarks.lib.sides import ENGINE_OPTIONS, OURS, UNSHARED_DRAFTS, OurSide, take_turns


def _arguments() -> argparse.Namespace:
    parser = parser_for(__doc__)
    parser.add_argument("--gguf", nargs="+", required=True, metavar="FILE", help="the model, for both engines")
    parser.add_argument("--quantization", nargs="*", default=["int8", "int4"])
    parser.add_argument("--llama-server", metavar="PATH", help="llama.cpp's server, built for this processor")
    parser.add_argument(
        "--llama-drafts",
        nargs="*",
        default=["1:0", "3:0"],
        metavar="LENGTH:MIN_PROBABILITY",
        help="tried on the first file; --draft must then be a GGUF file",
    )
    return parser.parse_args()


def main() -> None:
    args = _arguments()
    targets: dict[str, dict[str, Any]] = {Path(file).stem: {"model": file} for file in args.gguf}
    targets |= {name: {"model": args.model, "quantization": name} for name in args.quantization}
    ours: dict[str, OurSide] = {}
    graphs = {}
    for name, target in targets.items():
        llm = LLM(**target, speculative_config={"model": args.draft, **UNSHARED_DRAFTS}, **ENGINE_OPTIONS)
        ours[f"{OURS} {name}"] = OurSide(llm, speculate=False)
        ours[f"{OURS} {name}, with the drafter"] = OurSide(llm, speculate=True)
        graphs[f"{OURS} {name}"] = llm.graphs["target"]
    prompts = encode_prompts(llm, read_prompts(args.prompts)[: args.limit])

    with contextlib.ExitStack() as stack:
        sides: dict[str, Side] = dict(ours)
        for index, file in enumerate(args.gguf if args.llama_server else ()):
            drafts = () if index else args.llama_drafts
            sides |= stack.enter_context(
                llama_sides(f"llama.cpp {Path(file).stem}", args.llama_server, file, args.draft, drafts)
            )
        meter = BandwidthMeter(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        bandwidths = collections.defaultdict(list)

        def measure_bandwidth(name: str) -> None:
            if name in graphs:
                bandwidths[name].append(meter.measure(decode_traffic(graphs[name], 0).weights))

        answers = take_turns(sides, prompts, args.max_tokens, measure_bandwidth)

    print(f"{len(prompts)} prompts, {torch.get_num_threads()} threads, {native.active_isa()}\n")
    tables.print_totals(answers, sum(map(len, prompts)))
    for name, side in ours.items():
        print(f"\n{name}: {side.summary(answers[name])}")
        if name in graphs:
            print(bandwidth_summary(graphs[name], prompts, answers[name], bandwidths[name]))


if __name__ == "__main__":
    main()
