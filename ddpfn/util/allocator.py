"""Tune glibc's allocator, and keep the user's own settings. Elsewhere these do nothing."""

import ctypes
import os
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
#: The most that is kept for reuse.
KEPT = 256 << 20


def keep_freed_memory() -> None:
    """Each step frees what the next needs again, and glibc would hand it back to the kernel."""
    _set(_MMAP_THRESHOLD, 32 << 20)
    _set(_TRIM_THRESHOLD, KEPT)


def return_freed_memory() -> None:
    """glibc seldom reuses the holes that aligned blocks leave between blocks that live on.

    A process that shards one layer after another would so grow to twice the whole model.
    """
    _set(_MMAP_THRESHOLD, 1 << 20)


def _set(option: int, value: int) -> None:
    if sys.platform == "linux" and not any(name.startswith("MALLOC_") for name in os.environ):
        getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)(option, value)
