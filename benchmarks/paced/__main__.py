"""Runs the GPU's runner against a stand-in whose steps take a given time, and prints how busy the host keeps it."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.paced.cases import CASES, Case
from benchmarks.paced.measure import Measured, measure
from benchmarks.paced.model import TINY, save_model
from benchmarks.paced.setup import Pace

_COLUMNS: dict[str, Callable[[Case, Measured], str]] = {
    "Case": lambda case, _: case.title,
    "Busy": lambda _, found: f"{found.busy_share:.1%}",
    "Target": lambda case, _: f"{case.target:.0%}" if case.target else "",
    "Tokens a second": lambda _, found: f"{found.tokens_per_second:,.0f}",
    "Tokens a step": lambda _, found: f"{found.tokens / found.totals.steps:.2f}",
    "Device, ms a step": lambda _, found: f"{found.busy_step_seconds * 1000:.2f}",
    "Host's CPU, ms a step": lambda _, found: f"{found.host_step_seconds * 1000:.2f}",
    "Captures": lambda _, found: f"{found.totals.captures:.0f}",
    "Time off the clock": lambda _, found: f"{found.totals.stopped_seconds / found.totals.seconds:.0%}",
}


def _rate(text: str) -> float:
    if not 0 < (rate := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most 1; got {text}")
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=6, help="for each case (default: %(default)s)")
    parser.add_argument("--step-ms", type=float, help="in place of each case's own")
    parser.add_argument("--pass-ms", type=float, default=0.35, help="of a drafter's pass (default: %(default)s)")
    parser.add_argument("--acceptance", type=_rate, default=0.7, help="of its best draft (default: %(default)s)")
    parser.add_argument("--vocab-size", type=int, default=128256, help="(default: %(default)s)")
    args = parser.parse_args()
    print(f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder), args.vocab_size, **TINY)
        for case in map(CASES.__getitem__, args.cases):
            step_seconds = case.step_seconds if args.step_ms is None else args.step_ms / 1000
            found = measure(case, model, Pace(step_seconds, args.pass_ms / 1000, args.acceptance), args.seconds)
            cells = [cell(case, found) for cell in _COLUMNS.values()]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
