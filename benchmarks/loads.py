"""Times the planner against every fixed draft length, and against no drafter, at several batch sizes.

The prompts run in waves of that many at once, and the engines take turns on each wave. Requests share no drafts, since
a wave may repeat prompts. With llama.cpp, its server gets as many slots.
"""

import argparse
import contextlib
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from autodeploy import LLM, SamplingParams
from autodeploy.cli.flags import positive
from autodeploy.cli.options import encode_prompts
from autodeploy.cli.prompt_files import read_prompts
from autodeploy.core.step import StepInputs, StepOutputs
from benchmarks.options import parser_for
from benchmarks.peers import Side, llama_server

Wave = Callable[[list[list[int]], int], list[list[int]]]


def _arguments() -> argparse.Namespace:
    parser = parser_for(__doc__)
    parser.add_argument("--batches", type=positive, nargs="+", default=[1, 4, 16, 32])
    parser.add_argument("--lengths", type=positive, nargs="*", default=[1, 2, 3, 4])
    parser.add_argument("--llama-server", metavar="PATH", help="llama.cpp's server, built for this processor")
    parser.add_argument("--gguf", metavar="FILE", help="the model, for llama.cpp")
    args = parser.parse_args()
    if bool(args.llama_server) != bool(args.gguf):
        parser.error("--llama-server and --gguf go together")
    return args


class _Ours:
    """Also counts the tokens and the seconds of the steps that hold no prompt."""

    def __init__(self, llm: LLM) -> None:
        self.llm, self.decoding, self._last = llm, np.zeros(2), 0.0
        engine = llm._open().engine
        self._step, engine.step = engine.step, self._timed

    def __call__(self, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        self._last = time.perf_counter()
        results = self.llm.generate(prompts, SamplingParams(max_tokens=max_tokens))
        return [result.outputs[0].token_ids for result in results]

    def _timed(self, inputs: StepInputs, threads: int) -> StepOutputs:
        outputs, before, self._last = self._step(inputs, threads), self._last, time.perf_counter()
        if len(inputs.target.tokens) == len(inputs.target.logit_rows):
            self.decoding += (outputs.accepted.paths.numpy() >= 0).sum(), self._last - before
        return outputs


def _at_once(side: Side) -> Wave:
    def wave(prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return [answer.token_ids for answer in pool.map(side, prompts, itertools.repeat(max_tokens))]

    return wave


def _compare(sides: dict[str, Wave], prompts: list[list[int]], size: int, max_tokens: int) -> None:
    ours = {name: side for name, side in sides.items() if isinstance(side, _Ours)}
    answers: dict[str, list[list[int]]] = {name: [] for name in sides}
    seconds, repeated = dict.fromkeys(sides, 0.0), itertools.cycle(prompts)
    for side in ours.values():
        side.decoding[:] = 0
    for index in range(-(-len(prompts) // size)):
        wave = list(itertools.islice(repeated, size))
        for name in list(sides)[:: -1 if index % 2 else 1]:
            start = time.perf_counter()
            answers[name] += sides[name](wave, max_tokens)
            seconds[name] += time.perf_counter() - start
    for name in sides:
        decoding = f"{np.divide(*ours[name].decoding):.1f}" if name in ours else ""
        equal = sum(own == plain for own, plain in zip(answers[name], answers["Off"], strict=True))
        overall = sum(map(len, answers[name])) / seconds[name]
        print(f"| {size} | {name} | {overall:.2f} | {decoding} | {equal} of {len(answers[name])} |", flush=True)


def main() -> None:
    args = _arguments()
    configs: dict[str, Any] = {
        "Off": None,
        "Automatic": {"model": args.draft, "suffix_drafts": {"is_public_pool": False}},
    }
    configs |= {f"Chain of {length}": {"model": args.draft, "max_draft_len": length} for length in args.lengths}
    options = {"enable_prefix_caching": False, "max_seq_len": 2048}
    ours = {name: _Ours(LLM(args.model, speculative_config=config, **options)) for name, config in configs.items()}
    prompts = encode_prompts(ours["Off"].llm, read_prompts(args.prompts)[: args.limit])
    print(
        "| Batch | Drafts | Tok/s, with prefill | Tok/s, in steps without | Answers equal to plain |\n"
        + "|---" * 5
        + "|"
    )
    for size in args.batches:
        with contextlib.ExitStack() as stack:
            sides: dict[str, Wave] = dict(ours)
            if args.llama_server:
                command = [args.llama_server, "--model", args.gguf, "--threads", str(torch.get_num_threads())]
                sides["llama.cpp"] = _at_once(stack.enter_context(llama_server(command, slots=size)))
            for side in sides.values():
                side([prompts[0][:16]], 8)
            _compare(sides, prompts, size, args.max_tokens)


if __name__ == "__main__":
    main()
