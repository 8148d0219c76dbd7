"""Runs a group of checks on a real GPU, without pytest.

`python -m tests.runtime.gpu.run ops|exactness|families|engine [--emulate] [--only TEXT]`

It prints a line of JSON for each. Kernels compile on the host, so there is a process for most cores. One that has met
a failure is replaced, since a fault on the GPU spoils all that its process does later.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import tempfile
import traceback
import unittest
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from queue import Empty, SimpleQueue

from benchmarks.gpu_check.section import watching_fallbacks
from tests.kernels.triton import op_checks
from tests.runtime.gpu import engine_checks, real_widths, weight_checks

_SIZE = 4
_ON_A_GPU_ALONE = engine_checks.ON_A_GPU_ALONE | weight_checks.ON_A_GPU_ALONE
GROUPS = {
    "ops": op_checks.CHECKS,
    "exactness": real_widths.CHECKS,
    "families": real_widths.OTHER_FAMILIES,
    "engine": _ON_A_GPU_ALONE | weight_checks.CHECKS | engine_checks.CHECKS,
}


def run_one(name, emulate):
    """The outcome, and its reason."""
    setting, fallbacks = contextlib.nullcontext(), []
    if emulate:
        from tests.runtime.gpu.emulation import emulated

        setting = emulated()
    try:
        with setting, watching_fallbacks(fallbacks.append), tempfile.TemporaryDirectory() as folder:
            if name in op_checks.CHECKS:
                op_checks.CHECKS[name]("cpu" if emulate else "cuda")
            elif emulate and name in _ON_A_GPU_ALONE:
                raise unittest.SkipTest("needs a GPU")
            else:
                [check] = [checks[name] for checks in GROUPS.values() if name in checks]
                check(Path(folder), 1 if emulate else _SIZE)
    except unittest.SkipTest as reason:
        return "skipped", str(reason)
    except Exception:
        return "failed", traceback.format_exc(-3)
    return ("failed", fallbacks[0]) if fallbacks else ("passed", "")


def _serve(names, emulate):
    worker = None
    with contextlib.suppress(Empty):
        while True:
            name, worker = names.get_nowait(), worker or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            try:
                outcome, reason = worker.submit(run_one, name, emulate).result()
            except Exception as error:
                outcome, reason = "failed", repr(error)
            os.write(1, (json.dumps({"check": name, "outcome": outcome, "reason": reason[-1500:]}) + "\n").encode())
            if outcome == "failed":
                worker = worker.shutdown()
    if worker:
        worker.shutdown()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("--emulate", action="store_true")
    parser.add_argument("--only", default="")
    args, names = parser.parse_args(), SimpleQueue()
    chosen = [name for name in GROUPS[args.group] if args.only in name]
    print(json.dumps({"checks": chosen}), flush=True)
    for name in chosen:
        names.put(name)
    with ThreadPoolExecutor(count := max(min(os.cpu_count() - 3, 12), 1)) as threads:
        list(threads.map(_serve, [names] * count, [args.emulate] * count))


if __name__ == "__main__":
    main()
