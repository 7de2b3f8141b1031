"""The loop that every rank runs, whether it is a process or a thread."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import attrs
from torch import Tensor

from ddpfn.checkpoint.record import Record
from ddpfn.checkpoint.store import Store
from ddpfn.comm.shelf import Shelf
from ddpfn.core import walks
from ddpfn.core.context import Call, Context, Run
from ddpfn.core.hook import BEST, Hook, is_due
from ddpfn.core.replica import Replica
from ddpfn.core.shared_update import SharedUpdate
from ddpfn.core.source import total_steps
from ddpfn.core.step import Step
from ddpfn.launch.process import Preempted
from ddpfn.run import companions, drift, frozen, placement, plan, result
from ddpfn.run.best_weights import BestWeights, loaded_anew
from ddpfn.run.history import numbers
from ddpfn.run.hooks import Hooks
from ddpfn.run.originals import Originals
from ddpfn.run.progress import Progress
from ddpfn.run.result import Result
from ddpfn.run.steps import Steps, evaluate
from ddpfn.util import frames, rng

# A step may call `grad` only now and then, so an idle transform is refused only by this step.
_CHECK_USAGE_AT = 100


@attrs.frozen
class Host:
    """What the loop needs from whatever started it."""

    #: None if nothing shows or keeps what it would be told.
    tell: Callable[[Progress], object] | None
    #: The caller's random state, in which `with_state` calls its function.
    random: tuple[Any, ...]
    terminated: Callable[[], bool] = lambda: False
    #: Whether the clock may decide how often metrics are merged.
    timed: bool = True
    #: Told of each tensor of the given state, once the run has its own copy.
    let_go: Callable[[Tensor], object] = lambda tensor: None
    #: From a size, where to put the large tensors of the result. None if no state is wanted.
    shelf: Callable[[int], Shelf | None] | None = lambda size: None


@frames.entry
def train(step: Step, run: Run, host: Host) -> Result | None:
    """One rank's whole run. Only the ranks that have a caller to give it to return the result."""
    outside_steps = Context(run=run, call=Call(replicated=plan.data_of(step, "run").replicate))
    try:
        with outside_steps, contextlib.ExitStack() as stack:
            return _Loop(step, run, host, *_start(step, run, host, stack)).run()
    except BaseException as error:
        if not hasattr(error, "ddpfn_rank"):
            vars(error)["ddpfn_rank"] = run.world.rank
            when = f"in step {run.world.step}" if run.world.step else "before its first step"
            kind = "virtual rank" if step.settings.virtual else "rank"
            error.add_note(f"Raised on {kind} {run.world.rank}, {when}.")
        raise


def _start(
    step: Step, run: Run, host: Host, stack: contextlib.ExitStack
) -> tuple[Any, Record, Store | None, result.Reusable]:
    """The state and the record to begin with, which a checkpoint may supply."""
    settings, source = step.settings, plan.data_of(step, "run")
    given = state = settings.state
    if callable(given):
        rng.restore(host.random)
        state = walks.at_rest(given())
    plan.check_state(state, step)
    run.wait_for_all()
    if callable(given) or run.separate:
        state = drift.equalised(state, run.world)
    store, resumed, record, reusable = None, None, Record(), result.reusable(given, run)
    if settings.checkpoints is not None:
        store = Store(settings.checkpoints, run, state, source.identity(run.group.size))
        resumed = store.resume(state, stack)
    changed = loaded_anew(resumed[0], state) if resumed else set()
    if resumed is not None:
        state, record = resumed
        at = record.position
        begun = at.epoch + (at.batch > 0)
        if at.step > (source.steps or sys.maxsize) or begun > (source.epochs or sys.maxsize):
            raise ValueError(
                f"with_checkpoints: the newest checkpoint is at step {at.step}, which is past "
                "the end of this run. Raise epochs or steps, or use another folder."
            )
    run.wait_for_all()
    placed, memory = placement.placed(state, record.memory, step, run)
    # A launched rank that is a whole process has its own copy-on-write view of the given state.
    own = run.group is run.group.processes and (callable(given) or not run.separate)
    state = frozen.separated(placed, state, run.group, stack, own)
    if any(hook.key == BEST for hook in settings.hooks):
        weights = run.kept.get(BestWeights, BEST, lambda: BestWeights(state, changed, run))
        if "state" in memory.get(BEST, ()):  # It may have the same base model as the last state.
            memory[BEST]["state"] = weights.separated(memory[BEST]["state"], state)
    walks.map_tensors(host.let_go, given)
    stack.enter_context(companions.following(step, run.device))
    run.wait_for_all()
    return state, attrs.evolve(record, memory=memory), store, reusable


class _Loop:
    """It owns the state. `Steps`, `History` and `Hooks` each own one part of the record."""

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
        self._settings, self._run, self._host, self._store = step.settings, run, host, store
        self._state, self._reusable = state, reusable
        self._in_place = step.sealed or step.settings.donation
        #: As `Record.closing`.
        self._closing = start.closing
        self._steps = Steps(step, run, start, host.timed, shown=host.tell is not None)
        self._history = self._steps.history
        self._hooks = Hooks(step, run, start, functools.partial(evaluate, run, host.timed))
        code = [hook.users_fn for hook in self._hooks.all] + [None if step.sealed else step.fn]
        self._originals = Originals(code, state)
        self._first, self._told = start.position.step + 1, 0

    def run(self) -> Result | None:
        run, steps = self._run, self._steps
        run.group.step = run.world.step = self._first
        if self._store is not None and not self._over:
            self._store.prepare(logs=self._settings.logging is not None)
        self._tell()
        while not self._over:
            self._closing = None
            with contextlib.closing(steps.epoch(self._state_for_a_step)) as epoch:
                for self._state, ended in epoch:
                    self._after_step(ended)
                    if self._over:
                        break
                    run.group.step = run.world.step = steps.position.step + 1
        self._close()
        self._check_best()
        if steps.position.step >= self._first and (complaint := self._hooks.unheard(at_end=True)):
            run.warn_once(complaint)
        if self._settings.outputs and not self._history.had_outputs:
            run.warn_once("with_outputs: there were none. Return them as a ddpfn.Gather(rows).")
        self._tell()
        states = self._state, self._hooks.best_state
        return result.gathered(states, self._history.values, run, self._host.shelf, self._reusable)

    @property
    def _over(self) -> bool:
        return self._steps.finished or self._hooks.stopped

    def _state_for_a_step(self) -> Any:
        if not self._in_place or all(map(walks.is_private, walks.states_in(self._state))):
            return self._take_state()
        return walks.reclaimed(self._take_state, self._let_go)

    def _let_go(self) -> None:
        for replica in self._run.kept.all(Replica):
            replica.let_go()
        for shared in self._run.kept.all(SharedUpdate):
            shared.leave()

    def _take_state(self) -> Any:
        """The loop lets go of the state during a step, so that the step can free it."""
        state, self._state = self._state, None
        return state

    def _after_step(self, ended: bool) -> None:
        history, hooks, where = self._history, self._hooks, self._settings.checkpoints
        step, world, last = self._steps.position.step, self._run.world, self._steps.finished
        nth = step - self._first + 1
        preempted = where is not None and world.any("checking for SIGTERM", self._host.terminated())
        saving = preempted or (where is not None and is_due(where.every, step, ended))
        due = [hook for hook in hooks.all if is_due(hook.every, step, ended)]
        if flushing := history.full or ended or bool(due) or saving or last:
            history.flush()
        # A resumed run may be past the only steps that use a transform.
        if nth == _CHECK_USAGE_AT or (self._first == 1 and (ended or last)):
            self._steps.usage.check()
        computed = history.computed() if ended else None
        if due or (ended and hooks.all):
            history.log(self._call_hooks(due, computed), step)
            if complaint := hooks.unheard(at_end=False):
                raise ValueError(complaint)
        if computed is not None:
            history.end_epoch(computed, step)
        if saving or self._over or drift.is_due(nth):
            drift.check(self._state, world, step)
            self._originals.check(self._state, "The step", self._run)
        if self._over:
            return
        if saving:
            self._check_best()
            self._save(self._state, self._record())
        elif self._store is not None and nth == 1:
            self._store.contents.rehearse(self._state, self._record())
        if flushing:
            self._tell()
        if preempted:
            raise Preempted

    def _call_hooks(
        self, due: list[Hook], epoch: dict[str, Any] | None, acting: bool = True
    ) -> dict[str, Any]:
        if not self._hooks.all:
            return {}
        latest, epoch = self._history.for_hooks(epoch)
        position = self._steps.position
        self._state, logged = self._hooks.call(due, self._state, position, latest, epoch, acting)
        if any(hook.users_fn for hook in self._hooks.all):
            self._originals.check(self._state, "A hook", self._run)
        return logged

    def _check_best(self) -> None:
        for weights in self._run.kept.all(BestWeights):
            weights.check()

    def _record(self) -> Record:
        hooks, values = self._hooks, self._history.values
        position, bookmarks = self._steps.position, self._steps.bookmarks
        return Record(position, values, hooks.memory, hooks.stopped_by, self._closing, bookmarks)

    def _save(self, state: Any, record: Record, best: Any = None) -> None:
        if self._store is not None:
            drift.check(record.memory, self._run.world, record.position.step, "the hooks' memory")
            self._store.save(state, record, best)

    def _close(self) -> None:
        """Validate the last weights, and report an epoch that the run has ended inside.

        The checkpoint is of the run as it stood before hooks acted on those values, so that a
        longer run goes on from there as if it had never stopped.
        """
        step, is_open = self._steps.position.step, self._steps.position.batch > 0
        measuring, acting = self._hooks.owed_at_the_end(step, is_open)
        unsaved = step >= self._first or (self._closing is None and bool(measuring))
        if self._closing is None and (is_open or measuring):
            computed = self._history.computed()
            self._closing = computed | self._call_hooks(measuring, computed, acting=False)
        if unsaved:
            self._save(self._state, self._record())
        if self._closing is None:
            return
        state, best = walks.exposed(self._state), self._hooks.best_state
        saved = attrs.evolve(self._record(), memory=walks.snapshot(self._hooks.memory))
        last = self._closing | self._call_hooks(acting, self._closing)
        if unsaved and self._hooks.best_state is not best:
            self._save(state, saved, self._hooks.best_state)
        self._history.close(last, step, is_open)

    def _tell(self) -> None:
        if self._run.world.rank == 0 and self._host.tell is not None:
            values, logging, steps = self._history.values, self._settings.logging, self._steps
            rows = self._history.rows(self._told, logging.every) if logging else []
            self._told = len(values.history)
            latest = numbers(values.logged | (values.history[-1] if values.history else {}))
            total = total_steps(steps.source)
            outputs = self._history.take_outputs()
            self._host.tell(Progress(steps.position.step, total, steps.rows, latest, rows, outputs))
