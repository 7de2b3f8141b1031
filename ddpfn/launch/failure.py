"""Tell a cause from an echo, and describe it for the caller."""

import contextlib
import os
import re
import signal
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from ddpfn.comm.group import PeerLost, Stalled
from ddpfn.launch import watchdog
from ddpfn.util import frames
from ddpfn.util.exceptions import Packed, summary


def _from_the_network(error: BaseException) -> bool:
    """gloo has no exception types, but names its source file. Its other errors are misuse."""
    if isinstance(error, dist.DistBackendError):
        return "ccl" in summary(error).lower()  # NCCL, XCCL and their like.
    gloo = isinstance(error, RuntimeError) and re.search(r"gloo.transport.+:\d+\]", summary(error))
    return bool(gloo) or isinstance(error, dist.DistStoreError)


def timed_out(error: BaseException) -> bool:
    late = re.search("timed out|timeout", summary(error), re.I)
    return isinstance(error, Stalled) or bool(late and _from_the_network(error))


def lost_peer(error: BaseException) -> bool:
    """Whether this may only be the echo of another rank's failure."""
    return isinstance(error, PeerLost | dist.DistNetworkError) or _from_the_network(error)


class Failure(NamedTuple):
    error: Packed
    notes: list[str]
    #: It may be only the result of another rank's failure.
    echo: bool
    #: Late ranks whose stacks are still unknown.
    silent: list[int]

    def exception(self) -> BaseException:
        error = self.error.unpacked(RuntimeError)
        error.__notes__ = self.notes
        return error


def describe(error: BaseException, rank: int, silent: list[int]) -> Failure:
    notes = list(vars(error).pop("__notes__", [f"Raised on rank {rank}, outside its steps."]))
    if isinstance(error, SystemExit):
        error, cause = RuntimeError(f"Rank {rank} called sys.exit({error.code!r})."), error
        error.__cause__ = cause
    notes.append(f"On rank {rank}:\n{''.join(traceback.format_exception(error)).rstrip()}")
    return Failure(Packed.of(error), notes, lost_peer(error), silent)


def whereabouts(rank: int, pid: int, stacks: int) -> str:
    """Where a silent rank is. Its signal handler writes to `stacks` without Python's lock."""
    start, text = os.fstat(stacks).st_size, ""
    with contextlib.suppress(OSError):
        if re.search(rb"^State:\s+[Tt]", Path(f"/proc/{pid}/status").read_bytes(), re.M):
            return f"Rank {rank} has been stopped by a signal or a debugger."
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGUSR2)
        for _ in range(20):
            time.sleep(0.1)
            before, text = text, os.pread(stacks, 1 << 16, start).decode(errors="replace")
            if text and text == before:
                break
    # The dump has a paragraph for each thread. Those of interest have entered ddpfn's code.
    threads = (part for part in text.split("\n\n") if watchdog.__file__ not in part)
    files = ((part, re.findall(r'File "(.*)"', part)) for part in threads)
    stack = "\n".join(part for part, names in files if any(map(frames.is_ours, names)))
    return stack and f"The stack of rank {rank}, innermost first:\n{stack}"
