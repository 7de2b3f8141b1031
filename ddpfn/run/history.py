"""A run's metrics: merged over the ranks in bulk, and kept by step and by epoch."""

import bisect
import itertools
import pickle
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ddpfn import metrics
from ddpfn.checkpoint.record import Values
from ddpfn.comm.group import for_rank_0
from ddpfn.core.context import Run
from ddpfn.core.settings import Settings
from ddpfn.util import pickling

_MOST_STEPS = 256
#: The seconds between merges. Metrics that nothing shows may wait longer, if a step's are small.
_SECONDS, _UNSHOWN_SECONDS, _SMALL = 0.5, 10.0, 4096
#: Rank 0 reads every rank's metrics while the others wait, so more ranks merge less often.
_SECONDS_A_RANK = 1 / 64


def numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that are single numbers, as Python's own."""
    plain = {k: v.item() if getattr(v, "shape", None) == () else v for k, v in values.items()}
    return {k: v for k, v in plain.items() if isinstance(v, int | float | np.number)}


def _pickled(steps: list[metrics.Metrics], errors: list[Exception]) -> bytes:
    """With None in place of each metric that cannot be pickled."""
    try:
        return pickling.dumps(steps)
    except Exception as error:
        sound = [{k: m if pickling.pickles(m) else None for k, m in one.items()} for one in steps]
        bad = next((key for one in sound for key, metric in one.items() if metric is None), None)
        error.add_note(f"Metric {bad!r} must be pickled, in order to be merged with other ranks'.")
        errors.append(error)
        return pickling.dumps(sound)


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
        #: What the last step's row lacks. A hook still gets it, so that it can read the loss.
        self._left_out: dict[str, Any] = {}
        self._pending: list[metrics.Metrics] = []
        self._since = time.monotonic()
        self._most = 1
        self._resumed_at = len(values.history)
        #: By step, what hooks have logged that is no number, until the sinks are given it.
        self._media: dict[int, dict[str, Any]] | None = {} if settings.logging else None

    def add(self, mine: metrics.Metrics) -> None:
        self._pending.append(mine)

    @property
    def full(self) -> bool:
        return len(self._pending) >= (self._most if self._outputs is None else 1)

    def flush(self, raising: bool = True) -> None:
        """A collective. Rank 0 also says when the next is due, going by the speed of its steps.

        A metric that cannot be sent or merged is an error, but only once all else is merged.
        """
        pending, group, errors = self._pending, self._run.group, list[Exception]()
        if not pending:
            return
        pace = (time.monotonic() - self._since) / len(pending) if self._timed else 0
        most = max(1, int(self._seconds / max(pace, self._seconds / _MOST_STEPS)))
        mine = pending
        payload = _pickled(mine, errors) if group.rank else most.to_bytes(8)
        group.record("metrics", len(payload))
        first, *others = group.exchange("merging the metrics", payload, for_rank_0)
        if group.rank == 0:
            small = others and max(map(len, others)) < _SMALL * len(pending)
            seconds = _UNSHOWN_SECONDS if small and not self._shown else _SECONDS
            self._seconds = max(seconds, group.size * _SECONDS_A_RANK * self._timed)
            if self._run.device.type != "cpu":  # The other ranks' tensors arrive on the CPU.
                mine = pickle.loads(_pickled(mine, errors))
            self._merge([mine, *map(pickle.loads, others)], errors)
        self._pending, self._most, self._since = [], int.from_bytes(first), time.monotonic()
        if errors and raising:
            raise errors[0]

    def _merge(self, by_rank: list[list[metrics.Metrics]], errors: list[Exception]) -> None:
        values = self.values
        for step in zip(*by_rank, strict=True):
            merged: metrics.Metrics = {}
            values.history.append({})
            for key in dict.fromkeys(itertools.chain(*step)):
                try:
                    merged |= self._merge_one(key, step)
                except Exception as error:
                    errors.append(error)
                    self._lose(key)
            self._leave_out_if_skipped(values.history[-1])
            if self._outputs is not None and merged:
                self._outputs.append(merged)
                self.had_outputs = True

    def _leave_out_if_skipped(self, row: dict[str, Any]) -> None:
        """A step that `with_skip_nonfinite` has skipped has no loss, rather than one of NaN."""
        is_skipped = type(self.values.partial.get("skipped")) is metrics.Sum and row.get("skipped")
        self._left_out = {
            key: row.pop(key) for key, value in list(row.items()) if is_skipped and value != value
        }

    def _merge_one(self, key: Any, by_rank: Sequence[metrics.Metrics]) -> dict[str, Any]:
        """Add one metric of one step, or return its rows if they are outputs."""
        parts = [{key: one[key]} if key in one else {} for one in by_rank]
        if any(part.get(key, True) is None for part in parts):  # Its rank raises the error.
            self._lose(key)
            return {}
        merged = metrics.merge_ranks(enumerate(parts), self._replicated)
        rows = isinstance(metric := merged[key], metrics.Gather) and metric.then is None
        if rows and self._outputs is not None:
            return {key: metric.compute()}
        self.values.history[-1] |= metrics.scalars(merged)
        metrics.merge_into(self.values.partial, merged)
        return {}

    def _lose(self, key: Any) -> None:
        self.values.partial.pop(key, None)
        if key not in self.values.lost:
            self.values.lost.append(key)

    def take_outputs(self) -> list[dict[str, Any]]:
        taken, self._outputs = self._outputs or [], None if self._outputs is None else []
        return taken

    @property
    def lacks_code(self) -> bool:
        """Whether a checkpoint has supplied a metric that no step has returned since."""
        dormant = (one for one in self.values.partial.values() if type(one) is metrics.Dormant)
        return any(one.without_code() is None for one in dormant)

    def wake(self, live: metrics.Metrics) -> None:
        for key, metric in self.values.partial.items():
            if type(metric) is metrics.Dormant and metric.kind == type(live.get(key)).__name__:
                self.values.partial[key] = metric.woken(live[key])

    def computed(self) -> dict[str, Any]:
        """The values of the epoch so far, on rank 0."""
        values = {}
        for key, metric in self.values.partial.items() if self._run.group.rank == 0 else ():
            if key in self.values.lost:
                self._run.warn_once(
                    f"Metric {key!r} is left out of this epoch: before the resume, one of its "
                    "steps could not be merged."
                )
            elif isinstance(metric, metrics.Dormant) and (metric := metric.without_code()) is None:
                self._run.warn_once(
                    f"Metric {key!r} is left out of this epoch: a checkpoint holds no code, and "
                    "no step since the resume has returned that metric again."
                )
            else:
                values[key] = metric.compute()
        return values

    def for_hooks(self, epoch: dict[str, Any] | None) -> tuple[dict[str, Any], Any]:
        """Rank 0's scalars of the last step, and its values of `epoch`. A collective."""
        is_first = self._run.world.rank == 0
        mine = (self._left_out | self.values.history[-1], epoch) if is_first else None
        latest, epoch = self._run.world.gather_objects("sending the metrics to hooks", mine)[0]
        stale = self.values.logged if epoch is not None else ()
        return {key: value for key, value in latest.items() if key not in stale}, epoch

    def log(self, logged: dict[str, Any], step: int) -> None:
        self.values.logged.update(logged)
        if logged and self._run.group.rank == 0:
            self.values.history[-1] |= numbers(logged)
            self.values.logged_at.append(step)
            if self._media is not None and self._run.world.rank == 0:
                media = {key: logged[key] for key in logged if key not in self.values.history[-1]}
                self._media.setdefault(step, {}).update(media)

    def first_row(self) -> list[dict[str, Any]]:
        """The log row of the validations that came before the first step, if there were any."""
        initial = self.values.initial
        return [{"step": 0, "epoch": 0} | initial | numbers(initial)] if initial else []

    def end_epoch(self, computed: dict[str, Any], step: int) -> None:
        values = self.values
        values.epochs.append(computed | values.logged)
        values.epoch_ends.append(step)
        values.partial.clear()
        values.logged.clear()
        values.lost.clear()

    def close(self, last: dict[str, Any], step: int, epoch_is_open: bool) -> None:
        """Add the values that were measured only because the run has ended."""
        self.log({k: v for k, v in last.items() if k not in self.values.partial}, step)
        if epoch_is_open:
            self.end_epoch(last, step)
        else:
            self.values.epochs[-1] |= last

    def rows(self, after: int, last: int, every: int) -> list[dict[str, Any]]:
        """A log row for each of those steps that is due, ended an epoch, or has a hook's values."""
        values, rows = self.values, []
        for step, numeric in enumerate(values.history[after:last], after + 1):
            named = numeric | (self._media or {}).pop(step, {})
            epoch = bisect.bisect_left(values.epoch_ends, step)
            ended = values.epoch_ends[epoch : epoch + 1] == [step]
            at = bisect.bisect_left(values.logged_at, step)
            if ended or step % every == 0 or values.logged_at[at : at + 1] == [step]:
                whole = numbers(values.epochs[epoch]) if ended else {}
                row = {"step": step, "epoch": epoch}
                row |= {f"epoch_{k}": v for k, v in metrics.by_text(whole, "with_logging").items()}
                # A checkpoint may have the name that ended its run, and that has been changed.
                if step > self._resumed_at and (taken := row.keys() & named.keys()):
                    raise ValueError(
                        f"with_logging: {min(taken)!r} is a column of its own. Rename that metric."
                    )
                rows.append({"step": step, "epoch": epoch} | named | row)
        return rows
