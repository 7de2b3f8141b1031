"""Start the launch server, and keep it for as long as it is like the caller."""

import atexit
import json
import os
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable

from ddpfn.launch import libraries
from ddpfn.util import memory_file

#: What torch and its libraries read once, when they are loaded.
_READ_AT_IMPORT = re.compile(
    r"(?!TORCHINDUCTOR_CACHE_DIR$)"
    r"(PYTHON|TORCH|PYTORCH|CUDA|LD_|MALLOC_|GLIBC_|[GK]?O?MP_|MKL_|OPENBLAS|ATEN_|ONEDNN|DNNL|"
    rf"{libraries.VARIABLES})"
)
_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[3:]; from {__package__} import server; "
    "server.main(int(sys.argv[1]), int(sys.argv[2]))"
)


def _key() -> tuple[object, ...]:
    return os.getpid(), {k: v for k, v in os.environ.items() if _READ_AT_IMPORT.match(k)}


class _Server:
    def __init__(self) -> None:
        self.key = _key()
        self.requests, theirs = socket.socketpair()
        self.errors = memory_file.create()
        flags = ["-O"] * sys.flags.optimize + ["-X", f"utf8={sys.flags.utf8_mode}"]
        arguments = [str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, *flags, "-P", "-c", _PROGRAM, *arguments],
                # An import that asked the CUDA driver for its devices would spoil every fork.
                env={**os.environ, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self.errors,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the caller, which then ends the ranks.
            )

    def retire(self) -> None:
        self.requests.close()
        self.errors.close()


_lock = threading.Lock()
_servers: list[_Server] = []


def connect(modules: Iterable[str]) -> socket.socket:
    """A socket to a new supervisor, for ranks that will import these `modules`."""
    request = json.dumps(libraries.wanted(modules)).encode()
    ours, theirs = socket.socketpair()
    with _lock, theirs:
        if not _servers or _servers[-1].key != _key() or _servers[-1].process.poll() is not None:
            for server in _servers:
                server.retire()
            _servers[:] = [*(s for s in _servers if s.process.poll() is None), _Server()]
        socket.send_fds(
            _servers[-1].requests, [len(request).to_bytes(4) + request], [theirs.fileno()]
        )
    return ours


def last_words() -> str:
    with _lock:
        errors = _servers[-1].errors
        return os.pread(errors.fileno(), 1 << 16, 0).decode(errors="replace")


@atexit.register
def _stop() -> None:
    for server in _servers:
        server.retire()
        if server.key[0] == os.getpid():
            server.process.kill()
            server.process.wait()
