"""Merge the ranks' metrics in bulk, a step at a time, so that the order never depends on when."""

import pickle
import time
from typing import Any

from ddpfn.checkpoint.record import Record
from ddpfn.core import context, metrics
from ddpfn.util import pickling

_SECONDS, _MOST_STEPS = 0.5, 256


class Tally:
    """Only rank 0 merges, so rows are gathered, and `then` is called, in one place."""

    def __init__(self, record: Record, run: context.Run, timed: bool) -> None:
        self._record, self._run, self._timed = record, run, timed
        self._pending: list[metrics.Metrics] = []
        self._since = time.monotonic()
        self._most = 1

    def add(self, values: metrics.Metrics, call: context.Call) -> None:
        self._pending.append(metrics.own(values, call.merged, self._run.group.rank))

    @property
    def full(self) -> bool:
        return len(self._pending) >= self._most

    def flush(self) -> None:
        """A collective. Rank 0 also says when the next is due, going by the speed of its steps."""
        pending, group, record = self._pending, self._run.group, self._record
        if not pending:
            return
        pace = (time.monotonic() - self._since) / len(pending) if self._timed else 0
        most = max(1, int(_SECONDS / max(pace, _SECONDS / _MOST_STEPS)))
        payload = pickling.dumps(pending) if group.rank else most.to_bytes(8)
        group.record("metrics", len(payload))
        first, *others = group.exchange("merging the metrics", payload)
        if group.rank == 0:
            if self._run.device.type != "cpu":  # The others' arrive on the CPU.
                pending = pickle.loads(pickling.dumps(pending))
            for by_rank in zip(pending, *map(pickle.loads, others), strict=True):
                merged = metrics.merge_ranks(by_rank, self._run.replicated)
                record.history.append(metrics.scalars(merged))
                metrics.merge_into(record.partial, merged)
        self._pending, self._most, self._since = [], int.from_bytes(first), time.monotonic()

    def computed(self) -> dict[str, Any]:
        """The values of the epoch so far, on rank 0."""
        values = {}
        for key, metric in self._record.partial.items() if self._run.group.rank == 0 else ():
            if isinstance(metric, metrics.Dormant) and (metric := metric.last_chance()) is None:
                self._run.warn_once(
                    f"Metric {key!r} is left out of this epoch: a checkpoint holds no code, and "
                    "no step since the resume has returned that metric again."
                )
            else:
                values[key] = metric.compute()
        return values
