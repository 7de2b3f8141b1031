"""Where a run's time goes, by rank 0's clock. It is shown and logged, and is in no result."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ddpfn.util import profiling


class Timing(NamedTuple):
    """One step, without the hooks and the save that follow it."""

    seconds: float
    #: The part of that which was spent waiting for a batch.
    waited: float
    rows: int
    #: With `lengths`, the part of the global batch that was padding.
    padding: float | None


def figures(timings: Iterable[Timing]) -> dict[str, float]:
    """The columns of a log row, as means over these steps."""
    if not (steps := list(timings)):
        return {}
    seconds = sum(step.seconds for step in steps)
    found = {
        "step_seconds": seconds / len(steps),
        "rows_per_second": sum(step.rows for step in steps) / (seconds or 1),
        "data_wait_seconds": sum(step.waited for step in steps) / len(steps),
    }
    padded = [step.padding for step in steps if step.padding is not None]
    return found | ({"padding_share": sum(padded) / len(padded)} if padded else {})


class Timer:
    def __init__(self) -> None:
        self._began, self._waited = time.perf_counter(), 0.0
        self._batch: tuple[int, float | None] | None = None
        #: The steps that the progress has yet to show, and by number those that no log row has had.
        self._unshown: list[Timing] = []
        self._unlogged: dict[int, Timing] = {}

    def begin_step(self) -> None:
        self._began, self._waited, self._batch = time.perf_counter(), 0.0, None

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            with profiling.named("load"):
                yield
        finally:
            self._waited += time.perf_counter() - began

    def note_batch(self, rows: int, padding: float | None) -> None:
        self._batch = rows, padding

    def end_step(self, step: int, is_logged: bool) -> None:
        """Call it after merging the metrics, which is where the host waits for a device."""
        if self._batch is not None:
            self._unshown.append(
                Timing(time.perf_counter() - self._began, self._waited, *self._batch)
            )
            if is_logged:
                self._unlogged[step] = self._unshown[-1]

    def to_show(self) -> dict[str, float]:
        steps, self._unshown = self._unshown, []
        return figures(steps)

    def to_log(self, step: int) -> dict[str, float]:
        """Of the steps since the last log row, up to this one."""
        numbers = list(itertools.takewhile(step.__ge__, self._unlogged))
        return figures(map(self._unlogged.pop, numbers))
