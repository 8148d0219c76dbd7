"""Runs programs that start a Ray: on loopback alone, and with time to spare on a busy machine."""

import contextlib
import os
import subprocess
from pathlib import Path
from unittest import mock

import psutil
import pytest

SECONDS_TO_RUN = 900
SECONDS_TO_EXIT = 240
# Longer than the limits above, so that they end a test first, and say why.
ray_timeout = pytest.mark.timeout(SECONDS_TO_RUN + 2 * SECONDS_TO_EXIT)

_RAY_SETTINGS = {
    "RAY_worker_niceness": "0",  # At Ray's default, any other busy process starves its workers.
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_gcs_server_request_timeout_seconds": "300",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "120",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
}


def machine_load():
    cores = len(os.sched_getaffinity(0))
    memory = psutil.virtual_memory().available / 2**30
    return f"the load average is {os.getloadavg()[0]:.1f} on {cores} cores, with {memory:.1f} GiB of memory available"


@contextlib.contextmanager
def ray_environment(folder):
    """The environment for such a program. Any error raised within is told how busy the machine is."""
    attempts = folder / "attempts"
    guard = {"PYTHONPATH": str(Path(__file__).with_name("loopback_only")), "ATTEMPTS": str(attempts)}
    try:
        with mock.patch("benchmarks.lib.served._SECONDS_TO_START", SECONDS_TO_RUN):
            yield os.environ | _RAY_SETTINGS | guard
    except Exception as error:
        error.add_note(f"Ray starts many processes, and times out on a busy machine: {machine_load()}.")
        raise
    assert not attempts.exists(), attempts.read_text()


def run_with_ray(command, seconds=SECONDS_TO_RUN, **options):
    """The command's standard output. If it overruns, it is killed with all that it started."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            output, log = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired as error:
            for descendant in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    descendant.kill()
            process.kill()
            log = (error.stderr or b"").decode(errors="replace")
            raise TimeoutError(f"it was still running after {seconds} s. Its log ends:\n{log[-4000:]}") from None
    assert process.returncode == 0, log[-4000:]
    return output
