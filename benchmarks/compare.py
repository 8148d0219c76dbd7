"""Times autodeploy beside llama.cpp and transformers: greedy, one request at a time, taking turns on each prompt."""

import argparse
import contextlib
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from tqdm import tqdm

from autodeploy import LLM, SamplingParams
from autodeploy.cli.options import encode_prompts
from autodeploy.cli.prompt_files import read_prompts
from autodeploy.core.record_files import read_records
from autodeploy.kernels import native
from benchmarks import tables
from benchmarks.internals import kernel_seconds
from benchmarks.options import parser_for
from benchmarks.peers import Answer, Side, llama_server, transformers_side
from benchmarks.traffic import BandwidthMeter, Traffic

OURS = "autodeploy"
_OPTIONS = {"enable_prefix_caching": False, "max_seq_len": 2048}
_LLAMA_DRAFTS = ("2:0", "3:0", "7:0.5")


def _arguments() -> argparse.Namespace:
    parser = parser_for(__doc__, needs_draft=False)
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


class _Ours:
    """A side that also counts steps, and the time spent outside kernels, prefill's included."""

    def __init__(self, llm: LLM, *, speculate: bool) -> None:
        self._llm, self._speculate = llm, speculate
        self.decode_steps, self.host_seconds = 0, 0.0

    def __call__(self, ids: list[int], max_tokens: int) -> Answer:
        before = kernel_seconds(self._llm).total()
        [result] = self._llm.generate(ids, SamplingParams(max_tokens=max_tokens, speculate=self._speculate))
        in_kernels = kernel_seconds(self._llm).total() - before
        self.host_seconds += result.metrics.prefill_seconds + result.metrics.decode_seconds - in_kernels
        self.decode_steps += result.metrics.steps - 1
        return Answer(result.outputs[0].token_ids, result.metrics.prefill_seconds, result.metrics.decode_seconds)


def _peers(args: argparse.Namespace, stack: contextlib.ExitStack) -> dict[str, Side]:
    sides = {}
    if args.llama_server:
        command = [args.llama_server, "--model", args.gguf, "--threads", str(torch.get_num_threads())]
        sides["llama.cpp"] = stack.enter_context(llama_server(command))
        for setting in args.llama_drafts if args.draft_gguf else ():
            length, probability = setting.split(":")
            drafting = ["--spec-type", "draft-simple", "--spec-draft-model", args.draft_gguf]
            drafting += ["--spec-draft-n-max", length, "--spec-draft-p-min", probability]
            sides[f"llama.cpp, drafts {setting}"] = stack.enter_context(llama_server(command + drafting))
    if args.transformers:
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
        sides["transformers"] = transformers_side(model)
        if args.draft:
            assistant = transformers.AutoModelForCausalLM.from_pretrained(args.draft, dtype=torch.bfloat16)
            sides["transformers, assisted"] = transformers_side(model, assistant)
    return sides


def _our_sides(args: argparse.Namespace, llm: LLM, folder: Path) -> dict[str, _Ours]:
    sides, others = {OURS: _Ours(llm, speculate=False)}, dict[str, Any]()
    if args.draft:
        sides[f"{OURS}, with the drafter"] = _Ours(llm, speculate=True)
    if args.auto:
        others["no drafter"] = "auto"
    if args.useless:
        config = transformers.AutoConfig.from_pretrained(args.draft)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        others["a useless drafter alone"] = {"model": folder, "suffix_drafts": False}
    for name, drafting in others.items():
        sides[f"{OURS}, {name}"] = _Ours(LLM(args.model, speculative_config=drafting, **_OPTIONS), speculate=True)
    return sides


def _print_reading(traffic: Traffic, prompts: list[list[int]], plain: list[Answer], bandwidths: list[float]) -> None:
    steps = [
        len(ids) + done for ids, answer in zip(prompts, plain, strict=True) for done in range(1, len(answer.token_ids))
    ]
    bandwidth, read = statistics.mean(bandwidths), traffic.per_step(statistics.mean(steps))
    print(f"Read bandwidth: {bandwidth / 1e9:.1f} GB/s ({min(bandwidths) / 1e9:.1f} to {max(bandwidths) / 1e9:.1f})")
    for what, size in (("weights", traffic.weights), ("weights and cache", read)):
        share = tables.decode_rate(plain) * size / bandwidth
        print(f"Plain decode reads {size / 1e9:.2f} GB of {what} a token, at {share:.0%} of that rate")


def main() -> None:
    args = _arguments()
    prompts = read_prompts(args.prompts)[: args.limit]
    rows = [record.content for record in read_records(args.prompts)][: args.limit]
    tasks = [str(row.get("task", row.get("category", "all"))) if isinstance(row, dict) else "all" for row in rows]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        llm = LLM(args.model, speculative_config={"model": args.draft} if args.draft else None, **_OPTIONS)
        meter, traffic, ours = BandwidthMeter(folder), Traffic.of(llm), _our_sides(args, llm, folder / "useless")
        sides: dict[str, Side] = {**ours, **_peers(args, stack)}

        encoded = encode_prompts(llm, prompts)
        for side in sides.values():
            side(encoded[0][:16], 8)
        for side in ours.values():
            side.decode_steps, side.host_seconds = 0, 0.0
        answers: tables.Answers = {name: [] for name in sides}
        bandwidths = []
        for index, ids in enumerate(tqdm(encoded, "Timing")):
            for name in list(sides)[:: -1 if index % 2 else 1]:
                answers[name].append(sides[name](ids, args.max_tokens))
                if name == OURS:
                    bandwidths.append(meter.measure(traffic.weights))

    print(f"{len(encoded)} prompts, {torch.get_num_threads()} threads, {native.active_isa()}\n")
    tables.print_totals(answers, sum(map(len, encoded)))
    print()
    tables.print_tasks(answers, tasks)
    print()
    _print_reading(traffic, encoded, answers[OURS], bandwidths)
    for name, side in ours.items():
        per_step = sum(len(answer.token_ids) - 1 for answer in answers[name]) / side.decode_steps
        outside = side.host_seconds / sum(answer.decode_seconds for answer in answers[name])
        print(f"{name}: {per_step:.2f} tokens per step, {outside:.1%} of decode time outside kernels")
    if args.plot:
        tables.plot_tasks(answers, tasks, args.plot)


if __name__ == "__main__":
    main()
