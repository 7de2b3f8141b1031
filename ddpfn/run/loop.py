"""The loop that every rank runs, whether it is a process or a thread.

However a run ends, it keeps its last whole step: in a checkpoint, and in the error's `result`. If
that step's hooks have not all run, they are owed, and a resume begins by running them.
"""

import contextlib
import functools
import sys
from typing import Any

import attrs

from ddpfn.checkpoint.codec import Unsavable
from ddpfn.checkpoint.record import Owed, Record
from ddpfn.comm.group import PeerFailed
from ddpfn.core.context import Call, Context, Run
from ddpfn.core.hook import BEST, Hook, is_due
from ddpfn.data.source import total_steps
from ddpfn.launch.process import Preempted
from ddpfn.run import drift, endings, entries, preflight, result
from ddpfn.run.endings import Outcome
from ddpfn.run.fresh_copy import FreshCopy
from ddpfn.run.held import Held
from ddpfn.run.history import numbers
from ddpfn.run.hooks import Hooks
from ddpfn.run.originals import Originals
from ddpfn.run.progress import Progress
from ddpfn.run.start import Host, Start, start
from ddpfn.run.steps import Steps, evaluate, live_metrics
from ddpfn.state import walks
from ddpfn.step import Step
from ddpfn.util import dtensor, frames, schedule, tree

# A step may call `grad` only now and then, so an idle transform is refused only by this step.
_CHECK_USAGE_AT = 100


@frames.entry
def train(step: Step, run: Run, host: Host) -> Outcome:
    """One rank's whole run."""
    outside_steps = Context(run=run, call=Call(replicated=preflight.data_of(step, "run").replicate))
    try:
        with outside_steps, contextlib.ExitStack() as stack:
            return _Loop(step, run, host, start(step, run, host, stack)).run()
    except BaseException as error:
        endings.add_notes(error, run, host)
        raise


class _Loop:
    """`Held` has the state. `Steps`, `History` and `Hooks` each own one part of the record."""

    def __init__(self, step: Step, run: Run, host: Host, begun: Start) -> None:
        state, start, store, reusable, code, self._companions, self._known_loss = begun
        self._step, self._run, self._host, self._store = step, run, host, store
        self._settings, self._start, self._reusable = step.settings, start, reusable
        in_place = step.is_built_in or step.settings.donation
        self._held = Held(state, run, in_place, store is not None, self._companions)
        self._steps = Steps(step, run, start, self._held, host.timed, shown=host.tell is not None)
        self._fresh_copy = FreshCopy(step, code, self._steps.source, run, self._companions)
        self._steps.before_step = self._fresh_copy.check
        self._history = self._steps.history
        self._hooks = Hooks(step, run, start, functools.partial(evaluate, run, host.timed))
        self._originals = Originals(code, state, step.is_built_in)
        #: What was measured only because the run has ended: an open epoch, or a last validation.
        self._closing = start.closing
        self._first, self._told = start.position.step + 1, 0
        #: The step of the newest checkpoint, and what is owed there.
        self._saved = start.position.step, start.owed
        self._is_closed = False
        self._tells = run.world.rank == 0 and host.tell is not None
        self._stopping = endings.Stopping(
            run, host, self._held, store.has_failed if store else bool
        )

    def run(self) -> Outcome:
        run, host, stopping, problem = self._run, self._host, self._stopping, None
        self._number_the_step()
        self._prepare()
        try:
            self._train()
            self._wrap_up()
        except endings.ERRORS as error:
            has_work = self._steps.position.step > 0 or isinstance(error, PeerFailed)
            if not (has_work and stopping.holds_back(error)):
                raise
            problem = self._keep()
            self._wrap_up()
        states = self._held.state, self._hooks.best_state
        made = result.gathered(states, self._history.values, run, host.shelf, self._reusable)
        if made is not None and host.sends_result and not run.separate:
            made = result.with_sendable_states(made, stopping.fail)
        newest = self._store and self._store.newest
        saved = f"A rerun resumes from {newest}. " if newest else ""
        saved = f"Saving failed too: {problem}\n" if problem else saved
        has_copies = host.fresh and run.world.rank == 0
        handed_back = self._companions.to_hand_back() if has_copies else {}
        return Outcome(made, stopping.cause, saved, handed_back)

    def _prepare(self) -> None:
        if self._store is None:
            return
        idle = self._over and self._steps.owed is None and not self._owes_a_validation
        self._store.prepare(will_save=not idle)
        if idle and self._run.world.rank == 0:
            print(
                f"with_checkpoints: {self._store.newest} is the end of this run, so there is "
                "nothing to do but return its result. To train anew, use another folder.",
                file=sys.stderr,
            )

    def _train(self) -> None:
        steps, stopping = self._steps, self._stopping
        if steps.position.step == 0:
            self._history.values.initial.update(self._hooks.at_start(self._held))
        self._tell()
        steps.timer.begin_step()
        if steps.owed is Owed.HOOKS:
            self._after_step(ended=steps.position.batch == 0)
        while steps.owed or not (self._over or stopping.cause):
            self._closing = None
            with contextlib.closing(steps.epoch()) as epoch:
                for ended in epoch:
                    self._after_step(ended)
                    if self._over or stopping.cause:
                        break
        if self._over:
            self._close()
        elif stopping.cause == endings.SIGTERM:
            raise Preempted

    @property
    def _over(self) -> bool:
        return self._steps.finished or self._hooks.stopped

    def _after_step(self, ended: bool) -> None:
        history, steps, where = self._history, self._steps, self._settings.checkpoints
        step = steps.position.step
        saving = where is not None and is_due(where.every, step, ended)
        due = [hook for hook in self._hooks.all if is_due(hook.every, step, ended)]
        is_eventful = bool(ended or due or saving or steps.finished)
        if flushing := history.full or is_eventful:
            history.flush()
        if self._tells:
            steps.timer.end_step(step, is_logged=self._settings.logging is not None)
        # A resumed run may be past the only steps that use a transform.
        if self._steps_here == _CHECK_USAGE_AT or (self._first == 1 and (ended or steps.finished)):
            steps.usage.check()
        if saving and due and self._steps_here and walks.is_sharded(self._held.state):
            # If a hook fails on one rank, the others will wait for its shard, and cannot save.
            drift.check(self._held.state, self._run.world, step)
            self._save(self._held.state, self._record_to_save())
        # Under a mesh ranks flush at different steps, so they meet at all of them.
        meeting = is_eventful or self._run.mesh is not None
        meeting = meeting or self._stopping.needs_to_meet(where is not None or flushing)
        self._finish_step(due, ended, meeting)
        if stopping := self._stopping.cause is not None:
            history.flush()
        if meeting and self._store is not None:
            self._store.check()
        self._check_and_save(saving or (stopping and where is not None), is_routine=not stopping)
        if not self._over:
            if flushing or stopping:
                self._tell()
            self._number_the_step()
        steps.timer.begin_step()

    def _finish_step(self, due: list[Hook], ended: bool, meeting: bool) -> None:
        """Call the hooks. What they do counts only once all ranks have come through them."""
        history, step = self._history, self._steps.position.step
        computed = self._computed() if ended else None
        state, logged = self._held.state, dict[str, Any]()
        if due or (ended and self._hooks.all):
            state, logged = self._call_hooks(due, computed)
            if complaint := self._hooks.unheard(at_end=False):
                raise ValueError(complaint)
        if meeting:
            self._stopping.meet()
        self._held.put(state)
        history.log(logged, step)
        if computed is not None:
            history.end_epoch(computed, step)
        self._steps.owed = None
        self._stopping.end_step()

    def _check_and_save(self, saving: bool, is_routine: bool) -> None:
        state, first = self._held.state, self._steps_here == 1
        if saving or self._over or schedule.is_due(self._steps_here):
            drift.check(state, self._run.world, self._steps.position.step)
            self._companions.check(self._run.world, self._steps.position.step, self._settings)
            self._originals.check(state, "The step")
        if first:
            tree.map_by_path(dtensor.try_to_gather, walks.opened(state), "state")
        if self._over:  # `_close` saves it.
            return
        if saving:
            self._save(state, self._record_to_save(), is_routine=is_routine)
        elif first and self._store is not None:
            self._store.contents.rehearse(state, self._record())

    @property
    def _steps_here(self) -> int:
        """Those since the start or the resume."""
        return self._steps.position.step - self._first + 1

    def _number_the_step(self) -> None:
        steps, run = self._steps, self._run
        run.group.step = run.world.step = steps.position.step + (steps.owed is None)

    def _computed(self) -> dict[str, Any]:
        """The epoch's values. A checkpoint holds no code, so a step must first supply that."""
        if not self._steps_here and self._history.lacks_code:
            self._history.wake(live_metrics(self._step, self._run, self._held.state))
        return self._history.computed()

    def _call_hooks(
        self, due: list[Hook], epoch: dict[str, Any] | None, acting: bool = True
    ) -> tuple[Any, dict[str, Any]]:
        """The state that they leave, which is not yet the run's, and what they logged."""
        hooks, held = self._hooks, self._held
        if not hooks.all:
            return held.state, {}
        latest, epoch = self._history.for_hooks(epoch)
        state, logged = hooks.call(due, held, self._steps.position, latest, epoch, acting)
        if any(hook.users_fn for hook in hooks.all):
            self._originals.check(state, "A hook")
        return state, logged

    def _record(self) -> Record:
        hooks, steps = self._hooks, self._steps
        return Record(
            position=steps.position,
            values=self._history.values,
            memory=hooks.memory,
            stopped_by=None if steps.owed else hooks.stopped_by,
            closing=self._closing,
            bookmarks=steps.bookmarks,
            owed=steps.owed,
            rows=steps.sampled_rows,
            always_a_table=self._start.always_a_table,
            slice_limits=dict(self._run.slice_limits),
        )

    def _record_to_save(self) -> Record:
        """With what takes time to find out, and that only rank 0 writes."""
        if self._store is None or self._run.world.rank:
            return self._record()
        state, measure = self._held.state, self._known_loss.measure
        if (loss := measure(state, self._over)) and self._over and self._fresh_copy.has_changes:
            with self._fresh_copy.as_at_the_start():
                loss["fresh"] = (measure(state, True) or loss)["loss"]
        return attrs.evolve(self._record(), loss=loss, captured=self._companions.changes())

    def _save(self, state: Any, record: Record, best: Any = None, is_routine: bool = False) -> None:
        if self._store is not None:
            drift.check(record.memory, self._run.world, record.position.step, "the hooks' memory")
            self._store.save(state, record, best, is_routine)
        self._saved = record.position.step, record.owed

    @property
    def _owes_a_validation(self) -> bool:
        """Whether the last weights are yet to be measured, once the run is over."""
        at = self._steps.position
        return self._closing is None and bool(self._hooks.owed_at_the_end(at.step, at.batch > 0)[0])

    def _close(self) -> None:
        """Validate the last weights, and report an epoch that the run has ended inside.

        The checkpoint is of the run as it stood before hooks acted on those values, so that a
        longer run goes on from there as if it had never stopped.
        """
        step, is_open = self._steps.position.step, self._steps.position.batch > 0
        measuring, acting = self._hooks.owed_at_the_end(step, is_open)
        unsaved = self._saved != (step, None) or self._owes_a_validation
        if self._closing is None and (is_open or measuring):
            computed = self._computed()
            self._closing = computed | self._call_hooks(measuring, computed, acting=False)[1]
        if unsaved:
            self._save(self._held.state, self._record_to_save())
        elif self._store is not None:
            self._store.finish()
        if self._closing is not None:
            state, best = walks.exposed(self._held.state), self._hooks.best_state
            may_save_again = any(hook.key == BEST for hook in self._hooks.all)
            before = self._record_to_save() if may_save_again else self._record()
            captured = entries.copied(before.captured, to_host=True)
            before = attrs.evolve(before, memory=walks.snapshot(before.memory), captured=captured)
            last_state, logged = self._call_hooks(acting, self._closing)
            if self._hooks.best_state is not best and (unsaved or not self._start.has_last_best):
                self._save(state, before, self._hooks.best_state)
            self._held.put(last_state)
            self._history.close(self._closing | logged, step, is_open)
        self._is_closed = True
        if self._steps_here and (complaint := self._hooks.unheard(at_end=True)):
            self._run.warn_once(complaint)
        if self._settings.outputs and not self._history.had_outputs:
            self._run.warn_once(
                "with_outputs: there were none. Return them as a ddpfn.Gather(rows)."
            )

    def _tell(self) -> None:
        if not self._tells or self._host.tell is None:
            return
        values, logging, steps = self._history.values, self._settings.logging, self._steps
        last_is_open = steps.owed is not None or (self._over and not self._is_closed)
        told, self._told = self._told, len(values.history) - last_is_open
        latest = numbers(values.logged | (values.history[-1] if values.history else {}))
        total, outputs = total_steps(steps.source), self._history.take_outputs()
        try:
            rows = self._history.rows(told, self._told, logging.every) if logging else []
            # A metric of the user's that has the name of a timing takes its column.
            rows = [row | steps.timer.to_log(row["step"]) | row for row in rows]
            if logging and steps.position.step == 0:
                rows = self._history.first_row()
            step, remarks = steps.position.step, self._run.remarks[:]
            self._run.remarks.clear()
            timing = steps.timer.to_show()
            self._host.tell(Progress(step, total, timing, latest, rows, outputs, remarks))
        except (Exception, SystemExit) as error:  # All ranks stop after the next step.
            self._stopping.fail(error)

    def _keep(self) -> Exception | None:
        """After an error on some rank, save the last whole step, or return why that failed."""
        run, steps, held = self._run, self._steps, self._held
        # Inside a step they may be in a gradient sum, and with shards in any forward.
        may_be_stuck = steps.owed is None or walks.is_sharded(held.state)
        self._stopping.go_back_together(steps.position.step, may_be_stuck)
        if run.world.any("the next batch", steps.owed is Owed.BATCH):
            steps.forget_the_next_batch()
        self._history.flush(raising=False)
        drift.check(held.state, run.world, steps.position.step)
        if (store := self._store) is None:
            return None
        with contextlib.suppress(OSError):
            store.finish()
        step = steps.position.step
        try:
            # A save that was written in the background may have failed since it was noted.
            if not store.has(step) or self._saved != (step, steps.owed):
                self._save(held.state, self._record_to_save())
        except (OSError, Unsavable) as error:  # All ranks have these together.
            return error
        return None

    def _wrap_up(self) -> None:
        """The last things that can fail on one rank, and then a last meeting."""
        self._tell()
        if self._host.sends_result and self._run.world.rank == 0:
            epochs = self._history.values.epochs
            epochs[:] = result.sendable(epochs, "result.epochs", self._stopping.fail)
        self._stopping.meet()
