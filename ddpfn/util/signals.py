"""SIGTERM and Ctrl-C as requests to save and leave, and words for how a process ended."""

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator

from torch.utils.data import DataLoader

#: What a shell reports for a process that SIGTERM ended, so that a scheduler sees it as such.
EXIT_CODE = 128 + signal.SIGTERM
_sparing = False


def say(text: str) -> None:
    """Not by print, which may be what a signal has interrupted."""
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="replace"))


@contextlib.contextmanager
def holding_back_ctrl_c(note: Callable[[KeyboardInterrupt], object]) -> Iterator[None]:
    """The first goes to `note`, and a second is raised. A handler of the user's is left alone."""
    usual, pid = signal.default_int_handler, os.getpid()
    on_main = threading.current_thread() is threading.main_thread()
    if not on_main or signal.getsignal(signal.SIGINT) is not usual:
        yield
        return

    def first(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)
        if os.getpid() == pid:  # Loader workers have this handler too, and must live on.
            note(KeyboardInterrupt())
            say("\nCtrl-C: the run will save when this step ends. Press it again to end at once.")

    signal.signal(signal.SIGINT, first)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


@contextlib.contextmanager
def noting_sigterm(wanted: bool) -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether the signal has come. Only the main thread can know."""
    came: list[bool] = []
    if not wanted or threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return

    def note(*_: object) -> None:
        came.append(True)
        say("SIGTERM: the run will save and exit when this step ends.")

    before = signal.signal(signal.SIGTERM, note)
    try:
        yield lambda: bool(came)
    finally:
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def sparing_loader_workers(wanted: bool) -> Iterator[None]:
    """A scheduler signals every process, and a rank needs its loaders' workers until it saves."""
    global _sparing
    _sparing = wanted
    try:
        yield
    finally:
        _sparing = False


def spares_workers() -> bool:
    return _sparing


def outlive_sigterm() -> None:
    """Let SIGTERM end this process only if its parent sent it, as a DataLoader does to close."""

    def wait_for_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    if not hasattr(signal, "sigwaitinfo"):  # Other systems do not say who sent a signal.
        return
    if signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]):
        threading.Thread(target=wait_for_parent, daemon=True).start()


def _after_fork() -> None:
    """This reaches the workers of the user's own loaders too, before they run any code."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if _sparing and DataLoader.__module__ in modules:
        outlive_sigterm()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def fate(code: int) -> str:
    """The end of a sentence about a process that has this exit code."""
    if code >= 0:
        return f"died: it exited with code {code} before the run ended."
    name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
    hint = " The kernel sends that when memory runs out." * (name == "SIGKILL")
    return f"died: it was killed by {name} (signal {-code}).{hint}"
