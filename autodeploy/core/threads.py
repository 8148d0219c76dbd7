"""The number of threads."""

import contextlib
import os
from collections.abc import Iterator

import psutil
import torch

from autodeploy.core.progress import logger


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


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """For torch's own arithmetic, whose last bits would otherwise depend on the thread count."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
