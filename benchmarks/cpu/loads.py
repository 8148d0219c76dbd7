"""Times the planner against every fixed draft length, and against no drafter, at several batch sizes.

The prompts run in waves of that many at once, and the engines take short turns within each wave. Requests share no
drafts, since a wave may repeat prompts. With llama.cpp, its server gets as many slots, and each wave after ours.

Each rate is also given as a share of the best fixed setting's, "Off" included. The whole wave is what the planner
optimises. The steps without prefill leave out a drafter's reading of the prompts, unless it has put that off.
"""

import argparse
import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from autodeploy import LLM
from autodeploy.base.flag_values import positive
from benchmarks.lib import peers
from benchmarks.lib.options import parser_for
from benchmarks.lib.prompts import encode_prompts, read_prompts
from benchmarks.lib.sides import ENGINE_OPTIONS, UNSHARED_DRAFTS
from benchmarks.lib.turns import Side, run_wave

_AUTOMATIC = "Automatic"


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


def _peer_wave(peer: peers.Side, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
    with ThreadPoolExecutor(len(prompts)) as pool:
        return [answer.token_ids for answer in pool.map(peer, prompts, itertools.repeat(max_tokens))]


def _rate_cells(rate: float, rates: dict[str, float]) -> str:
    best_fixed = max(other for name, other in rates.items() if name != _AUTOMATIC)
    return f"{rate:.1f} | {rate / best_fixed:.1%}"


def compare(
    sides: dict[str, Side], peer: peers.Side | None, prompts: list[list[int]], size: int, max_tokens: int
) -> None:
    threads = torch.get_num_threads()
    run_wave(sides, [prompts[0][:16]], 8, threads)  # Warms up.
    for side in sides.values():
        side.reset()
    answers: dict[str, list[list[int]]] = {name: [] for name in sides}
    peer_answers: list[list[int]] = []
    peer_seconds = 0.0
    repeated = itertools.cycle(prompts)
    for _ in range(-(-len(prompts) // size)):
        wave = list(itertools.islice(repeated, size))
        run_wave(sides, wave, max_tokens, threads)
        for name, side in sides.items():
            answers[name] += side.answers()
        if peer:
            start = time.perf_counter()
            peer_answers += _peer_wave(peer, wave, max_tokens)
            peer_seconds += time.perf_counter() - start

    def print_row(name: str, whole: str, decoding: str, given: list[list[int]]) -> None:
        equal = sum(answer == plain for answer, plain in zip(given, answers["Off"], strict=True))
        print(f"| {size} | {name} | {whole} | {decoding} | {equal} of {len(given)} |", flush=True)

    whole = {name: sum(map(len, answers[name])) / side.seconds for name, side in sides.items()}
    decoding = {name: side.decode_tokens / side.decode_seconds for name, side in sides.items()}
    for name in sides:
        print_row(name, _rate_cells(whole[name], whole), _rate_cells(decoding[name], decoding), answers[name])
    if peer:
        print_row("llama.cpp", _rate_cells(sum(map(len, peer_answers)) / peer_seconds, whole), "|", peer_answers)


def main() -> None:
    args = _arguments()
    configs: dict[str, Any] = {
        "Off": None,
        _AUTOMATIC: {"model": args.draft, **UNSHARED_DRAFTS},
    }
    configs |= {f"Chain of {length}": {"model": args.draft, "max_draft_len": length} for length in args.lengths}
    sides = {
        name: Side(LLM(args.model, speculative_config=config, **ENGINE_OPTIONS)) for name, config in configs.items()
    }
    prompts = encode_prompts(sides["Off"].llm, read_prompts(args.prompts)[: args.limit])
    print("| Batch | Drafts | Whole wave, tok/s | Of the best | Decode steps, tok/s | Of the best | Answers as plain |")
    print("|---" * 7 + "|")
    for size in args.batches:
        with contextlib.ExitStack() as stack:
            peer = None
            if args.llama_server:
                peer = stack.enter_context(peers.llama_server(args.llama_server, args.gguf, slots=size))
                peer(prompts[0][:16], 8)
            compare(sides, peer, prompts, size, args.max_tokens)


if __name__ == "__main__":
    main()
