"""Sets the growth of a decode step's time with the context beside that of the bytes that it must read."""

import argparse
import random
import statistics

from autodeploy import LLM, SamplingParams
from autodeploy.base.flag_values import positive
from autodeploy.inspect.traffic import decode_traffic

_TOKENS = 24


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--contexts", type=positive, nargs="+", default=[64, 1000, 3500, 7000])
    parser.add_argument("--rounds", type=positive, default=15)
    args = parser.parse_args()
    llm, params = LLM(args.model), SamplingParams(max_tokens=_TOKENS + 1, ignore_eos=True)
    text = random.Random(0).choices(range(len(llm.tokenizer)), k=max(args.contexts))
    llm.generate(text, params)  # The prefix cache then spares every later prefill.
    rounds = [
        [llm.generate(text[:context], params)[0].metrics.decode_seconds / _TOKENS for context in args.contexts]
        for _ in range(args.rounds)
    ]
    read = [sum(decode_traffic(llm.graphs["target"], context + _TOKENS // 2 - 1)) for context in args.contexts]
    print("| Context | Step, ms | MB read | Growth of the time | Growth of the bytes |\n" + "|---" * 5 + "|")
    for index, context in enumerate(args.contexts):
        step = statistics.median(times[index] for times in rounds)
        growth = statistics.median(times[index] / times[0] for times in rounds)
        size = read[index]
        print(f"| {context:,} | {step * 1e3:.1f} | {size / 1e6:.0f} | {growth:.2f}x | {size / read[0]:.2f}x |")


if __name__ == "__main__":
    main()
