"""Tune glibc's allocator, keeping the user's own settings, and ask Linux for its free memory."""

import contextlib
import ctypes
import os
import re
import sys
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
#: The most that is kept for reuse.
KEPT = 256 << 20
#: For each version of Linux's control groups: their folder, the file of a limit, and the line that
#: has the memory in use, less files that are only cached.
_CGROUP_1 = "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"
_CGROUP_2 = "/sys/fs/cgroup", "memory.max", "anon"


def keep_freed_memory() -> None:
    """Each step frees what the next needs again, and glibc would hand it back to the kernel."""
    _set(_MMAP_THRESHOLD, 32 << 20)
    _set(_TRIM_THRESHOLD, KEPT)


def return_freed_memory() -> None:
    """glibc seldom reuses the holes that aligned blocks leave between blocks that live on.

    A process that shards one layer after another would so grow to twice the whole model.
    """
    _set(_MMAP_THRESHOLD, 1 << 20)


def available_memory() -> float:
    """The bytes that this process could still take, within its limits and its container's."""
    try:
        [free] = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
        groups = Path("/proc/self/cgroup").read_text()
    except (OSError, ValueError):
        return 0
    import resource  # Windows has none.

    if any(resource.getrlimit(one)[0] >= 0 for one in (resource.RLIMIT_AS, resource.RLIMIT_DATA)):
        return 0
    rooms = [int(free) << 10]
    for kinds, path in re.findall(r"(?m)^\d+:(|.*memory.*):/(.*)$", groups):
        root, limit, used = _CGROUP_1 if kinds else _CGROUP_2
        for group in (Path(root, one) for one in (Path(path), *Path(path).parents)):
            with contextlib.suppress(OSError, ValueError):  # It has no limit.
                [held] = re.findall(rf"(?m)^{used} (\d+)", (group / "memory.stat").read_text())
                rooms.append(int((group / limit).read_text()) - int(held))
    return min(rooms)


def _set(option: int, value: int) -> None:
    if sys.platform == "linux" and not any(name.startswith("MALLOC_") for name in os.environ):
        getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)(option, value)
