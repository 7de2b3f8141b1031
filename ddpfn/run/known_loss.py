"""The loss of a few rows, by which a checkpoint knows its loss function and its model's settings.

Code cannot be compared, since a mended script differs in ways that do not matter. What it computes
from the saved weights can.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from ddpfn.checks.fitting import Tolerance
from ddpfn.core.context import Context, Run
from ddpfn.core.rows import to_device
from ddpfn.data.source import Source
from ddpfn.run import trials
from ddpfn.state import walks
from ddpfn.state.replica import Replica
from ddpfn.step import Step
from ddpfn.util import rng, tree
from ddpfn.util.still import Still

#: A checksum of the rows, their loss, and the part of it that may be rounding. At the end of a run,
#: `fresh` is their loss without what the run has changed outside its state.
Measure = dict[str, Any]


class KnownLoss:
    def __init__(self, step: Step, source: Source, run: Run) -> None:
        self._step, self._source, self._run = step, source, run
        self._rows: tuple[Any, int] | None = None

    def measure(self, state: Any, finished: bool) -> Measure | None:
        """On rank 0, where it can be had."""
        step, run = self._step, self._run
        if run.world.rank or not step.settings.audit or not walks.states_in(state):
            return None
        # Nothing that goes wrong here may keep a checkpoint from being saved.
        with contextlib.suppress(Exception, SystemExit), rng.preserved():
            if walks.is_sharded(state):
                return None
            self._rows = self._rows or self._source.few_rows(Context(step.settings, run), finished)
            if self._rows is None:
                return None
            (batch, rows), still = self._rows, Still(alone=True)
            on_device = to_device(batch, run.device)
            [loss] = trials.computed(
                step, state, on_device, rows, run.device, trials.Until.LOSS, _evaluating, still
            )
            if loss.isfinite().all():
                rounding = Tolerance.of(still.dtypes, run.device).value
                return {"rows": tree.mark(batch), "loss": float(loss[0]), "rounding": rounding}
        return None

    def difference(self, saved: Measure | None, state: Any, finished: bool) -> str | None:
        """Words for how the loss differs from a checkpoint's, if it does. A collective."""
        now = self.measure(state, finished) if saved else None
        if saved and finished:  # No step is left that could miss such a change.
            saved = saved | {"loss": saved.get("fresh", saved["loss"])}
        text = None
        if saved and now and now["rows"] == saved["rows"] and _differ(saved, now):
            again = self.measure(state, finished)  # A loss may have noise of its own.
            if again and not _differ(now, again):
                text = (
                    f"on the same rows and weights its loss was {saved['loss']:.6g}, and is now "
                    f"{now['loss']:.6g}, so the loss function or a setting of the model has changed"
                )
        self._run.wait_for_all()
        return self._run.world.gather_objects("comparing the loss", text)[0]


def _differ(first: Measure, second: Measure) -> bool:
    size = max(abs(first["loss"]) + abs(second["loss"]), 0.01)
    return abs(first["loss"] - second["loss"]) > max(first["rounding"], second["rounding"]) * size


@contextlib.contextmanager
def _evaluating(replica: Replica) -> Iterator[None]:
    replica.model.eval()
    yield
