"""What the engine and the server cost for each token, on a model too small to count. It needs no GPU.

Costs are in microseconds, and in empty Python calls, which vary less between machines.
"""

import argparse
import asyncio
import functools
import json
import os
import random
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from autodeploy import LLM, SamplingParams
from benchmarks.lib.served import served

_VOCAB_SIZE = 1024
_PROMPT_TOKENS = 8
_ANSWER_TOKENS = 100
_SETTINGS: dict[str, Any] = {"max_tokens": _ANSWER_TOKENS, "ignore_eos": True, "temperature": 1.0}
_ROUNDS = 5
_EMPTY_CALLS = 100_000
_STREAMS = 64


def _save_model(folder: str) -> None:
    backend = Tokenizer(models.WordLevel({f"▁w{number}": number for number in range(_VOCAB_SIZE)}, "▁w0"))
    backend.decoder = decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model("llama", vocab_size=_VOCAB_SIZE, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def _generate(llm: LLM, prompts: list[list[int]]) -> None:
    llm.generate(prompts, SamplingParams(**_SETTINGS))


def _stream(port: int, prompts: list[list[int]]) -> None:
    """The clients only drain their sockets."""

    async def read_answer(prompt: list[int]) -> None:
        body = json.dumps({"prompt": prompt, "stream": True, **_SETTINGS})
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n"
        writer.write(f"{head}Content-Type: application/json\r\nConnection: close\r\n\r\n{body}".encode())
        if b"[DONE]" not in await reader.read():
            raise ConnectionError("a stream was cut short")
        writer.close()

    async def read_all() -> None:
        await asyncio.gather(*map(read_answer, prompts))

    asyncio.run(read_all())


def _report(case: str, answer: Callable[[list[list[int]]], None], batch_size: int) -> None:
    token_seconds, call_seconds = [], []
    for _ in range(1 + _ROUNDS):
        prompts = [random.choices(range(_VOCAB_SIZE), k=_PROMPT_TOKENS) for _ in range(batch_size)]
        start = time.perf_counter()
        answer(prompts)
        token_seconds.append((time.perf_counter() - start) / batch_size / _ANSWER_TOKENS)
        call_seconds.append(min(timeit.repeat(lambda: None, number=_EMPTY_CALLS)) / _EMPTY_CALLS)
    calls = [token / call for token, call in zip(token_seconds, call_seconds, strict=True)]
    # The first round warms up.
    print(f"| {case} | {statistics.median(token_seconds[1:]) * 1e6:.0f} | {statistics.median(calls[1:]):,.0f} |")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # For the server.
    with tempfile.TemporaryDirectory() as folder:
        _save_model(folder)
        print("| Case | Microseconds a token | Empty calls a token |\n|---|---|---|")
        for name, drafting in (("Plain", None), ('"auto"', "auto")):
            with LLM(folder, device="cpu", speculative_config=drafting, max_batch_size=256, max_seq_len=256) as llm:
                for size in (1, 64, 256):
                    _report(f"{name}, batch {size}", functools.partial(_generate, llm), size)
        with served(folder, "--device", "cpu") as server:
            _report(f"Served, {_STREAMS} streams", functools.partial(_stream, server.port), _STREAMS)


if __name__ == "__main__":
    main()
