"""The number of threads."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

import psutil
import torch

from autodeploy.base.log import logger

_GIL_SECONDS = 0.0005

_switching = threading.Lock()
os.register_at_fork(before=_switching.acquire, after_in_parent=_switching.release, after_in_child=_switching.release)


def limit_default_threads() -> None:
    """Lowers torch's thread count to the cores that affinity and a cgroup's quota allow, unless the user has set it.

    Torch counts the machine's cores, and threads that spin beyond a container's quota get the whole process throttled.
    """
    threads = torch.get_num_threads()
    defaults = psutil.cpu_count(logical=False), psutil.cpu_count()
    if hasattr(os, "sched_getaffinity"):
        defaults += (len(os.sched_getaffinity(0)),)  # type: ignore[assignment]
    if threads not in defaults or os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}:
        return
    from loky import cpu_count

    if (usable := cpu_count()) < threads:
        logger.info("Using %d threads, since this process may use no more cores.", usable)
        torch.set_num_threads(usable)


def share_the_gil_finely() -> None:
    """After each native call, a thread waits that long for one that is busy in Python. The default is 5 ms."""
    sys.setswitchinterval(_GIL_SECONDS)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """For torch's own arithmetic, whose last bits would otherwise depend on the thread count."""
    with _switching:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        # That has also set the count with which new threads start. Only another thread can set it back alone.
        restorer = threading.Thread(target=torch.set_num_threads, args=(threads,))
        restorer.start()
        restorer.join()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
