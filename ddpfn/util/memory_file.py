"""Files without a name, which no other user can open and no ending leaves behind."""

import ctypes
import tempfile
from typing import IO

_CLOSE_ON_EXEC = 1


def create() -> IO[bytes]:
    """Python has `os.memfd_create` only if the C library that it was built against had it."""
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
    fd = memfd_create(b"ddpfn", _CLOSE_ON_EXEC) if memfd_create else -1
    return open(fd, "w+b") if fd >= 0 else tempfile.TemporaryFile()
