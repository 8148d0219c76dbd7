"""Times a target's whole pass at several row counts, each row with logits, as when it verifies drafts."""

import argparse
import functools
import statistics

from autodeploy.base.flag_values import positive
from autodeploy.factories.target.models import open_model
from autodeploy.runtime.executor import Executor
from benchmarks.lib.passes import CONTEXT, compile_target, pass_inputs, time_in_turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument(
        "--rows", type=int, nargs="+", choices=range(2, CONTEXT + 1), default=[2, 4, 8, 16], metavar="N"
    )
    parser.add_argument("--seconds", type=positive, default=30)
    args = parser.parse_args()
    executor = Executor(compile_target(open_model(args.model)))
    passes = {str(rows): functools.partial(executor, *pass_inputs(rows, CONTEXT, rows)) for rows in (1, *args.rows)}
    seconds = time_in_turns(passes, args.seconds)
    print("| Rows | Median, ms | Against one row |\n|---|---|---|")
    for rows, times in seconds.items():
        ratio = statistics.median(time / one for time, one in zip(times, seconds["1"], strict=True))
        print(f"| {rows} | {statistics.median(times) * 1e3:.1f} | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
