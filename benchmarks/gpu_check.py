"""Builds a bare checkout, checks it on a GPU, and times it at the shape of Llama-3.1-8B. It prints one table.

It installs and downloads nothing, goes on past failures, and ends within 9 minutes with whatever it has by then.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build" / "gpu_check"
_CHECK_SECONDS, _ALL_SECONDS = 270, 520
_CUDA_OPS = (
    "import torch; from autodeploy.core.device import check_device; check_device('cuda');"
    "from autodeploy.kernels.cuda.build import library_for as build;"
    "build('sm_{}{}'.format(*torch.cuda.get_device_capability())); print(torch.cuda.get_device_name())"
)

Row = tuple[str, str, str, bool | None]


def build() -> None:
    """Leaves in `BUILD` what an installation would add to the sources: the libraries, and a record of the version."""
    for command in (
        ["-S", ROOT, "-B", BUILD / "cmake", f"-DCMAKE_INSTALL_PREFIX={BUILD}"],
        ["--build", BUILD / "cmake", "--parallel", os.cpu_count(), "--target", "install"],
    ):
        if (done := subprocess.run(["cmake", *map(str, command)], capture_output=True, text=True)).returncode:
            sys.exit(f"CMake failed:\n{done.stderr[-3000:]}")
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    (record := BUILD / f"autodeploy-{version}.dist-info").mkdir(exist_ok=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: autodeploy\nVersion: {version}\n")


class Child:
    """A module in a process group of its own. Its lines of JSON and its messages go to files in `BUILD`."""

    def __init__(self, module: str, flags: list[str], environment: dict[str, str]) -> None:
        self._lines, self.log = (BUILD / f"{module}.{kind}" for kind in ("jsonl", "log"))
        with self._lines.open("w") as out, self.log.open("w") as log:
            files: Any = {"stdin": subprocess.PIPE, "stdout": out, "stderr": log, "start_new_session": True}
            self._process = subprocess.Popen([sys.executable, "-m", module, *flags], cwd=ROOT, env=environment, **files)

    def finish(self, deadline: float) -> tuple[list[dict[str, Any]], bool]:
        """What it has printed by then, and whether it had ended well."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=max(deadline - time.monotonic(), 0))
        lines = [line for line in self._lines.read_text().splitlines() if line.startswith("{") and line.endswith("}")]
        has_ended = self._process.returncode == 0
        self.kill()
        return list(map(json.loads, lines)), has_ended

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def check_rows(lines: list[dict[str, Any]]) -> list[Row]:
    outcomes = {line["check"]: line for line in lines if "check" in line}
    rows: list[Row] = []
    for line in (line for line in lines if "group" in line):
        counts = Counter(outcomes[name]["outcome"] if name in outcomes else "not run" for name in line["checks"])
        told = ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "none"
        rows.append((line["group"], told, "no failure", counts.keys() <= {"passed", "skipped"}))
    for name, line in outcomes.items():
        if line["outcome"] == "failed":
            print(f"{name}:\n{line['reason']}", file=sys.stderr)
        if line["outcome"] != "passed":
            rows.append(
                (
                    name,
                    line["reason"].strip().splitlines()[-1][:60],
                    "",
                    None if line["outcome"] == "skipped" else False,
                )
            )
    return rows


def print_table(rows: list[Row]) -> None:
    cells = [("", "Result", "Target", ""), *((*row[:3], {True: "ok", False: "NO", None: ""}[row[3]]) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the checks whose names hold this")
    parser.add_argument("--emulate", action="store_true", help="try this command without a GPU; its times mean nothing")
    args, start = parser.parse_args(), time.monotonic()
    flags = ["--emulate"] * args.emulate
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{BUILD}", "AUTODEPLOY_CACHE": str(BUILD / "cache")}
    environment |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(args.emulate))}
    build()
    name = "none: Triton's interpreter, at tiny shapes"
    if not args.emulate:
        found = subprocess.run([sys.executable, "-c", _CUDA_OPS], env=environment, capture_output=True, text=True)
        if found.returncode:
            sys.exit(found.stderr.strip().rpartition("Error: ")[2])
        name = found.stdout.strip()
    with contextlib.ExitStack() as children:
        checks = Child("tests.gpu.run", [*flags, f"--only={args.only}"], environment | {"OMP_NUM_THREADS": "1"})
        children.callback(checks.kill)
        timing = Child("benchmarks.gpu_timing", flags, environment)
        children.callback(timing.kill)
        (outcomes, is_checked), (figures, is_timed) = (
            checks.finish(start + _CHECK_SECONDS),
            timing.finish(start + _ALL_SECONDS),
        )
    rows: list[Row] = [("GPU", name, "", None), *check_rows(outcomes)]
    rows += [(line["figure"], line["value"], line["target"], line["met"]) for line in figures]
    for part, child, has_ended in (("The checks", checks, is_checked), ("The timing", timing, is_timed)):
        rows += [] if has_ended else [(part, f"did not finish: see {child.log.relative_to(ROOT)}", "", False)]
    print_table([*rows, ("This run", f"{time.monotonic() - start:.0f} s", "540 s", None)])
    return int(any(row[3] is False for row in rows))


if __name__ == "__main__":
    sys.exit(main())
