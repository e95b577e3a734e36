"""How much memory this machine, or the container around this process, has."""

from contextlib import suppress
from pathlib import Path

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def total_bytes() -> int:
    return min([_meminfo("MemTotal"), *_limits()])


def available_bytes() -> int:
    """Cached files count as free, since the kernel drops them on demand."""
    return min([_meminfo("MemAvailable"), *_limits()])


def _meminfo(name: str) -> int:
    lines = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(lines.get(name, lines["MemFree"]).split()[0]) * 1024


def _limits() -> list[int]:
    limits = []
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # without a limit it says "max"
            limits.append(int(Path(file).read_text()))
    return limits
