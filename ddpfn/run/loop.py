"""The loop that every rank runs, whether it is a process or a thread."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import attrs
import torch

from ddpfn.checkpoint.record import Record
from ddpfn.checkpoint.store import Store
from ddpfn.core import context
from ddpfn.core import state as states
from ddpfn.core.step import Step, check_used
from ddpfn.data.source import total_steps
from ddpfn.run import drift, plan, progress
from ddpfn.run.hooks import Hook, Hooks, is_due
from ddpfn.run.originals import Originals
from ddpfn.run.result import Result
from ddpfn.run.steps import Steps, evaluate
from ddpfn.util import dtensor, pickling, rng

_CHECK_USED_BY = 100


class Preempted(BaseException):
    """A SIGTERM came, and the checkpoint is saved."""


@attrs.frozen
class Host:
    """What the loop needs from whatever started it."""

    #: Takes a `report.Update` to the caller.
    tell: Callable[[progress.Update], object]
    #: The caller's random state, in which `with_state` calls its function.
    random: tuple[Any, ...]
    terminated: Callable[[], bool] = lambda: False
    #: Whether the clock may decide how often metrics are merged.
    timed: bool = True


def _best(record: Record) -> Any:
    return record.memory.get("with_best_state", {}).get("state")


class Loop:
    def __init__(self, step: Step, run: context.Run, host: Host) -> None:
        self._step, self._host = step, host
        self._run = run
        run.exclusive, run.replicated = step.built_in, step.get("data").replicate
        self._hooks = Hooks(
            step, functools.partial(evaluate, run, host.timed), run.world.gather_objects
        )
        self._record = Record()
        self._store: Store | None = None
        self._state: Any = None
        self._told = 0

    def run(self) -> Result | None:
        run = self._run
        try:
            with context.Scope(run=run), contextlib.ExitStack() as stack:
                self._start(stack)
                self._train()
                return self._result()
        except BaseException as error:
            if not hasattr(error, "ddpfn_rank"):
                vars(error)["ddpfn_rank"] = run.world.rank
                when = f"in step {run.world.step}" if run.world.step else "before its first step"
                kind = "virtual rank" if self._step.get("with_virtual_ranks") else "rank"
                error.add_note(f"Raised on {kind} {run.world.rank}, {when}.")
            raise

    def _start(self, stack: contextlib.ExitStack) -> None:
        step, run = self._step, self._run
        given = start = step.get("with_state")
        if callable(start):
            rng.restore(self._host.random)
            start = start()
        plan.check_state(start, step)
        run.wait_for_all()
        resumed = None
        if where := step.get("with_checkpoints"):
            self._store = Store(where, run, start, step.get("data").identity(run.group.size))
            resumed = self._store.resume(start, stack)
        if resumed is not None:
            start, self._record = resumed
            self._record.memory = states.disowned(
                states.private_copy(self._record.memory, run.device)
            )
            self._check_position()
        # A state that is about to be sharded is not worth a whole copy.
        if resumed or run.device.type != "cpu" or not (step.get("wrap_with") or run.parallelize):
            start = states.private_copy(start, run.device)
        states.map_tensors(pickling.let_go, given)
        run.wait_for_all()
        if resumed is None and (callable(given) or run.separate):
            start = drift.equalised(
                states.private_copy(start) if callable(given) else start, run.world
            )
        self._state = start
        code = [hook.fn for hook in self._hooks.all] + [step.fn] * (not step.built_in)
        self._originals = Originals(code, start)
        self._steps = Steps(step, run, self._host.timed, self._record)
        self._first = self._record.step + 1
        if self._record.stopped_by not in [hook.text for hook in self._hooks.all]:
            self._record.stopped_by = None

    def _check_position(self) -> None:
        record, source = self._record, self._step.get("data")
        begun = record.epoch + (record.batch > 0)
        if record.step > (source.steps or sys.maxsize) or begun > (source.epochs or sys.maxsize):
            raise ValueError(
                f"with_checkpoints: the newest checkpoint is at step {record.step}, which is past "
                "the end of this run. Raise epochs or steps, or use another folder."
            )

    @property
    def _over(self) -> bool:
        return self._steps.finished or self._hooks.stopped or bool(self._record.stopped_by)

    def _train(self) -> None:
        run, record, steps = self._run, self._record, self._steps
        run.group.step = run.world.step = self._first
        if self._store is not None and not self._over:
            self._store.prepare(logs=bool(self._step.get("with_logging")))
        self._tell()
        while not self._over:
            record.closing = None
            with contextlib.closing(steps.epoch(self._release)) as epoch:
                for self._state, ended in epoch:
                    self._between_steps(ended)
                    if self._over:
                        break
                    run.group.step = run.world.step = record.step + 1
        self._close()
        if self._hooks.all and (complaint := self._hooks.unheard(record, at_end=True)):
            run.warn_once(complaint) if record.step >= self._first else None
        self._tell()

    def _release(self) -> Any:
        state, self._state = self._state, None
        return state

    def _between_steps(self, ended: bool) -> None:
        record, tally, hooks, store = self._record, self._steps.tally, self._hooks, self._store
        step, world = record.step, self._run.world
        nth = step - self._first + 1
        saving = store is not None and is_due(self._step.get("with_checkpoints").every, step, ended)
        preempted = store is not None and world.any("checking for SIGTERM", self._host.terminated())
        hooked = bool(hooks.all) and (ended or hooks.due(step))
        last = self._steps.finished
        flushing = tally.full or ended or hooked or saving or preempted or last
        if flushing:
            tally.flush()
        # A step may use them only now and then, and a resumed run may be past those steps.
        if nth == _CHECK_USED_BY or (self._first == 1 and (ended or last)):
            check_used(context.Scope(self._step.settings, self._run), self._step)
        values = tally.computed() if ended else None
        if hooked:
            self._call_hooks(values)
        if values is not None:
            record.epochs.append(values | record.logged)
            record.epoch_ends.append(step)
            record.epoch, record.batch, record.partial, record.logged = record.epoch + 1, 0, {}, {}
        over = self._over
        if saving or preempted or over or drift.is_due(nth):
            drift.check(self._state, world, step)
            self._originals.check(self._state, "The step", self._run)
        if over:
            return
        if saving or preempted:
            self._save(self._state, record)
        elif store is not None and nth == 1:
            store.rehearse(self._state, record)
        if flushing:
            self._tell()
        if preempted:
            raise Preempted

    def _save(self, state: Any, record: Record, best: Any = None) -> None:
        if self._store is not None:
            drift.check(record.memory, self._run.world, record.step, "the hooks' memory")
            self._store.save(state, record, best)

    def _shared(self, values: dict[str, Any] | None) -> tuple[dict[str, Any], Any]:
        """Rank 0's scalars of the last step, and its `values`."""
        record, world = self._record, self._run.world
        mine = (record.history[-1], values) if world.rank == 0 else None
        latest, values = world.gather_objects("sending the metrics with hooks", mine)[0]
        if values is not None:
            latest = {key: value for key, value in latest.items() if key not in record.logged}
        return latest, values

    def _run_hooks(
        self, due: list[Hook], values: dict[str, Any] | None, acting: bool = True
    ) -> dict[str, Any]:
        if not self._hooks.all:
            return {}
        # A hook is the user's code, and may keep any state that it makes.
        exclusive, self._run.exclusive = self._run.exclusive, False
        latest, values = self._shared(values)
        self._state, logged = self._hooks.run(
            due, self._state, self._record, latest, values, acting
        )
        self._run.exclusive = exclusive
        if any(hook.key.startswith("with_hook") for hook in self._hooks.all):
            self._originals.check(self._state, "A hook", self._run)
            for replica in self._run.replicas.values():
                replica.forget()
        return logged

    def _call_hooks(self, epoch: dict[str, Any] | None) -> None:
        record = self._record
        due = [h for h in self._hooks.all if is_due(h.every, record.step, epoch is not None)]
        logged = self._run_hooks(due, epoch)
        if complaint := self._hooks.unheard(record, at_end=False):
            raise ValueError(complaint)
        record.logged |= logged
        self._add_to_history(logged)

    def _add_to_history(self, logged: dict[str, Any]) -> None:
        if logged and self._run.group.rank == 0:
            self._record.history[-1] |= progress.numbers(logged)
            self._record.logged_at.append(self._record.step)

    def _close(self) -> None:
        """Validate the last weights, and report an epoch that the run has ended inside.

        The checkpoint is of the run as it stood before hooks acted on that, so that a longer run
        goes on from there as if it had never stopped.
        """
        record, hooks, is_open = self._record, self._hooks.all, self._record.batch > 0
        due = [hook for hook in hooks if hook.every == "epoch" and is_open]
        measuring = [hook for hook in due if hook.measures]
        measuring += [
            hook
            for hook in hooks
            if hook.measures and isinstance(hook.every, int) and record.step % hook.every
        ]
        values = self._steps.tally.computed() if is_open and record.closing is None else {}
        unsaved = record.step >= self._first or (record.closing is None and bool(measuring))
        if record.closing is None and (is_open or measuring):
            record.closing = values | self._run_hooks(measuring, values, acting=False)
        if unsaved:
            self._save(self._state, record)
        if record.closing is None:
            return
        state = self._state = states.disowned(self._state)
        before = attrs.evolve(record, memory=states.snapshot(record.memory))
        acting = [hook for hook in due if not hook.measures]
        logged = record.closing | self._run_hooks(acting, record.closing)
        if unsaved and _best(record) is not _best(before):
            self._save(state, before, _best(record))
        self._add_to_history({k: v for k, v in logged.items() if k not in record.partial})
        if is_open:
            record.epochs.append(record.logged | logged)
            record.epoch_ends.append(record.step)
        else:
            record.epochs[-1] |= logged

    def _tell(self) -> None:
        if self._run.world.rank == 0:
            record, logging = self._record, self._step.get("with_logging")
            rows = progress.log_rows(record, self._told, logging.every) if logging else []
            self._told = len(record.history)
            latest = record.logged | (record.history[-1] if record.history else {})
            total = total_steps(self._steps.source)
            shown = progress.numbers(latest)
            self._host.tell(progress.Update(record.step, total, self._steps.rows, shown, rows))

    def _result(self) -> Result | None:
        run, record = self._run, self._record
        wanted = run.world.rank == 0 or run.separate
        best = _best(record)

        def whole(tensor: torch.Tensor) -> Any:
            tensor = dtensor.whole(tensor)
            return tensor.cpu() if wanted else None

        both = states.with_all_slots((self._state, best), run, lambda tensor: tensor)
        state, best = states.map_tensors(whole, both)
        kept = (record.epochs, record.history)
        if run.separate:
            kept = run.world.gather_objects(
                "sending the result", kept if run.world.rank == 0 else None
            )[0]
        run.world.exchange("the end of the run")
        return Result(state, dict(kept[0][-1]), *kept, best) if wanted else None
