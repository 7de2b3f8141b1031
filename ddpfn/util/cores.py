"""Divide this machine's cores among ranks."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch


def available() -> int:
    """The cores that this process may use, a container's quota included."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, max(1, int(quota) // int(period)))
    return count


def per_rank(size: int) -> int:
    if "OMP_NUM_THREADS" in os.environ:
        return torch.get_num_threads()
    return max(1, min(torch.get_num_threads(), available() // size))


@contextlib.contextmanager
def using(threads: int) -> Iterator[None]:
    """The number of threads decides how a kernel splits its sums, and so the last bits."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
