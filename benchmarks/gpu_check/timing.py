"""The sections of `gpu_check` that time an engine with random weights. Each prepares at once, and waits for its turn.

`decode` leaves its figures in a file, for the sections that compare themselves with it.
"""

import argparse
import dataclasses
import functools
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from autodeploy import LLM, KvCacheConfig, LoRARequest, RequestOutput, SamplingParams
from autodeploy.compiler import placement, step_rows
from autodeploy.compiler.graphs import Graphs
from autodeploy.core.config import EngineConfig
from autodeploy.kernels import ops
from autodeploy.transforms.ir.graph import calls
from benchmarks.gpu_check.random_codes import as_q4_k_m
from benchmarks.gpu_check.random_model import random_model
from benchmarks.gpu_check.section import going_on, report, section, wait_for_turn
from benchmarks.lib import families
from benchmarks.lib.llama_8b import TINY, TINY_HYBRID, save_configs
from benchmarks.lib.random_adapter import save_random_adapter

_TINY_IN_BLOCKS = TINY | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
_TINY_MOE = {"num_hidden_layers": 1, "head_dim": 16, "moe_intermediate_size": 32}
_TINY_MOE |= {"num_experts": 4, "num_experts_per_tok": 2}

# The targets on an H100: a step's milliseconds for one request and for a batch, and a prefill's tokens a second.
_STEP_MS = {"bfloat16": 5.6, "FP8": 3.6, "int4": 2.7, "Q4_K_M": 3.0, "Qwen3-30B-A3B": 3.5, "Qwen3.5-0.8B": 1.1}
_BATCH_MS = 9.2
_PREFILL_RATES = {"bfloat16": 36_000, "FP8": 52_000, "int4": 25_000, "Q4_K_M": 25_000, "Qwen3.5-0.8B": 60_000}


class _Sizes(NamedTuple):
    rounds: int = 3
    prompt: int = 512
    answer: int = 256
    prefill: int = 4096
    long_prompt: int = 16384
    batch: int = 64
    batch_context: int = 1024  # Halfway through the answers.
    adapters: int = 8
    page: int = 32
    step_rows: int | None = None


_EMULATED_SIZES = _Sizes(
    rounds=1, prompt=2, answer=3, prefill=5, long_prompt=6, batch=2, batch_context=4, adapters=2, page=2, step_rows=16
)


def default_step_rows(config: EngineConfig, graphs: Graphs, _free_bytes: int) -> int:
    """What default settings choose on a GPU of one's own. The sections share theirs, and so limit their caches."""
    defaults = dataclasses.replace(config, max_seq_len=None, kv_cache_config=KvCacheConfig())
    return step_rows.affordable_step_rows(defaults, graphs, torch.cuda.mem_get_info()[1] - torch.cuda.memory_reserved())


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


def seconds_of(work: Callable[[], object]) -> float:
    """Until the GPU has done it too."""
    synchronise = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronise()
    start = time.perf_counter()
    work()
    synchronise()
    return time.perf_counter() - start


def transformers_side(folder: Path, device: str, prompt: list[int], tokens: int) -> Callable[[], float]:
    """With a static cache, `generate` compiles its decoding steps by itself, into CUDA graphs."""
    model = random_model(folder, device)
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
    """A method for each."""

    def __init__(self, folder: Path, baseline: Path, *, emulate: bool) -> None:
        self._folder = folder
        self._baseline = baseline
        self._emulate = emulate
        self._device = "cpu" if emulate else "cuda"
        self._sizes = _EMULATED_SIZES if emulate else _Sizes()
        self._has_targets = not emulate and torch.cuda.get_device_capability() == (9, 0)
        self._random = random.Random(0)
        self._prompt = self._new_prompt(self._sizes.prompt)
        self._model, self._drafting = save_configs(folder, **TINY if emulate else {})

    def decode(self) -> None:
        sizes = self._sizes
        llm = self._engine(self._model, context=sizes.long_prompt, batch=sizes.batch)
        wait_for_turn()
        rate = bandwidth(self._device, 2**20 if self._emulate else 2**31)
        report("Memory bandwidth", f"{rate / 1e9:.0f} GB/s")
        seconds = self._report_format("bfloat16", llm)
        baseline = {"seconds": seconds, "rate": rate, "answers": self._answers(llm)}
        self._baseline.write_text(json.dumps(baseline | {"few": self._batch_step(llm, [None] * sizes.adapters)}))
        with going_on("A batch's step"):
            name = f"bfloat16, {sizes.batch} requests at {sizes.batch_context} tokens"
            self._report_ms(name, self._batch_step(llm, [None] * sizes.batch), _BATCH_MS)
        self._report_share("Plain step", llm, sizes.prompt, seconds, rate)
        with going_on("Top-p"):
            sampled = self._step(llm, temperature=1, seed=0)
            cut = self._step(llm, temperature=1, seed=0, top_p=0.9)
            share = 1 - sampled / cut
            report("Top-p", f"{(cut - sampled) * 1e6:.0f} us, {share:.1%} of a step", "under 5%", met=share < 0.05)
        with going_on("A long context"):
            prompts = [self._new_prompt(sizes.long_prompt) for _ in range(2)]  # The first may capture its buckets.
            result = [llm.generate(prompt, self._params())[0] for prompt in prompts][1]
            report(
                f"Prefill of {sizes.long_prompt}", f"{sizes.long_prompt / result.metrics.prefill_seconds:.0f} tokens/s"
            )
            self._report_share("Plain step", llm, sizes.long_prompt, step_seconds(result), rate)

    def fp8(self) -> None:
        self._time_format("FP8", self._engine(self._model, quantization="fp8"))

    def int4(self) -> None:
        self._time_format("int4", self._engine(self._model, quantization="int4"))

    def q4_k_m(self) -> None:
        (folder := self._folder / "blocks").mkdir()
        with as_q4_k_m():
            llm = self._engine(save_configs(folder, **_TINY_IN_BLOCKS if self._emulate else {})[0])
        self._time_format("Q4_K_M", llm)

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

    def changes(self) -> None:
        count = self._sizes.adapters
        llm = self._engine(self._model, batch=count, enable_lora=True, max_loras=count, max_lora_rank=16)
        adapters = [save_random_adapter(self._model, self._folder / f"adapter{n}", seed=n) for n in range(count)]
        plain = self._wait_for_baseline()
        wrong = sum(answer != other for answer, other in zip(self._answers(llm), plain["answers"], strict=True))
        report("Answers of the base that enable_lora changes", f"{wrong} of 2", "0", met=not wrong)
        with going_on("Adapters"):
            self._report_adapters(llm, adapters, plain["few"])
        with going_on("An update and sleep"):
            self._report_update(llm)

    def hybrid(self) -> None:
        self._time_family("Qwen3.5-0.8B", families.QWEN3_5_0_8B, TINY_HYBRID)

    def moe(self) -> None:
        """Its weights take 61 GB."""
        self._time_family("Qwen3-30B-A3B", families.QWEN3_30B_A3B, _TINY_MOE)

    def transformers(self) -> None:
        run = transformers_side(self._model, self._device, self._prompt, self._sizes.answer)
        plain = self._wait_for_baseline()
        seconds = statistics.median(run() for _ in range(self._sizes.rounds))
        ratio = seconds / plain["seconds"]
        report("Compiled transformers' step", f"{seconds * 1e3:.2f} ms, {ratio:.2f}x ours", "over 1x", met=ratio > 1)

    def _engine(self, model: Path, *, context: int = 0, batch: int = 2, **options: Any) -> LLM:
        sizes = self._sizes
        length = (context or sizes.prefill) + sizes.answer
        tokens = max(2 * length, batch * (sizes.batch_context + 4 * sizes.page))
        cache = KvCacheConfig(max_tokens=tokens, tokens_per_block=sizes.page)
        options |= {"skip_loading_weights": True, "transforms": {"check": False}, "kv_cache_config": cache}
        options |= {"max_seq_len": length, "max_batch_size": batch, "max_num_tokens": sizes.step_rows}
        with mock.patch.object(placement, "affordable_step_rows", default_step_rows):
            llm = LLM(model, device="cuda", **options)
        llm.generate(self._prompt, self._params())
        return llm

    def _new_prompt(self, length: int) -> list[int]:
        """The prefix cache has none of it."""
        return self._random.choices(range(100), k=length)

    def _wait_for_baseline(self) -> dict[str, Any]:
        wait_for_turn()
        return json.loads(self._baseline.read_text())

    def _params(self, **sampling: Any) -> SamplingParams:
        return SamplingParams(max_tokens=self._sizes.answer, ignore_eos=True, **sampling)

    def _answers(self, llm: LLM) -> list[str]:
        mixed = [self._params(logprobs=2), self._params(logprobs=2, temperature=1, top_p=0.9, seed=0)]
        outputs = [result.outputs[0] for result in llm.generate([self._prompt] * 2, mixed)]
        return [repr((output.token_ids, output.logprobs)) for output in outputs]

    def _step(self, llm: LLM, **sampling: Any) -> float:
        params = self._params(**sampling)
        return statistics.median(step_seconds(llm.generate(self._prompt, params)[0]) for _ in range(self._sizes.rounds))

    def _batch_step(self, llm: LLM, adapters: list[LoRARequest | None]) -> float:
        """The prompts end one token into a page and are cached, so all requests start and end in the same steps."""
        sizes = self._sizes
        prompts = [self._new_prompt(sizes.batch_context - sizes.page + 1) for _ in adapters]
        params = SamplingParams(max_tokens=2 * sizes.page, ignore_eos=True)
        _, *rounds = (llm.generate(prompts, params, lora_request=adapters) for _ in range(2 + sizes.rounds))
        if any(result.metrics.cached_tokens < len(prompts[0]) - 1 for results in rounds for result in results):
            raise RuntimeError("the KV cache lost a prompt, so the requests did not run together")
        return statistics.median(step_seconds(results[-1]) for results in rounds[1:])

    def _time_family(self, name: str, fields: dict[str, Any], tiny: dict[str, Any]) -> None:
        folder = families.save_config(self._folder / name, fields | TINY | tiny if self._emulate else fields)
        self._time_format(name, self._engine(folder))

    def _time_format(self, name: str, llm: LLM) -> None:
        wait_for_turn()
        self._report_format(name, llm)

    def _report_format(self, name: str, llm: LLM) -> float:
        """Returns the seconds of a step."""
        seconds = self._step(llm)
        self._report_ms(f"{name}, one request", seconds, _STEP_MS[name])
        with going_on(f"{name}, prefill"):
            self._report_prefill(name, llm, _PREFILL_RATES.get(name))
        return seconds

    def _report_adapters(self, llm: LLM, adapters: list[Any], plain_seconds: float) -> None:
        request = functools.partial(llm.generate, [1], SamplingParams(max_tokens=1))
        first, _, again = (seconds_of(lambda: request(lora_request=adapters[0])) for _ in range(3))
        loading = first - again
        report("Reading and writing an adapter", f"{loading:.3f} s", "0.2 s", met=self._verdict(loading <= 0.2))
        for name, batch in {"adapters of rank 16": adapters, "requests without one": [None] * len(adapters)}.items():
            seconds = self._batch_step(llm, batch)
            share = plain_seconds / seconds
            value = f"{seconds * 1e3:.2f} ms, {share:.0%} of the rate without enable_lora"
            report(f"{len(batch)} {name}", value, "85%", met=self._verdict(share >= 0.85))
        self._report_prefill("With an adapter", llm, None, adapters[0])

    def _report_update(self, llm: LLM) -> None:
        """From a trainer's model on the same GPU."""
        trained, old = random_model(self._model, self._device), self._answers(llm)
        copying = min(seconds_of(lambda: [x.clone().shape for x in trained.parameters()]) for _ in range(2))
        seconds = min(seconds_of(lambda: llm.update_weights(trained)) for _ in range(2))
        report("A full update", f"{seconds:.3f} s, {seconds / copying:.1f}x a copy within the GPU")
        new = self._answers(llm)
        for level in (1, 2):
            awake = torch.cuda.memory_reserved()
            sleeping = seconds_of(functools.partial(llm.sleep, level))
            freed = awake - torch.cuda.memory_reserved()
            waking = seconds_of(llm.wake_up)
            if level == 2:
                llm.update_weights(trained)
            is_right = self._answers(llm) == new != old and (self._emulate or freed > trained.get_memory_footprint())
            value = f"{sleeping:.2f} s to free {freed / 1e9:.1f} GB, {waking:.2f} s to wake"
            report(f"Sleep at level {level}", value, "the same answers; more than the weights", met=is_right)

    def _report_ms(self, name: str, seconds: float, target: float) -> None:
        report(name, f"{seconds * 1e3:.2f} ms", f"{target} ms", met=self._verdict(seconds * 1e3 <= target))

    def _report_prefill(self, name: str, llm: LLM, target: int | None, adapter: LoRARequest | None = None) -> None:
        length, params = self._sizes.prefill, SamplingParams(max_tokens=1)
        prompts = [self._new_prompt(length) for _ in range(1 + self._sizes.rounds)]
        _, *results = (llm.generate(prompt, params, lora_request=adapter)[0] for prompt in prompts)
        rate = length / statistics.median(result.metrics.prefill_seconds for result in results)
        name, value = f"{name}, prefill of {length}", f"{rate:.0f} tokens/s in chunks of {llm.config.max_num_tokens}"
        if target:
            report(name, value, f"{target} tokens/s", met=self._verdict(rate >= target))
        else:
            report(name, value)

    def _report_share(self, name: str, llm: LLM, context: int, seconds: float, rate: float) -> None:
        share = step_bytes(llm, context + self._sizes.answer / 2) / seconds / rate
        report(f"{name} after {context} tokens", f"{seconds * 1e3:.2f} ms, {share:.0%} of bandwidth")

    def _verdict(self, is_met: bool) -> bool | None:
        """An H100's times say nothing of another generation."""
        return is_met if self._has_targets else None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=[name for name in vars(Sections) if not name.startswith("_")])
    parser.add_argument("baseline", type=Path)
    with section(parser) as args, tempfile.TemporaryDirectory() as scratch, going_on(args.section):
        getattr(Sections(Path(scratch), args.baseline, emulate=args.emulate), args.section)()
