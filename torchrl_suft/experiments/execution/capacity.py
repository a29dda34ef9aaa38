"""The CPUs and the memory that this process may use, within the limits of its cgroups."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
# The limit file, the usage file and the prefix of the keys in memory.stat, for cgroup v2 and v1.
MEMORY_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]
CPU_FILES = [("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")]


def get_cpu_count() -> int:
    counts = [os.process_cpu_count() or 1]
    for directory in _iter_cgroup_directories("cpu"):
        for names in CPU_FILES:
            with suppress(OSError, ValueError):  # the other cgroup version, or the quota "max"
                text = " ".join((directory / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    counts.append(math.ceil(quota / period))
    return min(counts)


def get_available_memory() -> int:
    byte_counts = [psutil.virtual_memory().available]
    for directory in _iter_cgroup_directories("memory"):
        for limit_name, usage_name, prefix in MEMORY_FILES:
            with suppress(OSError, ValueError):  # the other cgroup version, or the limit "max"
                limit = int((directory / limit_name).read_text())
                usage = int((directory / usage_name).read_text())
                byte_counts.append(limit - usage + _read_page_cache_bytes(directory, prefix))
    return max(0, min(byte_counts))


def _read_page_cache_bytes(directory: Path, prefix: str) -> int:
    """The page cache counts as usage, but the kernel reclaims it."""
    with suppress(OSError):
        lines = (directory / "memory.stat").read_text().splitlines()
        keys = f"{prefix}active_file ", f"{prefix}inactive_file "
        return sum(int(line.split()[1]) for line in lines if line.startswith(keys))
    return 0


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and its ancestors, since the limit of each one applies."""
    lines = CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            path = PurePosixPath(name.lstrip("/"))
            yield from (mount / ancestor for ancestor in (path, *path.parents))
