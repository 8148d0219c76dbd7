"""Times updates of the weights against a plain copy of them, and measures the memory that sleep gives back."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from safetensors.torch import load_file

from autodeploy import LLM, SamplingParams
from autodeploy.base.flag_values import positive
from autodeploy.factories.target.models import open_model
from benchmarks.lib.random_adapter import save_random_adapter

_PROMPT = list(range(1, 513))


def _median_seconds(sides: dict[str, Callable[[], object]], args: argparse.Namespace) -> dict[str, float]:
    """The sides take turns, after a round that does not count."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + args.rounds):
        for name, work in sides.items():
            start = args.clock()
            work()
            seconds[name].append(args.clock() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def _time_updates(args: argparse.Namespace) -> None:
    """Each copy goes into memory that has been written before, which is the fastest that torch can do."""
    folder = open_model(args.model).location
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=args.source_dtype)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # A trainer's weights are not those of a mapped file.
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    stored = transformers.AutoConfig.from_pretrained(folder).dtype
    copies = {name: torch.zeros_like(weight, dtype=stored) for name, weight in weights.items()}
    one = next((name, weight) for name, weight in weights.items() if weight.ndim == 2 and ".0." in name)

    def copy(tensors: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        return [copies[name].copy_(tensor) for name, tensor in tensors.items() if name in copies]

    with LLM(folder, quantization=args.quantization) as llm:
        sides: dict[str, Callable[[], object]] = {
            "A model in memory": lambda: llm.update_weights(model),
            "A model in memory, copied": lambda: copy(weights),
            "A folder": lambda: llm.update_weights(folder),
            "A folder, copied": lambda: [copy(load_file(file)) for file in folder.glob("*.safetensors")],
            "One matrix": lambda: llm.update_weights([one]),
        }
        seconds = _median_seconds(sides, args)
    print("| Source | Update, seconds | A plain copy | Ratio |\n|---|---|---|---|")
    for source in ("A model in memory", "A folder"):
        update, plain = seconds[source], seconds[f"{source}, copied"]
        print(f"| {source} | {update:.3f} | {plain:.3f} | {update / plain:.2f}x |")
    print(f"| One matrix | {seconds['One matrix']:.3f} | | |", flush=True)


def _time_adapter(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        first, second = (save_random_adapter(args.model, Path(folder) / str(n), rank=16, seed=n) for n in range(2))
        tensors = load_file(Path(second.lora_path) / "adapter_model.safetensors")
        with LLM(args.model, adapter=first.lora_path, quantization=args.quantization) as llm:
            sides: dict[str, Callable[[], object]] = {
                "An adapter of rank 16, from its folder": lambda: llm.update_weights(second.lora_path),
                "The same, from tensors": lambda: llm.update_weights(tensors),
            }
            print("| Update | Seconds |\n|---|---|")
            for side, taken in _median_seconds(sides, args).items():
                print(f"| {side} | {taken:.3f} |", flush=True)


def _measure_sleep(args: argparse.Namespace) -> None:
    print("| After | Seconds | Resident, GB |\n|---|---|---|")
    with LLM(args.model, quantization=args.quantization) as llm:
        steps: list[tuple[str, Callable[[], object]]] = [
            ("A prompt of 512 tokens", lambda: llm.generate(_PROMPT, SamplingParams(max_tokens=1))),
            ("`sleep(1)`", lambda: llm.sleep(1)),
            ("`wake_up()`", llm.wake_up),
            ("`sleep(2)`", lambda: llm.sleep(2)),
            ("`wake_up()`", llm.wake_up),
            ("An update from the folder", lambda: llm.update_weights(args.model)),
        ]
        for name, work in steps:
            start = args.clock()
            work()
            seconds = args.clock() - start
            print(f"| {name} | {seconds:.2f} | {psutil.Process().memory_info().rss / 1e9:.2f} |", flush=True)


def main() -> None:
    parts = {"sleep": _measure_sleep, "weights": _time_updates, "adapter": _time_adapter}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--source-dtype", default="auto", help="of the model in memory, such as float32")
    parser.add_argument("--rounds", type=positive, default=5)
    clocks: Any = {"dest": "clock", "action": "store_const", "const": time.process_time, "default": time.perf_counter}
    parser.add_argument("--cpu-time", **clocks, help="for a busy machine, with one thread")
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    for name, measure in parts.items():
        if args.only in (None, name):
            measure(args)
            print()


if __name__ == "__main__":
    main()
