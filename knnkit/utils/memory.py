"""The memory available to this process, and the check that an operation fits in it."""

import contextlib
import functools
from pathlib import Path, PurePosixPath

lazy import psutil

_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class MemoryLimitError(ValueError):
    """An operation was rejected before it started, because it would exceed the memory limit."""


def check_memory(byte_count: float, operation: str) -> None:
    """Raise MemoryLimitError if `byte_count` exceeds the limit. `operation` is the subject of the message."""
    limit = get_memory_limit()
    if byte_count > limit:
        raise MemoryLimitError(
            f"{operation} would need {byte_count / 1e9:,.2f} GB of memory, but the limit of this process is "
            f"{limit / 1e9:,.2f} GB. Use fewer rows or columns."
        )


@functools.cache
def get_memory_limit() -> int:
    """Return the physical memory in bytes, or the cgroup limit of a container or batch job if it is lower."""
    limits = [psutil.virtual_memory().total]
    for path in _find_cgroup_limit_files():
        # An ancestor can be outside the container's mount, and an unlimited cgroup holds "max".
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return min(limits)


def _find_cgroup_limit_files() -> list[Path]:
    """Return the limit files of this process's cgroup and its ancestors, for cgroup versions 1 and 2."""
    if not _CGROUP_MEMBERSHIP.exists():
        return []
    paths = []
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        cgroup = PurePosixPath(name.lstrip("/"))
        for directory in cgroup, *cgroup.parents:
            if not controllers:
                paths.append(_CGROUP_ROOT / directory / "memory.max")
            elif "memory" in controllers.split(","):
                paths.append(_CGROUP_ROOT / "memory" / directory / "memory.limit_in_bytes")
    return paths
