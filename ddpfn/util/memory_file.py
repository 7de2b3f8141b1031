"""Files without a name, which no other user can open and no ending leaves behind."""

import ctypes
import mmap
import os
import tempfile
from typing import IO

import numpy as np
import torch
from torch import Tensor

_CLOSE_ON_EXEC = 1
#: The top bits of a page's entry in /proc/self/pagemap: in memory or swapped out, and a file's.
_EXISTS, _OF_A_FILE = 0b110, 0b001


def create() -> IO[bytes]:
    """Python has `os.memfd_create` only if the C library that it was built against had it."""
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
    fd = memfd_create(b"ddpfn", _CLOSE_ON_EXEC) if memfd_create else -1
    return open(fd, "w+b") if fd >= 0 else tempfile.TemporaryFile()


def views(path: str, like: Tensor, count: int) -> list[Tensor] | None:
    """One that writes to the file, then `count` that follow it but copy a page to write to it.

    None where `has_copied` or `page_faults` would not tell, as in some sandboxes. Linux only.
    """

    def mapped(shared: bool) -> Tensor:
        flat = torch.from_file(path, shared, like.numel(), dtype=like.dtype, device="cpu")
        # Through NumPy, or torch.multiprocessing would take it for memory that it can pass on.
        return torch.from_numpy(flat.view(like.shape).numpy())

    faults, trial = page_faults(), mapped(False).view(-1)[:1].fill_(1)
    tells = has_copied(trial) and page_faults() > faults
    return [mapped(True), *(mapped(False) for _ in range(count))] if tells else None


def private_bytes(file: IO[bytes]) -> memoryview:
    """A copy-on-write view that, unlike `mmap`, keeps no file descriptor open. Linux only."""
    path, size = f"/proc/self/fd/{file.fileno()}", os.fstat(file.fileno()).st_size
    return torch.from_file(path, False, size, dtype=torch.uint8, device="cpu").numpy().data


def page_faults() -> int:
    import resource  # Windows has none.

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


def has_copied(*views: Tensor) -> bool:
    """Whether this process has written to any of these copy-on-write views."""
    pages = [(-(-view.nbytes // mmap.PAGESIZE), view.data_ptr() // mmap.PAGESIZE) for view in views]
    with open("/proc/self/pagemap", "rb", buffering=0) as file:
        entries = [os.pread(file.fileno(), 8 * count, 8 * first) for count, first in pages]
    flags = np.frombuffer(b"".join(entries), np.uint64) >> 61
    return bool(((flags & _EXISTS != 0) & (flags & _OF_A_FILE == 0)).any())
