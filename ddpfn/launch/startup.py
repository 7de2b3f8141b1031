"""Wait for ranks to start, which may take far longer than `timeout`."""

import itertools
import time
import warnings
from collections.abc import Callable, Iterator

from ddpfn.comm.group import Stalled, name_ranks

WARN_AFTER, LIMIT = 60.0, 1800.0


def wait(late: Callable[[], Iterator[int]], what: str, timeout: float) -> None:
    """Poll until no rank is `late`. Only a message asks for more than the first of them."""
    began, warned = time.monotonic(), False
    patience, limit = max(WARN_AFTER, timeout / 3), max(LIMIT, timeout)
    while (first := next(rest := late(), None)) is not None:
        waited, ranks = time.monotonic() - began, itertools.chain([first], rest)
        if waited > limit:
            raise Stalled(f"Timed out after {limit:g} s waiting for {name_ranks(ranks)} {what}.")
        if waited > patience and not warned:
            warned = True
            warnings.warn(
                f"The run has waited {patience:.0f} s for {name_ranks(ranks)} {what}. It will "
                f"give up after {limit:g} s.",
                RuntimeWarning,
                stacklevel=1,
            )
        time.sleep(min(0.1, 0.0002 + waited / 20))
