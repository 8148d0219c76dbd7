"""Times what a request's features cost or save: sampling, a repeated prompt, and overlapping the host's work."""

import argparse
import random
import statistics
from typing import Any

from autodeploy import LLM, SamplingParams
from autodeploy.base.flag_values import positive
from benchmarks.lib.prompts import encode_prompts

_SETTINGS: dict[str, dict[str, Any]] = {
    "Greedy": {},
    "Temperature 0.8": {"temperature": 0.8},
    "With top-k 50, top-p 0.9 and min-p 0.05": {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.05},
    "With top-p 0.9 and penalties": {
        "temperature": 0.8,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "presence_penalty": 1,
    },
    "Greedy, without overlap": {},
}
_PROMPT_TOKENS = 1000


def _steps(model: str, turns: int) -> None:
    usual, serial = LLM(model), LLM(model, disable_overlap_scheduler=True)
    [ids] = encode_prompts(usual, ["Tell me a long story about a lighthouse."])
    seconds: dict[str, list[float]] = {name: [] for name in _SETTINGS}
    for turn in range(turns):
        for name in random.Random(turn).sample(list(_SETTINGS), len(_SETTINGS)):
            params = SamplingParams(max_tokens=17, ignore_eos=True, seed=turn, **_SETTINGS[name])
            [result] = (serial if "overlap" in name else usual).generate(ids, params)
            seconds[name].append(result.metrics.decode_seconds / 16)
    print("| Decode step | ms | Against greedy |\n|---|---|---|")
    for name, times in seconds.items():
        added = statistics.median(a / b for a, b in zip(times, seconds["Greedy"], strict=True)) - 1
        print(f"| {name} | {statistics.median(times) * 1e3:.2f} | {added:+.1%} |", flush=True)


def _repeated_prompt(model: str, draft: str | None) -> None:
    llm = LLM(model, speculative_config={"model": draft} if draft else None)
    llm.generate([1, 2], SamplingParams(max_tokens=2))
    prompt = random.Random(0).choices(range(10, 200), k=_PROMPT_TOKENS)
    first, again = (llm.generate(prompt, SamplingParams(max_tokens=4))[0].metrics for _ in range(2))
    print(
        f"\nFirst token after {_PROMPT_TOKENS}: {first.prefill_seconds:.2f} s, and {again.prefill_seconds:.2f} s with "
        f"{again.cached_tokens} of them cached: {first.prefill_seconds / again.prefill_seconds:.0f}x sooner"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="for the repeated prompt")
    parser.add_argument("--draft", help="its drafter; also the model whose steps are timed, if given")
    parser.add_argument("--turns", type=positive, default=60)
    args = parser.parse_args()
    _steps(args.draft or args.model, args.turns)
    _repeated_prompt(args.model, args.draft)


if __name__ == "__main__":
    main()
