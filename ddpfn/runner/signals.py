"""SIGTERM as a request to save and leave."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

#: What a shell reports for a process that SIGTERM ended, so that a scheduler sees it as such.
EXIT_CODE = 128 + signal.SIGTERM


@contextlib.contextmanager
def noting_sigterm(wanted: bool) -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether the signal has come. Only the main thread can know."""
    came: list[bool] = []
    if not wanted or threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return

    def note(*_: object) -> None:
        came.append(True)
        # Not print, which may be what the signal has interrupted.
        with contextlib.suppress(OSError):
            os.write(2, b"SIGTERM: the run will save and exit when this step ends.\n")

    before = signal.signal(signal.SIGTERM, note)
    try:
        yield lambda: bool(came)
    finally:
        signal.signal(signal.SIGTERM, before)
