"""A run's metrics: merged over the ranks in bulk, and kept by step and by epoch."""

import bisect
import pickle
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from ddpfn.checkpoint.record import Values
from ddpfn.core import metrics
from ddpfn.core.context import Run
from ddpfn.core.metrics import columns
from ddpfn.core.settings import Settings
from ddpfn.util import pickling

_MOST_STEPS = 256
#: The seconds between merges. Metrics that nothing shows may wait longer, if a step's are small.
_SECONDS, _UNSHOWN_SECONDS, _SMALL = 0.5, 10.0, 4096


def numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that are single numbers, as Python's own."""
    plain = {k: v.item() if getattr(v, "shape", None) == () else v for k, v in values.items()}
    return {k: v for k, v in plain.items() if isinstance(v, int | float | np.number)}


class History:
    """Only rank 0 merges, so rows are gathered, and `then` is called, in one place.

    Steps are added in turn, so the order of a sum never depends on when that happens.
    """

    def __init__(
        self, values: Values, run: Run, settings: Settings, timed: bool, shown: bool
    ) -> None:
        """`timed`: the clock may decide how often ranks merge. `shown`: something awaits that."""
        self.values, self._run, self._timed = values, run, timed
        self._shown, self._seconds = shown, _SECONDS
        self._replicated = settings.data is not None and settings.data.replicate
        #: The gathered rows that the caller is yet to be given. None if it wants none.
        self._outputs: list[dict[str, Any]] | None = [] if settings.outputs else None
        self.had_outputs = False
        self._pending: list[metrics.Metrics] = []
        self._since = time.monotonic()
        self._most = 1

    def add(self, mine: metrics.Metrics) -> None:
        self._pending.append(mine)

    @property
    def full(self) -> bool:
        return len(self._pending) >= (self._most if self._outputs is None else 1)

    def flush(self) -> None:
        """A collective. Rank 0 also says when the next is due, going by the speed of its steps."""
        pending, group = self._pending, self._run.group
        if not pending:
            return
        pace = (time.monotonic() - self._since) / len(pending) if self._timed else 0
        most = max(1, int(self._seconds / max(pace, self._seconds / _MOST_STEPS)))
        mine = columns.packed(pending)
        payload = pickling.dumps(mine) if group.rank else most.to_bytes(8)
        group.record("metrics", len(payload))
        first, *others = group.exchange("merging the metrics", payload)
        if group.rank == 0:
            small = others and max(map(len, others)) < _SMALL * len(pending)
            self._seconds = _UNSHOWN_SECONDS if small and not self._shown else _SECONDS
            if self._run.device.type != "cpu":  # The other ranks' tensors arrive on the CPU.
                mine = pickle.loads(pickling.dumps(mine))
            self._merge([mine, *map(pickle.loads, others)])
        self._pending, self._most, self._since = [], int.from_bytes(first), time.monotonic()

    def _merge(self, by_rank: list[columns.Packed]) -> None:
        values = self.values
        if rows := columns.merged(by_rank, values.partial, self._replicated):
            return values.history.extend(rows)
        for step in zip(*map(columns.unpacked, by_rank), strict=True):
            merged = metrics.merge_ranks(step, self._replicated)
            if self._outputs is not None:
                self._set_outputs_aside(merged, self._outputs)
            values.history.append(metrics.scalars(merged))
            metrics.merge_into(values.partial, merged)

    def _set_outputs_aside(self, merged: metrics.Metrics, outputs: list[dict[str, Any]]) -> None:
        keys = [k for k, m in merged.items() if isinstance(m, metrics.Gather) and m.then is None]
        if keys:
            outputs.append({key: merged.pop(key).compute() for key in keys})
            self.had_outputs = True

    def take_outputs(self) -> list[dict[str, Any]]:
        taken, self._outputs = self._outputs or [], None if self._outputs is None else []
        return taken

    def computed(self) -> dict[str, Any]:
        """The values of the epoch so far, on rank 0."""
        values = {}
        for key, metric in self.values.partial.items() if self._run.group.rank == 0 else ():
            if isinstance(metric, metrics.Dormant) and (metric := metric.without_code()) is None:
                self._run.warn_once(
                    f"Metric {key!r} is left out of this epoch: a checkpoint holds no code, and "
                    "no step since the resume has returned that metric again."
                )
            else:
                values[key] = metric.compute()
        return values

    def for_hooks(self, epoch: dict[str, Any] | None) -> tuple[dict[str, Any], Any]:
        """Rank 0's scalars of the last step, and its values of `epoch`. A collective."""
        mine = (self.values.history[-1], epoch) if self._run.world.rank == 0 else None
        latest, epoch = self._run.world.gather_objects("sending the metrics to hooks", mine)[0]
        stale = self.values.logged if epoch is not None else ()
        return {key: value for key, value in latest.items() if key not in stale}, epoch

    def log(self, logged: dict[str, Any], step: int) -> None:
        self.values.logged.update(logged)
        if logged and self._run.group.rank == 0:
            self.values.history[-1] |= numbers(logged)
            self.values.logged_at.append(step)

    def end_epoch(self, computed: dict[str, Any], step: int) -> None:
        values = self.values
        values.epochs.append(computed | values.logged)
        values.epoch_ends.append(step)
        values.partial.clear()
        values.logged.clear()

    def close(self, last: dict[str, Any], step: int, epoch_is_open: bool) -> None:
        """Add the values that were measured only because the run has ended."""
        self.log({k: v for k, v in last.items() if k not in self.values.partial}, step)
        if epoch_is_open:
            self.end_epoch(last, step)
        else:
            self.values.epochs[-1] |= last

    def rows(self, after: int, every: int) -> list[dict[str, Any]]:
        """A log row for each step since `after` that is due, ended an epoch, or has a hook's."""
        values, rows = self.values, []
        for step, scalars in enumerate(values.history[after:], after + 1):
            epoch = bisect.bisect_left(values.epoch_ends, step)
            ended = values.epoch_ends[epoch : epoch + 1] == [step]
            at = bisect.bisect_left(values.logged_at, step)
            if ended or step % every == 0 or values.logged_at[at : at + 1] == [step]:
                whole = numbers(values.epochs[epoch]) if ended else {}
                row = {"step": step, "epoch": epoch}
                row |= {f"epoch_{k}": v for k, v in metrics.by_text(whole, "with_logging").items()}
                if taken := row.keys() & scalars.keys():
                    raise ValueError(
                        f"with_logging: {min(taken)!r} is a column of its own. Rename that metric."
                    )
                rows.append({"step": step, "epoch": epoch} | scalars | row)
        return rows
