"""The section of `gpu_check` that runs the cases of `benchmarks.paced` on the GPU, and reports how busy it is kept.

The target has Llama-3.1-8B's widths, and as many layers as should give an H100 about the case's pace. With random
weights no draft is accepted, so the planner soon rests its head. Each case builds an engine, so those for which no time
is left are skipped.
"""

import argparse
import dataclasses
import importlib.util
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_check.section import going_on, report, section, wait_for_turn
from benchmarks.paced.cases import CASES, Case
from benchmarks.paced.measure import Measured, measure
from benchmarks.paced.model import TINY, save_model

_LAYERS = {0.0025: 12, 0.007: 24}  # For each pace, in seconds.
_VOCAB_SIZE = 128256
_SECONDS = 3
_FIRST_CASE_SECONDS = 60  # A guess, until a case has been timed.
_SERVER_PACKAGES = "fastapi", "uvicorn", "pydantic", "prometheus_client"
_GRAMMAR_PACKAGES = "llguidance", "loky"


def _obstacle(case: Case, *, has_time: bool, emulate: bool) -> str | None:
    needed = _SERVER_PACKAGES * case.is_served + _GRAMMAR_PACKAGES * bool(case.json_schema)
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        return f"it needs {', '.join(missing)}"
    if emulate and case.is_served:
        return "the server's process is not emulated"
    return None if has_time else "no time is left; pass --sections busy"


def _measured(case: Case, folder: Path, *, emulate: bool) -> Measured:
    if emulate:
        few = dataclasses.replace(case, clients=min(case.clients, 2), prompt_tokens=(2, 2))
        return measure(few, save_model(folder, 512, **TINY), None, seconds=0, steps=2)
    return measure(case, save_model(folder, _VOCAB_SIZE, num_hidden_layers=_LAYERS[case.step_seconds]), None, _SECONDS)


def _report_case(case: Case, found: Measured) -> None:
    step = f"{found.busy_step_seconds * 1e3:.2f} ms a step"
    value = f"{found.busy_share:.1%} busy, {step}, {found.tokens_per_second:.0f} tokens/s"
    if case.target:
        report(case.title, value, f"{case.target:.0%}", met=found.busy_share >= case.target)
    else:
        report(case.title, value)


def run_cases(deadline: float, *, emulate: bool) -> None:
    durations: list[float] = []
    for case in CASES.values():
        started_at = time.monotonic()
        has_time = started_at + 1.5 * max(durations, default=_FIRST_CASE_SECONDS) < deadline
        if obstacle := _obstacle(case, has_time=has_time, emulate=emulate):
            report(case.title, f"skipped: {obstacle}")
            continue
        with going_on(case.title), tempfile.TemporaryDirectory() as folder:
            _report_case(case, _measured(case, Path(folder), emulate=emulate))
            durations.append(time.monotonic() - started_at)


if __name__ == "__main__":
    with section(argparse.ArgumentParser(description=__doc__)) as args:
        run_cases(wait_for_turn(), emulate=args.emulate)
