"""The timings of `gpu_check`, as lines of JSON. It prepares at once, and times only when its input is closed."""

import argparse
import contextlib
import importlib
import json
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from autodeploy import LLM, KvCacheConfig, RequestOutput, SamplingParams
from autodeploy.kernels import ops
from autodeploy.transforms.graph import calls
from benchmarks.llama_8b import save_configs

_TINY = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
_TINY |= {"num_key_value_heads": 1, "num_hidden_layers": 7}


def report(name: str, value: str, target: str = "", *, met: bool | None = None) -> None:
    print(json.dumps({"figure": name, "value": value, "target": target, "met": met}), flush=True)


@contextlib.contextmanager
def going_on(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        report(name, f"failed: {error!r:.80}", met=False)


def bandwidth(device: str, size: int) -> float:
    """Bytes a second: the better of a copy, counting both ways, and a sum."""
    source, copy = torch.randn(size // 4, device=device), torch.empty(size // 4, device=device)

    def rate(work: Callable[[], torch.Tensor], moved: int) -> float:
        start = time.perf_counter()
        float([work() for _ in range(10)][-1].view(-1)[0])
        return 10 * moved / (time.perf_counter() - start)

    return max(max(rate(source.sum, size), rate(lambda: copy.copy_(source), 2 * size)) for _ in range(5))


def step_bytes(llm: LLM, context: float) -> float:
    """The matrices and the cache that a plain step must read."""
    graph: Any = llm.graphs["target"]
    matrices = sum(graph.get_buffer(node.args[1].target).nbytes for node in calls(graph, ops.packed_linear))  # type: ignore[union-attr]
    caches = [graph.get_buffer(cache.target) for node in calls(graph, ops.paged_attention) for cache in node.args[3:5]]  # type: ignore[union-attr]
    return matrices + context * sum(cache[:, 0].nbytes / 16 for cache in caches)


def step_seconds(result: RequestOutput) -> float:
    return result.metrics.decode_seconds / (result.metrics.steps - 1)


def transformers_side(folder: Path, device: str, prompt: list[int], tokens: int) -> Callable[[], float]:
    """With a static cache, `generate` compiles its decoding steps by itself, into CUDA graphs."""
    with torch.device(device):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    options = {"do_sample": False, "max_new_tokens": tokens, "eos_token_id": None, "cache_implementation": "static"}

    def run() -> float:
        starts: list[float] = []

        def note_the_first_token(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            if not starts:
                int(ids[0, -1])
                starts.append(time.perf_counter())
            return ids[:, 0] < 0

        ids = model.generate(torch.tensor([prompt], device=device), stopping_criteria=[note_the_first_token], **options)
        int(ids[0, -1])
        return (time.perf_counter() - starts[0]) / (ids.shape[1] - len(prompt) - 1)

    run(), run()
    if device == "cuda" and not hasattr(model, "_compiled_call"):
        raise RuntimeError("transformers did not compile its step")
    return run


def main(folder: Path, *, emulate: bool) -> None:
    device, short, long, tokens, rounds = ("cpu", 2, 6, 3, 1) if emulate else ("cuda", 512, 16384, 256, 3)
    model, drafting = save_configs(folder, **_TINY if emulate else {})
    cache = KvCacheConfig(max_tokens=long + 2 * tokens + 64, enable_block_reuse=False)
    options: Any = {"skip_loading_weights": True, "max_seq_len": long + tokens, "transforms": {"check": False}}
    options |= {"device": "cuda", "kv_cache_config": cache, "max_num_tokens": max(short, 16)}
    prompt = random.Random(0).choices(range(100), k=long)
    params = SamplingParams(max_tokens=tokens, ignore_eos=True)
    plain = LLM(model, **options)
    plain.generate(prompt[:short], params)
    sys.stdin.read()

    def median_steps(*engines: LLM) -> list[float]:
        runs = [[step_seconds(llm.generate(prompt[:short], params)[0]) for llm in engines] for _ in range(rounds)]
        return list(map(statistics.median, zip(*runs, strict=True)))

    rate = bandwidth(device, 2**20 if emulate else 2**32)
    report("Memory bandwidth", f"{rate / 1e9:.0f} GB/s")
    [seconds] = median_steps(plain)
    share = step_bytes(plain, short + tokens / 2) / seconds / rate
    report(
        f"Plain step after {short} tokens",
        f"{seconds * 1e3:.2f} ms, {share:.0%} of bandwidth",
        "75%",
        met=share >= 0.75,
    )
    with going_on("Long context"):
        result = [plain.generate(prompt, params)[0] for _ in range(2)][1]
        share = step_bytes(plain, long + tokens / 2) / step_seconds(result) / rate
        report(f"Plain step after {long} tokens", f"{step_seconds(result) * 1e3:.2f} ms, {share:.0%} of bandwidth")
        report(f"Prefill of {long} tokens", f"{long / result.metrics.prefill_seconds:.0f} tokens/s")
    with going_on("EAGLE-3"), LLM(model, speculative_config=drafting, **options) as eagle:
        mixed = [params, SamplingParams(max_tokens=tokens, ignore_eos=True, logprobs=2, temperature=1, seed=0)]
        expected, results = (llm.generate([prompt[:short]] * 2, mixed) for llm in (plain, eagle))
        wrong = sum(a.outputs != b.outputs for a, b in zip(expected, results, strict=True))
        report("8B answers that EAGLE-3 changes, greedy and sampled", f"{wrong} of 2", "0", met=not wrong)
        counts = eagle.generate(prompt[:short], params)[0].metrics
        (alone, whole), nodes = median_steps(plain, eagle), 1 + counts.drafted / (counts.steps - 1)
        ratio = whole / alone
        report(f"EAGLE-3 step of {nodes:.1f} nodes", f"{whole * 1e3:.2f} ms, {ratio:.2f}x", "1.35x", met=ratio <= 1.35)
    with going_on("Compiled transformers"):
        theirs = transformers_side(model, device, prompt[:short], tokens)
        pairs = [(theirs(), step_seconds(plain.generate(prompt[:short], params)[0])) for _ in range(rounds)]
        their, ours = map(statistics.median, zip(*pairs, strict=True))
        report(
            "Compiled transformers' step",
            f"{their * 1e3:.2f} ms, {their / ours:.2f}x ours",
            "over 1x",
            met=their > ours,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", action="store_true")
    is_emulated = parser.parse_args().emulate
    setting = importlib.import_module("tests.gpu.emulation").emulated() if is_emulated else contextlib.nullcontext()
    with setting, tempfile.TemporaryDirectory() as scratch, going_on("Timing"):
        main(Path(scratch), emulate=is_emulated)
