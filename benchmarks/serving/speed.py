"""Times the same chats through `LLM.chat`, which is `generate` after the template, and streamed from a server.

The prompts run in waves of that many at once, and the two sides take turns on each wave. The client shares the machine.
"""

import functools
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from autodeploy import LLM, SamplingParams
from autodeploy.base.flag_values import positive
from benchmarks.lib.options import parser_for
from benchmarks.lib.prompts import read_prompts
from benchmarks.lib.served import Endpoint, events, served


class Streamed(NamedTuple):
    token_ids: list[int]
    to_first: float
    per_token: float


def stream(server: Endpoint, max_tokens: int, messages: Any) -> Streamed:
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "stream": True, "return_token_ids": True}
    start, ids, times = time.perf_counter(), [], []
    with server.sent("/v1/chat/completions", body) as connection:
        for chunk in events(connection.getresponse()):
            if new := chunk["choices"][0].get("token_ids"):
                ids += new
                times.append(time.perf_counter())
    return Streamed(ids, times[0] - start, (times[-1] - times[0]) / max(len(ids) - 1, 1))


def compare(llm: LLM, server: Endpoint, waves: list[list[Any]], max_tokens: int) -> str:
    seconds, expected = {"direct": 0.0, "served": 0.0}, []
    answers: list[Streamed] = []
    with ThreadPoolExecutor(len(waves[0])) as clients:
        for number, wave in enumerate(waves):
            for side in sorted(seconds, reverse=number % 2 == 1):
                start = time.perf_counter()
                if side == "direct":
                    expected += [
                        result.outputs[0].token_ids for result in llm.chat(wave, SamplingParams(max_tokens=max_tokens))
                    ]
                else:
                    answers += clients.map(functools.partial(stream, server, max_tokens), wave)
                seconds[side] += time.perf_counter() - start
    if [answer.token_ids for answer in answers] != expected:
        sys.exit("The server's tokens differ from the engine's")
    direct, through = (sum(map(len, expected)) / total for total in seconds.values())
    times = (np.percentile([answer[column] for answer in answers], [50, 99]) * 1000 for column in (1, 2))
    latencies = " | ".join("{:,.0f} / {:,.0f}".format(*pair) for pair in times)
    return f"| {len(waves[0])} | {direct:.1f} | {through:.1f} | {through / direct:.0%} | {latencies} |"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--clients", type=positive, nargs="+", default=[1, 12])
    args = parser.parse_args()
    chats = [[{"role": "user", "content": prompt}] for prompt in read_prompts(args.prompts)[: args.limit]]
    # Neither side may reuse an earlier run's work. A server keeps its suffix drafts private by itself.
    private = {"is_public_pool": False}
    drafting = {"model": args.draft, **(private if args.draft == "auto" else {"suffix_drafts": private})}
    with (
        LLM(args.model, speculative_config=drafting, enable_prefix_caching=False) as llm,
        served(args.model, "--draft", args.draft, "--no-enable-prefix-caching") as server,
    ):
        compare(llm, server, [[[{"role": "user", "content": "Count to ten."}]]], 16)  # Warms up.
        print(
            "| Clients | `LLM`, tok/s | Served, tok/s | Share | To first token, ms | Per token, ms |\n"
            + "|---" * 6
            + "|"
        )
        for size in args.clients:
            print(
                compare(llm, server, [chats[at : at + size] for at in range(0, len(chats), size)], args.max_tokens),
                flush=True,
            )


if __name__ == "__main__":
    main()
