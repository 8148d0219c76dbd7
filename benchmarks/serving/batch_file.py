"""Times `autodeploy run-batch` against one call of `LLM.chat` on the same greedy chats, and compares their answers.

Both times include loading the model, from a warm compile cache. The last column is a second run on the finished file.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autodeploy import LLM, SamplingParams
from autodeploy.base.flag_values import positive
from autodeploy.cli.main import main as command


def _timed(work: Callable[[], Any]) -> tuple[Any, str]:
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    return result, f"{time.perf_counter() - wall:.1f} s ({time.process_time() - cpu:.1f} of CPU)"


def _row(model: str, count: int, tokens: int, folder: Path) -> str:
    chats = [[{"role": "user", "content": f"Say something about the number {number}."}] for number in range(count)]
    settings: dict[str, Any] = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    source, output = folder / f"in-{count}.jsonl", folder / f"out-{count}.jsonl"
    with source.open("w") as file:
        for number, chat in enumerate(chats):
            body = {"messages": chat, **settings}
            print(json.dumps({"custom_id": str(number), "url": "/v1/chat/completions", "body": body}), file=file)

    def in_one_call() -> list[str | None]:
        with LLM(model) as llm:
            return [result.outputs[0].content for result in llm.chat(chats, SamplingParams(**settings))]

    def as_a_batch() -> None:
        if command(["run-batch", model, "-i", str(source), "-o", str(output), "--generation-config", "vllm"]):
            raise SystemExit(1)

    expected, chat_time = _timed(in_one_call)
    times = [_timed(as_a_batch)[1] for _ in ("whole", "with nothing left")]
    bodies = [json.loads(line)["response"]["body"] for line in output.read_text().splitlines()]
    if [body["choices"][0]["message"]["content"] for body in bodies] != expected:
        raise SystemExit("The answers differ")
    return f"| {count:,} | {chat_time} | {' | '.join(times)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=positive, nargs="+", default=[10, 500])
    parser.add_argument("--tokens", type=positive, default=32, help="in each answer")
    args = parser.parse_args()
    LLM(args.model).shutdown()
    with tempfile.TemporaryDirectory() as folder:
        rows = [_row(args.model, count, args.tokens, Path(folder)) for count in args.requests]
    print("| Requests | `LLM.chat` | `run-batch` | Again |", "|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
