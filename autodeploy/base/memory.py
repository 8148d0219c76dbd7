"""How much memory this process may still take."""

import resource
from pathlib import Path

import psutil
import torch

# The limit, the usage, and the line of memory.stat that counts reclaimable file pages, in cgroups v2 and v1.
_CGROUPS = (
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current", "file"),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
)
# Each limit on the address space, with the field of psutil's that counts against it.
_ADDRESS_LIMITS = {resource.RLIMIT_AS: "vms", resource.RLIMIT_DATA: "data"}
_THREAD_BYTES = 80 * 2**20  # The addresses that a thread takes, for its stack and its malloc arena.
_THREADS_BESIDE_KERNELS = 8


def _free_addresses() -> list[int]:
    """What is left under ulimit -v and -d, less room for the threads to come. An untouched KV cache counts too."""
    usage = psutil.Process().memory_info()
    limits = {field: resource.getrlimit(limit)[0] for limit, field in _ADDRESS_LIMITS.items()}
    left = [limit - getattr(usage, field, 0) for field, limit in limits.items() if limit != resource.RLIM_INFINITY]
    for_threads = (2 * torch.get_num_threads() + _THREADS_BESIDE_KERNELS) * _THREAD_BYTES
    return [free - min(for_threads, free // 2) for free in left]


def free_bytes() -> int:
    """Available RAM, or what is left of a container's limit or the process's own if that is less."""
    free = min([psutil.virtual_memory().available, *_free_addresses()])
    for folder, limit, usage, reclaimable in _CGROUPS:
        try:
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            held = int((folder / usage).read_text()) - int(stats[reclaimable])
            free = min(free, int((folder / limit).read_text()) - held)
        except (OSError, ValueError, KeyError):  # No such cgroup, or its limit is "max".
            continue
    return max(free, 0)
