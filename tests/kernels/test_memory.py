"""Large allocations on the host."""

import subprocess
import sys

FORKS = """
import os, psutil, torch
from autodeploy.kernels import memory

size = (psutil.virtual_memory().total + psutil.swap_memory().total) // 2
caches = [memory.allocate([((size,), torch.uint8)]) for _ in range(6)]
if os.fork() == 0:
    os._exit(0)
"""


def test_unused_caches_that_are_larger_than_the_memory_do_not_prevent_a_fork():
    subprocess.run([sys.executable, "-c", FORKS], check=True)
