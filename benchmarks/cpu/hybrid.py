"""Step times of a hybrid model, with random bfloat16 weights at Qwen3.5-0.8B's shape.

The checkpoint is made in FOLDER unless one is there. A bias forces one token, which suffix drafts then predict, so
every commit replays its whole chain.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from autodeploy import LLM, SamplingParams
from autodeploy.base.flag_values import positive
from autodeploy.core.kv_cache_spec import StateSpec
from autodeploy.core.step import StepOutputs
from autodeploy.core.step_inputs import Span, StepInputs
from autodeploy.inspect.traffic import decode_traffic
from benchmarks.lib.bandwidth import BandwidthMeter
from benchmarks.lib.families import QWEN3_5_0_8B
from benchmarks.lib.internals import engine_of, kernel_seconds

_TOKEN, _CONTEXT, _PREFILL, _STEPS = 1000, 128, 512, 24


def save_checkpoint(folder: Path) -> None:
    config = transformers.AutoConfig.for_model(**QWEN3_5_0_8B)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def _engine(folder: Path, drafting: dict[str, Any] | None, quantization: str | None) -> LLM:
    options: dict[str, Any] = {"skip_tokenizer_init": True, "kv_cache_config": {"enable_block_reuse": False}}
    return LLM(folder, speculative_config=drafting, quantization=quantization, max_seq_len=2048, **options)


def _step_seconds(llm: LLM, nodes: int, steps: int = _STEPS) -> float:
    """The mean time from one step's start to the next's, over those that verify and accept `nodes` nodes."""
    runner = engine_of(llm).runner
    execute = runner.execute
    starts = []

    def timed(inputs: StepInputs) -> StepOutputs:
        starts.append((time.perf_counter(), Span(*inputs.spans[0].tolist())))
        return execute(inputs)

    params = SamplingParams(max_tokens=(2 + steps) * nodes, logit_bias={_TOKEN: 100}, ignore_eos=True)
    with mock.patch.object(runner, "execute", timed):
        llm.generate([_TOKEN] * _CONTEXT, params)
    return statistics.mean(
        end - start
        for (start, span), (end, following) in itertools.pairwise(starts)
        if span.num_rows == nodes == following.first_index - span.first_index
    )


def _prefill(llm: LLM) -> Counter[str]:
    """The seconds in each kind of kernel."""
    before = kernel_seconds(llm)
    llm.generate(torch.randint(QWEN3_5_0_8B["vocab_size"], (_PREFILL,)).tolist(), SamplingParams(max_tokens=1))
    return kernel_seconds(llm) - before


def _state_bytes(llm: LLM) -> tuple[int, int]:
    """Those of the target's slots that have been used, and those that one draft node's inputs take."""
    [group] = [group for group in engine_of(llm).kv_cache.groups if group.spec.name == "target_state_slots"]
    assert isinstance(group.spec, StateSpec)
    rows = llm.config.step_rows if llm.config.speculative_config else 1
    return group.pool.num_touched * group.spec.bytes_per_state, group.spec.draft_bytes // rows


def _llama_cpp(program: Path, gguf: Path) -> tuple[float, float]:
    """The seconds of its prefill, and of one of its decode steps."""
    command = [str(program), "-m", str(gguf), "-t", str(torch.get_num_threads()), "-r", "1", "-o", "json"]
    sizes = ["-p", str(_PREFILL), "-n", str(_STEPS)]
    prefill, decode = json.loads(subprocess.run([*command, *sizes], check=True, capture_output=True).stdout)
    return _PREFILL / prefill["avg_ts"], 1 / decode["avg_ts"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--quantization")
    parser.add_argument("--llama-bench", type=Path, nargs=2, metavar=("PROGRAM", "GGUF"))
    args = parser.parse_args()
    if not (args.folder / "config.json").exists():
        save_checkpoint(args.folder)
    plain = _engine(args.folder, None, args.quantization)
    verifying = _engine(args.folder, {"method": "suffix", "max_draft_len": 4}, args.quantization)
    _prefill(plain)  # Both touch their memory before they are timed.
    _step_seconds(verifying, 5, 2)
    state_bytes, _ = _state_bytes(plain)
    traffic = sum(decode_traffic(plain.graphs["target"], _CONTEXT + _STEPS // 2 - 1)) + state_bytes

    figures: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        meter = BandwidthMeter(Path(scratch))
        for _ in range(args.rounds):
            bandwidth = meter.measure(traffic)
            step, verify, prefill = _step_seconds(plain, 1), _step_seconds(verifying, 5), _prefill(plain)
            measured = {
                "Read bandwidth, GB/s": bandwidth / 1e9,
                "Plain step, ms": step * 1e3,
                f"Its {traffic / 1e9:.2f} GB, as % of bandwidth": 100 * traffic / step / bandwidth,
                "5-node verify and commit, ms": verify * 1e3,
                "That, in plain steps": verify / step,
                f"Prefill of {_PREFILL} tokens, ms": prefill.total() * 1e3,
                "The recurrence, % of that": 100 * prefill["cached_recurrence"] / prefill.total(),
            }
            if args.llama_bench:
                their_prefill, their_step = _llama_cpp(*args.llama_bench)
                measured["llama.cpp's plain step, in ours"] = their_step / step
                measured["llama.cpp's prefill, in ours"] = their_prefill / prefill.total()
            for name, figure in measured.items():
                figures[name].append(figure)
    print("| | Median | Range |\n|---|---|---|")
    for name, values in figures.items():
        print(f"| {name} | {statistics.median(values):.2f} | {min(values):.2f} to {max(values):.2f} |")

    verifying.shutdown()
    with _engine(
        args.folder, {"model": args.folder, "max_draft_len": 31, "suffix_drafts": False}, args.quantization
    ) as wide:
        _step_seconds(wide, 32, 2)
        wide_bytes, node_bytes = _state_bytes(wide)
    print(f"\nState memory: {state_bytes / 2**20:.1f} MiB with 1 node, and {wide_bytes / 2**20:.1f} MiB with 32.")
    print(f"Each node's saved inputs take {node_bytes / 2**20:.2f} MiB until the commit.")


if __name__ == "__main__":
    main()
