"""Wait for ranks to start, which may take far longer than `timeout`."""

import time
import warnings
from collections.abc import Callable, Iterable

from ddpfn.comm.group import Stalled, name_ranks

WARN_AFTER, LIMIT = 60.0, 1800.0


def wait(
    is_done: Callable[[], bool], late: Callable[[], Iterable[int]], what: str, timeout: float
) -> None:
    """Poll until it `is_done`. Only a message asks which ranks are `late`."""
    began, warned = time.monotonic(), False
    patience, limit = max(WARN_AFTER, timeout / 3), max(LIMIT, timeout)
    while not is_done():
        waited = time.monotonic() - began
        if waited > limit:
            raise Stalled(f"Timed out after {limit:g} s waiting for {name_ranks(late())} {what}.")
        if waited > patience and not warned:
            warned = True
            warnings.warn(
                f"The run has waited {patience:.0f} s for {name_ranks(late())} {what}. It will "
                f"give up after {limit:g} s.",
                RuntimeWarning,
                stacklevel=1,
            )
        time.sleep(min(0.1, 0.0002 + waited / 20))
