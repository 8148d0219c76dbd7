"""The sections of `gpu_check` that time an engine with random weights. Each prepares at once, and waits for its turn.

`decode` leaves its figures in a file, for the sections that compare themselves with it.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from autodeploy import LLM, KvCacheConfig, RequestOutput, SamplingParams
from autodeploy.kernels import ops
from autodeploy.transforms.ir.graph import calls
from benchmarks.cpu import hybrid
from benchmarks.gpu_check.section import going_on, report, section, wait_for_turn
from benchmarks.lib.llama_8b import save_configs

_TINY = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
_TINY |= {"num_key_value_heads": 1, "num_hidden_layers": 7}
_TINY_HYBRID = _TINY | {"num_hidden_layers": 4, "head_dim": 16, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
_TINY_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}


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


class Sections:
    """A method for each. `prompt` is the usual one, and the first part of the long one."""

    def __init__(self, folder: Path, baseline: Path, *, emulate: bool) -> None:
        self._folder = folder
        self._baseline = baseline
        self._emulate = emulate
        self._device = "cpu" if emulate else "cuda"
        self._tokens = 3 if emulate else 256
        self._rounds = 1 if emulate else 3
        self._batches = (2, 3) if emulate else (64, 96)
        self._long_prompt = random.Random(0).choices(range(100), k=6 if emulate else 16384)
        self._prompt = self._long_prompt[: 2 if emulate else 512]
        self._model, self._drafting = save_configs(folder, **_TINY if emulate else {})

    def decode(self) -> None:
        llm = self._engine(self._model, context=len(self._long_prompt), batch=max(self._batches))
        wait_for_turn()
        rate = bandwidth(self._device, 2**20 if self._emulate else 2**31)
        report("Memory bandwidth", f"{rate / 1e9:.0f} GB/s")
        seconds = self._step(llm)
        self._report_step("Plain step", llm, len(self._prompt), seconds, rate, target=0.8)
        self._baseline.write_text(json.dumps({"seconds": seconds, "rate": rate, "answers": self._answers(llm)}))
        with going_on("Top-p"):
            sampled = self._step(llm, temperature=1, seed=0)
            cut = self._step(llm, temperature=1, seed=0, top_p=0.9)
            share = 1 - sampled / cut
            report("Top-p", f"{(cut - sampled) * 1e6:.0f} us, {share:.1%} of a step", "under 5%", met=share < 0.05)
        for size in self._batches:
            with going_on(f"Step of {size} requests"):
                self._report_batch(llm, size, seconds)
        with going_on("Prefill"):
            self._report_prefill("Prefill", llm, self._prompt)
            result = self._report_prefill("Prefill", llm, self._long_prompt)
            self._report_step("Plain step", llm, len(self._long_prompt), step_seconds(result), rate)

    def eagle3(self) -> None:
        llm = self._engine(self._model, speculative_config=self._drafting)
        plain = self._wait_for_baseline()
        wrong = sum(answer != other for answer, other in zip(self._answers(llm), plain["answers"], strict=True))
        report("Answers that EAGLE-3 changes, greedy and sampled", f"{wrong} of 2", "0", met=not wrong)
        counts = llm.generate(self._prompt, self._params())[0].metrics
        nodes = 1 + counts.drafted / (counts.steps - 1)
        seconds = self._step(llm)
        ratio = seconds / plain["seconds"]
        value = f"{seconds * 1e3:.2f} ms, {ratio:.2f}x a plain one"
        report(f"EAGLE-3 step of {nodes:.1f} nodes", value, "1.35x", met=ratio <= 1.35)

    def int4(self) -> None:
        llm = self._engine(self._model, quantization="int4")
        plain = self._wait_for_baseline()
        seconds = self._step(llm)
        ratio = plain["seconds"] / seconds
        report("4-bit step", f"{seconds * 1e3:.2f} ms, {ratio:.2f}x bfloat16's rate", "2.2x", met=ratio >= 2.2)
        self._report_prefill("4-bit prefill", llm, self._prompt)

    def hybrid(self) -> None:
        """At the shape of Qwen3.5-0.8B."""
        shape = hybrid.SHAPE | _TINY_HYBRID if self._emulate else hybrid.SHAPE
        config = transformers.AutoConfig.for_model("qwen3_5_text", dtype="bfloat16", **shape)
        config.save_pretrained(self._folder / "hybrid")
        llm = self._engine(self._folder / "hybrid")
        plain = self._wait_for_baseline()
        self._report_step("Hybrid's step", llm, len(self._prompt), self._step(llm), plain["rate"])
        self._report_prefill("Hybrid's prefill", llm, self._prompt)

    def transformers(self) -> None:
        run = transformers_side(self._model, self._device, self._prompt, self._tokens)
        plain = self._wait_for_baseline()
        seconds = statistics.median(run() for _ in range(self._rounds))
        ratio = seconds / plain["seconds"]
        report("Compiled transformers' step", f"{seconds * 1e3:.2f} ms, {ratio:.2f}x ours", "over 1x", met=ratio > 1)

    def _engine(self, model: Path, *, context: int = 0, batch: int = 2, **options: Any) -> LLM:
        length = (context or len(self._prompt)) + self._tokens
        cache = KvCacheConfig(max_tokens=2 * length + batch * (self._tokens + 64), enable_block_reuse=False)
        options |= {"skip_loading_weights": True, "transforms": {"check": False}, "kv_cache_config": cache}
        options |= {"max_seq_len": length, "max_batch_size": batch, "max_num_tokens": max(len(self._prompt), 16)}
        llm = LLM(model, device="cuda", **options)
        llm.generate(self._prompt, self._params())
        return llm

    def _wait_for_baseline(self) -> dict[str, Any]:
        wait_for_turn()
        return json.loads(self._baseline.read_text())

    def _params(self, **sampling: Any) -> SamplingParams:
        return SamplingParams(max_tokens=self._tokens, ignore_eos=True, **sampling)

    def _answers(self, llm: LLM) -> list[str]:
        mixed = [self._params(logprobs=2), self._params(logprobs=2, temperature=1, top_p=0.9, seed=0)]
        outputs = [result.outputs[0] for result in llm.generate([self._prompt] * 2, mixed)]
        return [repr((output.token_ids, output.logprobs)) for output in outputs]

    def _step(self, llm: LLM, **sampling: Any) -> float:
        params = self._params(**sampling)
        return statistics.median(step_seconds(llm.generate(self._prompt, params)[0]) for _ in range(self._rounds))

    def _report_step(self, name: str, llm: LLM, context: int, seconds: float, rate: float, target: float = 0) -> None:
        share = step_bytes(llm, context + self._tokens / 2) / seconds / rate
        value = f"{seconds * 1e3:.2f} ms, {share:.0%} of bandwidth"
        report(
            f"{name} after {context} tokens",
            value,
            f"{target:.0%}" * bool(target),
            met=share >= target if target else None,
        )

    def _report_batch(self, llm: LLM, size: int, alone: float) -> None:
        """The prompts are short enough to be prefilled in one step, so every later one has all the requests."""
        results = llm.generate([self._prompt[:4]] * size, self._params())
        seconds = step_seconds(results[-1])
        value = f"{seconds * 1e3:.2f} ms, {seconds / alone:.2f}x one request's, {size / seconds:.0f} tokens/s"
        report(f"Step of {size} requests", value)

    def _report_prefill(self, name: str, llm: LLM, prompt: list[int]) -> RequestOutput:
        result = [llm.generate(prompt, self._params())[0] for _ in range(2)][1]  # The first may capture its buckets.
        report(f"{name} of {len(prompt)} tokens", f"{len(prompt) / result.metrics.prefill_seconds:.0f} tokens/s")
        return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=["decode", "eagle3", "int4", "hybrid", "transformers"])
    parser.add_argument("baseline", type=Path)
    with section(parser) as args, tempfile.TemporaryDirectory() as scratch, going_on(args.section):
        getattr(Sections(Path(scratch), args.baseline, emulate=args.emulate), args.section)()
