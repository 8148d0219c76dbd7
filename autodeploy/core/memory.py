"""How much memory this process may still take."""

from pathlib import Path

import psutil

# The limit, the usage, and the line of memory.stat that counts reclaimable file pages, in cgroups v2 and v1.
_CGROUPS = (
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current", "file"),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
)


def free_bytes() -> int:
    """Available RAM, or what is left of a container's limit if that is less."""
    free = psutil.virtual_memory().available
    for folder, limit, usage, reclaimable in _CGROUPS:
        try:
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            held = int((folder / usage).read_text()) - int(stats[reclaimable])
            free = min(free, int((folder / limit).read_text()) - held)
        except (OSError, ValueError, KeyError):  # No such cgroup, or its limit is "max".
            continue
    return max(free, 0)
