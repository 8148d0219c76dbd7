"""Builds a bare checkout, checks it on a GPU, and times it at the shapes of published models.

It installs and downloads nothing, goes on past failures, and writes each result as it comes. It ends on time with a
table of whatever it has by then.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "gpu_check"
_RESULTS = BUILD / "results.jsonl"
_BASELINE = BUILD / "baseline.json"
_PREPARING_SECONDS = 140  # An 8B's first start, beside other work.
_GPU_SECONDS = 570
_EMULATED_SECONDS = 3600
_MOST_THREADS = 16


class Section(NamedTuple):
    command: tuple[str, ...]
    seconds: int  # An estimate of its turn on an H100 with 16 cores. It gets its share of any time to spare.
    is_extra: bool = False  # It runs after the others, if they leave it the time.
    prepares: bool = False  # It builds an engine before its turn.
    has_company: bool = False  # It times nothing and takes little memory, so the next sections prepare meanwhile.
    tunes: bool = False  # It has the GPU to itself while it starts, and so may time its tiles.


def _timed(name: str, seconds: int, *, is_extra: bool = False, prepares: bool = True) -> Section:
    return Section(
        ("benchmarks.gpu_check.timing", name, str(_BASELINE)), seconds, is_extra, prepares, tunes=not prepares
    )


_CHECKS = "tests.runtime.gpu.run"
# The first four engines take about 55 GB together, and so do the checks of exactness, and the extra engines that
# prepare. Each later section has the GPU to itself.
SECTIONS = {
    "products": Section(("benchmarks.gpu_check.products",), 60, tunes=True),
    "ops": Section((_CHECKS, "ops"), _PREPARING_SECONDS, has_company=True),
    "decode": _timed("decode", 35),
    "fp8": _timed("fp8", 8),
    "int4": _timed("int4", 8),
    "q4_k_m": _timed("q4_k_m", 8),
    "exactness": Section((_CHECKS, "exactness"), 120),
    "engine": Section((_CHECKS, "engine"), _PREPARING_SECONDS, is_extra=True, has_company=True),
    "eagle3": _timed("eagle3", 15, is_extra=True),
    "transformers": _timed("transformers", 10, is_extra=True),
    "changes": _timed("changes", 25, is_extra=True),
    "hybrid": _timed("hybrid", 60, is_extra=True, prepares=False),
    "latent": Section(("benchmarks.gpu_check.latent",), 50, is_extra=True),
    "moe": _timed("moe", 110, is_extra=True, prepares=False),
    "start_up": Section(("benchmarks.gpu_check.start_up",), 100, is_extra=True, tunes=True),
    "families": Section((_CHECKS, "families"), 180, is_extra=True),
    "cpu": Section(("benchmarks.gpu_check.thread_scaling",), 35, is_extra=True),
    "busy": Section(("benchmarks.gpu_check.busy",), 90, is_extra=True),
}


class Row(NamedTuple):
    figure: str
    value: str
    target: str = ""
    met: bool | None = None


def build() -> None:
    """Leaves in `BUILD` what an installation would add to the sources: the libraries, and a record of the version."""
    if not shutil.which("cmake"):
        sys.exit("CMake is needed, to build the CPU's kernels; `pip install cmake` brings it")
    for command in (
        ["-S", ROOT, "-B", BUILD / "cmake", f"-DCMAKE_INSTALL_PREFIX={BUILD}"],
        ["--build", BUILD / "cmake", "--parallel", os.cpu_count(), "--target", "install"],
    ):
        if (done := subprocess.run(["cmake", *map(str, command)], capture_output=True, text=True)).returncode:
            sys.exit(f"CMake failed:\n{done.stderr[-3000:]}")
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    (record := BUILD / f"autodeploy-{version}.dist-info").mkdir(exist_ok=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: autodeploy\nVersion: {version}\n")


class Results:
    """Prints each row and appends it to a file at once, so that a run which is cut short loses none."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._lock = threading.Lock()
        _RESULTS.write_text("")

    def add(self, row: Row) -> None:
        with self._lock:
            self.rows.append(row)
            print(f"{row.figure}: {row.value}", flush=True)
        self.record(row._asdict())

    def record(self, line: dict[str, Any]) -> None:
        with self._lock, _RESULTS.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def print_table(self) -> None:
        marks = {True: "ok", False: "NO", None: ""}
        cells = [("", "Result", "Target", ""), *((*row[:3], marks[row.met]) for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        print()
        for line in cells:
            print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


class Child:
    """A section, in a process group of its own. What it prints beside its lines of JSON goes to a log in `BUILD`."""

    def __init__(self, name: str, command: list[str], environment: dict[str, str], results: Results) -> None:
        self.is_ready = threading.Event()  # It has prepared, or has ended.
        self._name = name
        self._results = results
        self._log = BUILD / f"{name}.log"
        self._outcomes: dict[str, str] = {}
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self._process = subprocess.Popen(
            [sys.executable, "-m", *command], cwd=ROOT, env=environment, start_new_session=True, **pipes
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def finish(self, deadline: float) -> None:
        """Gives it its turn, and ends it by then."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as turn:
            turn.write(str(deadline))
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))
        self.kill()
        if counts := Counter(self._outcomes.values()):
            told = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
            self._results.add(Row(f"Checks: {self._name}", told, "no failure", counts.keys() <= {"passed", "skipped"}))
        if self._process.returncode:
            self._results.add(Row(self._name, f"did not finish: see {os.path.relpath(self._log)}", met=False))

    def kill(self) -> None:
        if self._reader.is_alive() or self._process.poll() is None:  # Its workers may outlive it.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._reader.join()

    def _read(self) -> None:
        assert self._process.stdout
        with self._log.open("w", buffering=1) as log:
            for text in self._process.stdout:
                log.write(text)
                if (start := text.find('{"')) >= 0:  # A progress bar may have left its line unfinished.
                    with contextlib.suppress(json.JSONDecodeError):
                        self._take(json.loads(text[start:]))
        self.is_ready.set()

    def _take(self, line: dict[str, Any]) -> None:
        if "figure" in line:
            self._results.add(Row(**line))
        elif "ready" in line:
            self.is_ready.set()
        elif line.get("checks") == []:
            self._results.add(Row(f"Checks: {self._name}", "none has such a name"))
        elif "checks" in line:
            self._outcomes = dict.fromkeys(line["checks"], "not run")
        elif "check" in line:
            self._outcomes[line["check"]] = line["outcome"]
            self._results.record(line)
            if line["outcome"] == "failed":
                print(f"{line['check']}:\n{line['reason']}", file=sys.stderr)
                self._results.add(Row(line["check"], line["reason"].strip().splitlines()[-1][:60], met=False))


def _that_fit(names: list[str], seconds: float) -> list[str]:
    """Each of these sections for which the earlier ones leave time."""
    fitting: list[str] = []
    for name in names:
        sections = [SECTIONS[chosen] for chosen in (*fitting, name)]
        prepares_alone = any(s.prepares for s in sections) and not any(s.has_company for s in sections)
        if sum(section.seconds for section in sections) + _PREPARING_SECONDS * prepares_alone <= seconds:
            fitting.append(name)
    return fitting


def run_sections(names: list[str], args: argparse.Namespace, results: Results, deadline: float) -> None:
    _run_in_turn([name for name in names if not SECTIONS[name].is_extra], args, results, deadline)
    extra = [name for name in names if SECTIONS[name].is_extra]
    fitting = _that_fit(extra, deadline - time.monotonic())
    _run_in_turn(fitting, args, results, deadline)
    if skipped := [name for name in extra if name not in fitting]:
        results.add(Row("Skipped for lack of time", f"pass --sections {' '.join(skipped)}"))


def _run_in_turn(names: list[str], args: argparse.Namespace, results: Results, deadline: float) -> None:
    """All engines prepare at once, with the tiles tuned so far, and none is timed before they have."""
    children: dict[str, Child] = {}

    def start(name: str) -> None:
        if name in children:
            return
        command = [*SECTIONS[name].command, *["--emulate"] * args.emulate]
        environment = _environment(emulate=args.emulate)
        if command[0] == _CHECKS:
            command.append(f"--only={args.only}")
            environment["OMP_NUM_THREADS"] = "1"
        if not SECTIONS[name].tunes:
            environment["AUTODEPLOY_TUNING_SECONDS"] = "0"
        children[name] = Child(name, command, environment, results)

    preparing = [name for name in names if SECTIONS[name].prepares]
    try:
        for place, name in enumerate(names):
            needed = sum(SECTIONS[later].seconds for later in names[place:])
            if SECTIONS[name].has_company or SECTIONS[name].prepares:
                for other in preparing:
                    start(other)
            if name in preparing[:1]:
                prepared_by = deadline - min(needed, (deadline - time.monotonic()) / 2)
                for other in preparing:
                    if not children[other].is_ready.wait(max(prepared_by - time.monotonic(), 0)):
                        children[other].kill()
            start(name)
            children[name].finish(time.monotonic() + (deadline - time.monotonic()) * SECTIONS[name].seconds / needed)
    finally:
        for child in children.values():
            child.kill()


def _environment(*, emulate: bool) -> dict[str, str]:
    """Given a number of threads, the engine does not need loky to count the cores."""
    paths = os.pathsep.join(filter(None, [str(ROOT), str(BUILD), os.environ.get("PYTHONPATH")]))
    environment = {"OMP_NUM_THREADS": str(min(len(os.sched_getaffinity(0)), _MOST_THREADS))} | os.environ
    environment |= {"PYTHONPATH": paths, "AUTODEPLOY_CACHE": str(BUILD / "cache")}
    return environment | {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(emulate))}


def describe_machine(results: Results, *, needs_gpu: bool) -> None:
    command = [sys.executable, "-m", "benchmarks.gpu_check.versions", *["--gpu"] * needs_gpu]
    found = subprocess.run(command, cwd=ROOT, env=_environment(emulate=False), capture_output=True, text=True)
    for line in found.stdout.splitlines():
        results.add(Row(**json.loads(line)))
    if found.returncode:
        sys.exit(found.stderr.strip())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sections",
        nargs="+",
        choices=SECTIONS,
        default=list(SECTIONS),
        metavar="NAME",
        help=f"of {', '.join(SECTIONS)}",
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the checks whose names hold this")
    parser.add_argument(
        "--seconds", type=int, help=f"the time allowed (default: {_GPU_SECONDS}, or an hour if emulated)"
    )
    parser.add_argument("--emulate", action="store_true", help="try this command without a GPU; its times mean nothing")
    args = parser.parse_args()
    start = time.monotonic()
    seconds = args.seconds or (_EMULATED_SECONDS if args.emulate else _GPU_SECONDS)
    needs_baseline = any(SECTIONS[name].prepares and SECTIONS[name].is_extra for name in args.sections)
    names = [name for name in SECTIONS if name in args.sections or (name == "decode" and needs_baseline)]
    build()
    _BASELINE.unlink(missing_ok=True)
    results = Results()
    describe_machine(results, needs_gpu=not args.emulate and names != ["cpu"])
    if args.emulate:
        results.add(Row("GPU", "none: Triton's interpreter, at tiny shapes"))
    run_sections(names, args, results, start + seconds)
    results.add(Row("This run", f"{time.monotonic() - start:.0f} s", f"{seconds} s"))
    results.print_table()
    return int(any(row.met is False for row in results.rows))
