"""The loop that every rank runs, whether it is a process or a thread.

However a run ends, it keeps its last whole step: in a checkpoint, and in the error's `result`. If
that step's hooks have not all run, they are owed, and a resume begins by running them.
"""

import contextlib
import functools
import sys
import time
from typing import Any

import attrs

from ddpfn.checkpoint.codec import Unsavable
from ddpfn.checkpoint.record import Owed, Record
from ddpfn.checkpoint.store import Store
from ddpfn.comm.group import PeerFailed, PeerLost
from ddpfn.core import walks
from ddpfn.core.context import Call, Context, Run
from ddpfn.core.hook import Hook, is_due
from ddpfn.core.source import total_steps
from ddpfn.core.step import Step
from ddpfn.launch.process import Preempted
from ddpfn.run import drift, endings, plan, result
from ddpfn.run.best_weights import BestWeights
from ddpfn.run.endings import Outcome
from ddpfn.run.held import Held
from ddpfn.run.history import numbers
from ddpfn.run.hooks import Hooks
from ddpfn.run.originals import Originals
from ddpfn.run.progress import Progress
from ddpfn.run.start import Host, start
from ddpfn.run.steps import Steps, evaluate, live_metrics
from ddpfn.util import dtensor, frames, tree
from ddpfn.util.exceptions import summary

# A step may call `grad` only now and then, so an idle transform is refused only by this step.
_CHECK_USAGE_AT = 100
#: The seconds that a rank with an error waits for the others, beyond twice the last step's time.
_PATIENCE_TO_SAVE, _PATIENCE = 30.0, 3.0


@frames.entry
def train(step: Step, run: Run, host: Host) -> Outcome:
    """One rank's whole run."""
    outside_steps = Context(run=run, call=Call(replicated=plan.data_of(step, "run").replicate))
    try:
        with outside_steps, contextlib.ExitStack() as stack:
            return _Loop(step, run, host, *start(step, run, host, stack)).run()
    except BaseException as error:
        _locate(error, step, run)
        raise


def _locate(error: BaseException, step: Step, run: Run) -> None:
    if not hasattr(error, "ddpfn_rank"):
        vars(error)["ddpfn_rank"] = run.world.rank
        when = f"in step {run.world.step}" if run.world.step else "before its first step"
        kind = "virtual rank" if step.settings.virtual else "rank"
        error.add_note(f"Raised on {kind} {run.world.rank}, {when}.")


class _Loop:
    """`Held` has the state. `Steps`, `History` and `Hooks` each own one part of the record."""

    def __init__(
        self,
        step: Step,
        run: Run,
        host: Host,
        state: Any,
        start: Record,
        store: Store | None,
        reusable: result.Reusable,
    ) -> None:
        self._step, self._run, self._host, self._store = step, run, host, store
        self._settings, self._start, self._reusable = step.settings, start, reusable
        in_place = step.sealed or step.settings.donation
        self._held = Held(state, run, in_place, saves=store is not None)
        self._steps = Steps(step, run, start, self._held, host.timed, shown=host.tell is not None)
        self._history = self._steps.history
        self._hooks = Hooks(step, run, start, functools.partial(evaluate, run, host.timed))
        code = [hook.users_fn for hook in self._hooks.all] + [None if step.sealed else step.fn]
        self._originals = Originals(code, state)
        #: As `Record.closing`.
        self._closing = start.closing
        self._first, self._told = start.position.step + 1, 0
        #: The step of the newest checkpoint, and what is owed there.
        self._saved = start.position.step, start.owed
        #: Words for this rank's own error, and for why all ranks have agreed to stop.
        self._failure = self._cause = ""
        self._step_began, self._step_seconds = time.monotonic(), 0.0

    def run(self) -> Outcome:
        run, host, problem = self._run, self._host, None
        try:
            self._train()
            self._wrap_up()
        except endings.ERRORS as error:
            if not self._begins_to_keep(error):
                raise
            problem = self._keep()
            self._wrap_up()
        states = self._held.state, self._hooks.best_state
        made = result.gathered(states, self._history.values, run, host.shelf, self._reusable)
        if made is not None and host.sends_result and not run.separate:
            made = result.with_sendable_states(made, self._fail)
        newest = self._store and self._store.newest
        saved = f"A rerun resumes from {newest}. " if newest else ""
        return Outcome(made, self._cause, f"Saving failed too: {problem}\n" if problem else saved)

    def _train(self) -> None:
        run, steps, store = self._run, self._steps, self._store
        self._number_the_step()
        idle = self._over and steps.owed is None
        if store is not None:
            store.prepare(will_save=not idle)
        if store is not None and idle and run.world.rank == 0:
            print(
                f"with_checkpoints: {store.newest} is the end of this run, so there is nothing to "
                "do but return its result. To train anew, use another folder.",
                file=sys.stderr,
            )
        self._tell()
        if steps.owed is Owed.HOOKS:
            self._after_step(ended=steps.position.batch == 0)
        while steps.owed or not (self._over or self._cause):
            self._closing = None
            with contextlib.closing(steps.epoch()) as epoch:
                for ended in epoch:
                    self._after_step(ended)
                    if self._over or self._cause:
                        break
        if self._over:
            self._close()
            self._check_best()
            if not idle and (complaint := self._hooks.unheard(at_end=True)):
                run.warn_once(complaint)
            if self._settings.outputs and not self._history.had_outputs:
                run.warn_once("with_outputs: there were none. Return them as a ddpfn.Gather(rows).")
        elif self._cause == endings.SIGTERM:
            raise Preempted

    @property
    def _over(self) -> bool:
        return self._steps.finished or self._hooks.stopped

    def _after_step(self, ended: bool) -> None:
        history, hooks, held, run = self._history, self._hooks, self._held, self._run
        step, last, where = (
            self._steps.position.step,
            self._steps.finished,
            self._settings.checkpoints,
        )
        nth = step - self._first + 1
        saving = where is not None and is_due(where.every, step, ended)
        due = [hook for hook in hooks.all if is_due(hook.every, step, ended)]
        if flushing := history.full or ended or bool(due) or saving or last:
            history.flush()
        # A resumed run may be past the only steps that use a transform.
        if nth == _CHECK_USAGE_AT or (self._first == 1 and (ended or last)):
            self._steps.usage.check()
        if saving and due and nth and _is_sharded(held.state):
            # If a hook fails on one rank, the others will wait for its shard, and cannot save.
            drift.check(held.state, run.world, step)
            self._save(held.state, self._record())
        computed = self._computed() if ended else None
        state, logged = held.state, dict[str, Any]()
        if due or (ended and hooks.all):
            state, logged = self._call_hooks(due, computed)
            if complaint := hooks.unheard(at_end=False):
                raise ValueError(complaint)
        # No rank passes this point until all have reached it. Under a mesh, they flush apart.
        if where is not None or flushing or run.mesh is not None:
            self._cause = endings.first_request(run, self._request())
        held.put(state)
        history.log(logged, step)
        if computed is not None:
            history.end_epoch(computed, step)
        self._steps.owed = None
        now = time.monotonic()
        self._step_began, self._step_seconds = now, now - self._step_began
        if self._cause:
            saving, flushing = where is not None, True
            history.flush()
        if saving or self._over or drift.is_due(nth):
            drift.check(state, run.world, step)
            self._originals.check(state, "The step", run)
        if nth == 1:
            tree.map_by_path(dtensor.try_to_gather, walks.opened(state), "state")
        if self._over:
            return
        if saving:
            self._check_best()
            self._save(state, self._record())
        elif self._store is not None and nth == 1:
            self._store.contents.rehearse(state, self._record())
        if flushing:
            self._tell()
        self._number_the_step()

    def _number_the_step(self) -> None:
        steps, run = self._steps, self._run
        run.group.step = run.world.step = steps.position.step + (steps.owed is None)

    def _computed(self) -> dict[str, Any]:
        """The epoch's values. A checkpoint holds no code, so a step must first supply that."""
        if self._steps.position.step < self._first and self._history.lacks_code:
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
        held.before_hooks(hooks.memory)
        state, logged = hooks.call(due, held.state, self._steps.position, latest, epoch, acting)
        if any(hook.users_fn for hook in hooks.all):
            self._originals.check(state, "A hook", self._run)
        return state, logged

    def _check_best(self) -> None:
        for weights in self._run.kept.all(BestWeights):
            weights.check()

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
        )

    def _save(self, state: Any, record: Record, best: Any = None) -> None:
        if self._store is not None:
            drift.check(record.memory, self._run.world, record.position.step, "the hooks' memory")
            self._store.save(state, record, best)
        self._saved = record.position.step, record.owed

    def _close(self) -> None:
        """Validate the last weights, and report an epoch that the run has ended inside.

        The checkpoint is of the run as it stood before hooks acted on those values, so that a
        longer run goes on from there as if it had never stopped.
        """
        step, is_open = self._steps.position.step, self._steps.position.batch > 0
        measuring, acting = self._hooks.owed_at_the_end(step, is_open)
        unsaved = self._saved != (step, None) or (self._closing is None and bool(measuring))
        if self._closing is None and (is_open or measuring):
            computed = self._computed()
            self._closing = computed | self._call_hooks(measuring, computed, acting=False)[1]
        if unsaved:
            self._save(self._held.state, self._record())
        if self._closing is None:
            return
        state, best = walks.exposed(self._held.state), self._hooks.best_state
        saved = attrs.evolve(self._record(), memory=walks.snapshot(self._hooks.memory))
        last_state, logged = self._call_hooks(acting, self._closing)
        if unsaved and self._hooks.best_state is not best:
            self._save(state, saved, self._hooks.best_state)
        self._held.put(last_state)
        self._history.close(self._closing | logged, step, is_open)

    def _tell(self) -> None:
        if self._run.world.rank != 0 or self._host.tell is None:
            return
        values, logging, steps = self._history.values, self._settings.logging, self._steps
        # A row is complete only once its step's hooks have run.
        told, self._told = self._told, len(values.history) - (steps.owed is not None)
        latest = numbers(values.logged | (values.history[-1] if values.history else {}))
        total, outputs = total_steps(steps.source), self._history.take_outputs()
        try:
            rows = self._history.rows(told, self._told, logging.every) if logging else []
            self._host.tell(Progress(steps.position.step, total, steps.rows, latest, rows, outputs))
        except (Exception, SystemExit) as error:  # All ranks stop after the next step.
            self._fail(error)

    # Ending.

    def _fail(self, error: BaseException) -> None:
        if not self._failure:
            _locate(error, self._step, self._run)
            self._failure = summary(error)
            self._host.fail(error)

    def _request(self) -> str:
        terminated = endings.SIGTERM * self._host.terminated()
        return self._failure or self._host.stop_request() or terminated

    def _begins_to_keep(self, error: BaseException) -> bool:
        """Whether the ranks are to meet after this error. It then goes to the caller."""
        if isinstance(error, PeerFailed):
            return True
        # Ctrl-C ends a run at once, unless it is the first and there are checkpoints.
        at_once = isinstance(error, KeyboardInterrupt) and (not self._store or self._request())
        start, steps = self._start, self._steps
        has_new_work = (steps.position.step, steps.owed) != (start.position.step, start.owed)
        if at_once or not has_new_work or not endings.leaves_ranks_able_to_meet(error):
            return False
        if can_go_back := self._held.go_back(self._hooks.memory):
            self._fail(error)
        elif self._store is not None:
            error.add_note(_SPOILT)
        return can_go_back

    def _keep(self) -> Exception | None:
        """After an error on some rank, save the last whole step, or return why that failed."""
        run, steps, held = self._run, self._steps, self._held
        patience = _PATIENCE if self._store is None else _PATIENCE_TO_SAVE
        endings.meet(run, patience + 2 * self._step_seconds)
        mine = held.go_back(self._hooks.memory) and steps.position.step, steps.owed
        reached, owed = zip(*run.world.gather_objects("keeping the last step", mine), strict=True)
        if not all(reached) or len(set(reached)) > 1:
            raise PeerLost("Some ranks had begun the next update when another failed.")
        if Owed.BATCH in owed:
            steps.forget_the_next_batch()
        self._history.flush(raising=False)
        drift.check(held.state, run.world, steps.position.step)
        if self._store is not None and self._saved != (steps.position.step, steps.owed):
            try:
                self._save(held.state, self._record())
            except (OSError, Unsavable) as error:  # All ranks have these together.
                return error
        return None

    def _wrap_up(self) -> None:
        """The last things that can fail on one rank, and then a last meeting."""
        self._tell()
        if self._host.sends_result and self._run.world.rank == 0:
            epochs = self._history.values.epochs
            epochs[:] = result.sendable(epochs, "result.epochs", self._fail)
        cause = endings.first_request(self._run, self._request())
        self._cause = self._cause or cause


_SPOILT = (
    "The steps since the last save are not kept, because the state had been changed in place by "
    "the time of this error."
)


def _is_sharded(state: Any) -> bool:
    params = (p for one in walks.states_in(state) for p in walks.params_of(one).values())
    return any(map(dtensor.is_sharded, params))
