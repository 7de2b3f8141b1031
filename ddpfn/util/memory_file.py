"""Files without a name, which no other user can open and no ending leaves behind."""

import ctypes
import mmap
import os
import tempfile
from typing import IO

import numpy as np

_CLOSE_ON_EXEC = 1
#: The top bits of a page's entry in /proc/self/pagemap: in memory or swapped out, and a file's.
_EXISTS, _OF_A_FILE = 0b110, 0b001


def create() -> IO[bytes]:
    """Python has `os.memfd_create` only if the C library that it was built against had it."""
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
    fd = memfd_create(b"ddpfn", _CLOSE_ON_EXEC) if memfd_create else -1
    return open(fd, "w+b") if fd >= 0 else tempfile.TemporaryFile()


def views(file: IO[bytes], size: int) -> tuple[memoryview, memoryview] | None:
    """One that writes to the file, and one that follows the file but copies a page to write to it.

    None where `has_copied` would not tell, as in some sandboxes. Linux only.
    """
    common, own, trial = (
        memoryview(mmap.mmap(file.fileno(), size, access=access))
        for access in (mmap.ACCESS_WRITE, mmap.ACCESS_COPY, mmap.ACCESS_COPY)
    )
    trial[0] = 1
    return (common, own) if has_copied(np.asarray(trial).ctypes.data, 1) else None


def has_copied(address: int, size: int) -> bool:
    """Whether this process wrote to these bytes of a copy-on-write view. They start at a page."""
    first, count = address // mmap.PAGESIZE, -(-size // mmap.PAGESIZE)
    with open("/proc/self/pagemap", "rb", buffering=0) as file:
        flags = np.frombuffer(os.pread(file.fileno(), 8 * count, 8 * first), np.uint64) >> 61
    return bool(((flags & _EXISTS != 0) & (flags & _OF_A_FILE == 0)).any())
