"""Tell a cause from an echo, and carry it to the caller as its own type, or else as text."""

import contextlib
import os
import pickle
import re
import signal
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from ddpfn import serial
from ddpfn.comm.group import PeerLost, Stalled


def _from_the_network(error: BaseException) -> bool:
    """gloo has no exception types, but names its source file. Its other errors are misuse."""
    if isinstance(error, dist.DistBackendError):
        return "nccl" in summary(error).lower()
    gloo = isinstance(error, RuntimeError) and re.search(r"gloo.transport.+:\d+\]", summary(error))
    return bool(gloo) or isinstance(error, dist.DistStoreError)


def timed_out(error: BaseException) -> bool:
    late = re.search("timed out|timeout", summary(error), re.I)
    return isinstance(error, Stalled) or bool(late and _from_the_network(error))


def lost_peer(error: BaseException) -> bool:
    """Whether this may only be the echo of another rank's failure."""
    return isinstance(error, PeerLost | dist.DistNetworkError) or _from_the_network(error)


class Packed(NamedTuple):
    """An exception or a warning, on its way to the caller."""

    #: Its pickles, the most faithful first.
    forms: list[bytes]
    summary: str

    @classmethod
    def of(cls, error: BaseException) -> "Packed":
        forms = []
        makers: list[Callable[[], Any]] = [
            lambda: error,
            lambda: _Bare(error, error.args),
            lambda: _Bare(error, (str(error),)),
        ]
        for make in makers:
            with contextlib.suppress(Exception):
                forms.append(serial.dumps(make()))
        return cls(forms, summary(error))

    def unpacked(self, otherwise: type[Exception]) -> Any:
        for form in self.forms:
            with contextlib.suppress(Exception):
                if summary(found := pickle.loads(form)) == self.summary or form is self.forms[-1]:
                    return found
        return otherwise(self.summary)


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


def summary(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], held: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(held)
    return error


class _Bare:
    """Pickles as an exception whose `__init__` is not called, since it may want other arguments."""

    def __init__(self, error: BaseException, args: tuple[Any, ...]) -> None:
        held = {key: value for key, value in vars(error).items() if serial.pickles(value)}
        self._parts = (type(error), args, held)

    def __reduce__(self) -> Any:
        return _rebuild, self._parts


def describe(error: BaseException, rank: int, silent: list[int]) -> Failure:
    notes = list(vars(error).pop("__notes__", [f"Raised on rank {rank}, outside its steps."]))
    if isinstance(error, SystemExit):
        error, cause = RuntimeError(f"Rank {rank} called sys.exit({error.code!r})."), error
        error.__cause__ = cause
    notes.append(f"On rank {rank}:\n{''.join(traceback.format_exception(error)).rstrip()}")
    return Failure(Packed.of(error), notes, lost_peer(error), silent)


def death(rank: int, code: int) -> RuntimeError:
    if code >= 0:
        return RuntimeError(f"Rank {rank} died: it exited with code {code} before the run ended.")
    name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
    hint = " The kernel sends that when memory runs out." * (code == -signal.SIGKILL)
    return RuntimeError(f"Rank {rank} died: it was killed by {name} (signal {-code}).{hint}")


def whereabouts(rank: int, pid: int, stacks: int) -> str:
    """Where a silent rank is. Its signal handler writes to `stacks` without Python's lock."""
    start, text = os.fstat(stacks).st_size, ""
    with contextlib.suppress(OSError):
        if re.search(rb"^State:\s+[Tt]", Path(f"/proc/{pid}/status").read_bytes(), re.M):
            return f"Rank {rank} has been stopped by a signal or a debugger."
        os.kill(pid, signal.SIGUSR2)
        for _ in range(20):
            time.sleep(0.1)
            before, text = text, os.pread(stacks, 1 << 16, start).decode(errors="replace")
            if text and text == before:
                break
    ours = ("runner/rank.py", "runner/loop.py")
    stack = "\n".join(part for part in text.split("\n\n") if any(name in part for name in ours))
    return stack and f"The stack of rank {rank}, innermost first:\n{stack}"
