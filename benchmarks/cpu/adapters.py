"""Times what adapters by request cost: decoding with one for each request, prefill, and taking a new one in."""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from autodeploy import LLM, LoRARequest, SamplingParams
from autodeploy.base.flag_values import positive
from autodeploy.transforms.adapters.tables import TABLES
from benchmarks.lib.random_adapter import save_random_adapter

_PLAIN = "Without `enable_lora`"
_STEPS = 8
_PROMPT_TOKENS = 256

_Sides = dict[str, tuple[LLM, Sequence[LoRARequest | None]]]


def _prompt(rng: random.Random, length: int) -> list[int]:
    return rng.choices(range(10, 200), k=length)


def _rates(llm: LLM, requests: Sequence[LoRARequest | None], rng: random.Random) -> tuple[float, float]:
    """Tokens a second: decoding all requests together, and prefilling one."""
    params = SamplingParams(max_tokens=1 + _STEPS, ignore_eos=True, detokenize=False)
    results = llm.generate([_prompt(rng, 4) for _ in requests], params, lora_request=list(requests))
    [long] = llm.generate(_prompt(rng, _PROMPT_TOKENS), SamplingParams(max_tokens=1), lora_request=requests[0])
    decode_seconds = max(result.metrics.decode_seconds for result in results)
    return len(requests) * _STEPS / decode_seconds, _PROMPT_TOKENS / long.metrics.prefill_seconds


def _print_rates(sides: _Sides, turns: int) -> None:
    rng = random.Random(0)
    rates: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
    for _ in range(turns):
        for name in rng.sample(list(sides), len(sides)):
            rates[name].append(_rates(*sides[name], rng))
    print("| Requests | Decode, tok/s | Share | Prefill, tok/s | Share |\n|---|---|---|---|---|")
    for name, measured in rates.items():
        cells = []
        for own, plain in zip(zip(*measured, strict=True), zip(*rates[_PLAIN], strict=True), strict=True):
            share = statistics.median(a / b for a, b in zip(own, plain, strict=True))
            cells += [f"{statistics.median(own):.1f}", f"{share:.1%}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def _print_loading(llm: LLM, label: str, requests: Sequence[LoRARequest]) -> None:
    """The engine is idle, and has not yet given out a slot."""
    library, tables = llm.engine_client.input_processor.adapters, llm.graphs["target"].meta[TABLES]
    assert library
    reads, writes = [], []
    for slot, request in enumerate(requests):
        start = time.perf_counter()
        adapter = library.get(request)
        reads.append(time.perf_counter() - start)
        tables.write(slot, adapter)
        writes.append(time.perf_counter() - start - reads[-1])
    read, write = statistics.median(reads), statistics.median(writes)
    print(f"{label}: {read:.3f} s to read and check, and {write:.3f} s to write to its slot", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=positive, default=8)
    parser.add_argument("--rank", type=positive, default=16)
    parser.add_argument("--max-lora-rank", type=positive, help="the rank by default")
    parser.add_argument("--quantization")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--turns", type=positive, default=15)
    args = parser.parse_args()
    count = args.requests
    options = {"quantization": args.quantization, "dtype": args.dtype, "max_seq_len": 2 * _PROMPT_TOKENS}
    plain = LLM(args.model, **options)
    shared = LLM(
        args.model, enable_lora=True, max_loras=count, max_lora_rank=args.max_lora_rank or args.rank, **options
    )
    with tempfile.TemporaryDirectory() as folder:
        requests = [save_random_adapter(args.model, Path(folder, str(n)), rank=args.rank, seed=n) for n in range(count)]
        dora = save_random_adapter(args.model, Path(folder, "dora"), rank=args.rank, dora=True)
        _print_loading(shared, "A new adapter", requests)
        _print_loading(shared, "One with DoRA", [dora])
        sides: _Sides = {
            _PLAIN: (plain, [None] * count),
            "The base, with `enable_lora`": (shared, [None] * count),
            "One adapter for all": (shared, requests[:1] * count),
            "An adapter for each": (shared, requests),
        }
        _print_rates(sides, args.turns)


if __name__ == "__main__":
    main()
