"""Times autodeploy beside llama.cpp and transformers: greedy, one request at a time, taking turns on each prompt."""

import argparse
import contextlib
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers
from tqdm import tqdm

from autodeploy import LLM, SamplingParams
from autodeploy.cli.options import encode_prompts, positive
from autodeploy.cli.prompt_files import read_prompts
from autodeploy.kernels import native, ops
from benchmarks.peers import Answer, Side, llama_server, transformers_side

OURS = "autodeploy"
_LLAMA_DRAFTS = ("2:0", "3:0", "7:0.5")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--limit", type=positive)
    parser.add_argument("--max-tokens", type=positive, default=96)
    parser.add_argument("--transformers", action="store_true", help="also time transformers, in bfloat16")
    parser.add_argument("--llama-server", metavar="PATH", help="llama.cpp's server, built for this processor")
    parser.add_argument("--gguf", metavar="FILE", help="the model, for llama.cpp")
    parser.add_argument("--draft-gguf", metavar="FILE", help="the drafter, for llama.cpp")
    parser.add_argument("--llama-drafts", nargs="+", default=_LLAMA_DRAFTS, metavar="LENGTH:MIN_PROBABILITY")
    args = parser.parse_args()
    if bool(args.llama_server) != bool(args.gguf) or (args.draft_gguf and not args.gguf):
        parser.error("--llama-server and --gguf go together, and --draft-gguf needs them")
    return args


class _Ours:
    """A side that also counts steps, and the time spent outside kernels, prefill's included."""

    def __init__(self, llm: LLM, *, speculate: bool) -> None:
        self._llm, self._speculate = llm, speculate
        self.decode_steps, self.host_seconds = 0, 0.0

    def __call__(self, ids: list[int], max_tokens: int) -> Answer:
        compiled = self._llm._open()
        before = compiled.kernel_seconds().total()
        [result] = self._llm.generate(ids, SamplingParams(max_tokens=max_tokens, speculate=self._speculate))
        in_kernels = compiled.kernel_seconds().total() - before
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


def _decode_rate(answers: list[Answer]) -> float:
    return sum(len(answer.token_ids) - 1 for answer in answers) / sum(answer.decode_seconds for answer in answers)


def _print_table(answers: dict[str, list[Answer]], prompt_tokens: int) -> None:
    print("| Engine | Decode, tok/s | Prefill, tok/s | Answers equal to its plain ones |\n|---|---|---|---|")
    for name, own in answers.items():
        plain = answers[name.split(",")[0]]
        equal = sum(a.token_ids == b.token_ids for a, b in zip(own, plain, strict=True))
        prefill = prompt_tokens / sum(answer.prefill_seconds for answer in own)
        print(
            f"| {name} | {_decode_rate(own):.2f} | {prefill:.1f} | {'' if own is plain else f'{equal} of {len(own)}'} |"
        )


def main() -> None:
    args = _arguments()
    prompts = read_prompts(args.prompts)[: args.limit]
    with contextlib.ExitStack() as stack:
        reader = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "bandwidth"
        flags = ["-O3", "-march=native", "-pthread", "-o", str(reader), str(Path(__file__).with_name("bandwidth.cpp"))]
        subprocess.run([os.environ.get("CXX", "c++"), *flags], check=True)
        drafting = {"model": args.draft} if args.draft else None
        llm = stack.enter_context(LLM(args.model, speculative_config=drafting, enable_prefix_caching=False))
        matmuls = llm.graphs["target"].graph.find_nodes(op="call_function", target=ops.packed_linear)
        weight_bytes = sum(node.args[1].meta["val"].nbytes for node in matmuls)
        ours = {OURS: _Ours(llm, speculate=False)}
        if args.draft:
            ours[f"{OURS}, speculative"] = _Ours(llm, speculate=True)
        sides: dict[str, Side] = {**ours, **_peers(args, stack)}

        encoded = encode_prompts(llm, prompts)
        for side in sides.values():
            side(encoded[0][:16], 8)
        for own in ours.values():
            own.decode_steps, own.host_seconds = 0, 0.0
        answers: dict[str, list[Answer]] = {name: [] for name in sides}
        bandwidths = []
        for index, ids in enumerate(tqdm(encoded, "Timing")):
            for name in list(sides)[:: -1 if index % 2 else 1]:
                answers[name].append(sides[name](ids, args.max_tokens))
                if name == OURS:
                    size = str(max(weight_bytes, 2**30))
                    bandwidths.append(float(subprocess.check_output([reader, size, str(torch.get_num_threads())])))

    print(f"{len(encoded)} prompts, {torch.get_num_threads()} threads, {native.active_isa()}\n")
    _print_table(answers, sum(map(len, encoded)))
    bandwidth, streamed = statistics.mean(bandwidths), _decode_rate(answers[OURS]) * weight_bytes
    print(f"\nRead bandwidth: {bandwidth / 1e9:.1f} GB/s ({min(bandwidths) / 1e9:.1f} to {max(bandwidths) / 1e9:.1f})")
    print(f"Plain decode reads {weight_bytes / 1e9:.2f} GB of weights a token, {streamed / bandwidth:.0%} of that rate")
    for name, own in ours.items():
        per_step = sum(len(answer.token_ids) - 1 for answer in answers[name]) / own.decode_steps
        outside = own.host_seconds / sum(answer.decode_seconds for answer in answers[name])
        print(f"{name}: {per_step:.2f} tokens per step, {outside:.1%} of decode time outside kernels")


if __name__ == "__main__":
    main()
