"""Take a step through its data, for training and for evaluation alike."""

import contextlib
from collections.abc import Callable, Generator
from typing import Any

import attrs

from ddpfn import metrics
from ddpfn.checkpoint.record import Owed, Position, Record
from ddpfn.core.context import Run, Usage
from ddpfn.core.settings import Update
from ddpfn.data.source import Share
from ddpfn.run import calling, preflight
from ddpfn.run.held import Held
from ddpfn.run.history import History
from ddpfn.run.timing import Timer
from ddpfn.state import walks
from ddpfn.state.replica import finish_updates
from ddpfn.state.state import in_mode
from ddpfn.step import Step, StepFn, as_step
from ddpfn.util import memo, tree


class Steps:
    """It owns the position in the data, and gives each step's metrics to `history`."""

    def __init__(
        self, step: Step, run: Run, start: Record, held: Held, timed: bool, shown: bool
    ) -> None:
        self._step, self._run, self._held = step, run, held
        self.source = preflight.data_as_saved(step, start)
        self._move_to(start.position)
        self._first_step = start.position.step
        self.history = History(start.values, run, step.settings, timed, shown)
        self.usage = Usage(step.transforms)
        #: Where this rank's stream or sampler stands, for a resume.
        self.bookmarks = start.bookmarks[run.group.rank :][:1]
        #: What must still follow the last update. Whoever runs its hooks sets this to None.
        self.owed = start.owed
        #: Checksums of a few rows, by which a checkpoint knows its data.
        self.sampled_rows = start.rows
        #: A check of what the next step would compute: see `FreshCopy.check`.
        self.before_step: Callable[..., object] = lambda *_: None
        self._resume_from = start.bookmarks
        self._before_reading = self.position, self.bookmarks
        settings, self._read = calling.reading(step, self.source, run)
        self._call = calling.Caller(step, settings, run, self.usage, step.fn, self.source.replicate)
        self.timer = Timer()

    def _move_to(self, position: Position) -> None:
        self.position, source = position, self.source
        self.finished = position.epoch == source.epochs or position.step == source.steps

    def forget_the_next_batch(self) -> None:
        """Go back to just after the last update, where another rank has failed to read on."""
        position, self.bookmarks = self._before_reading
        self.owed = Owed.BATCH
        self._move_to(position)

    def epoch(self) -> Generator[bool, None, None]:
        """After each step, yields whether it was the last of its epoch."""
        (step, epoch, done, _), steps = self.position, self.source.steps
        bookmarks, self._resume_from = self._resume_from, []
        again = self.owed is Owed.BATCH  # The last step's batch is read, to get to the next.
        shares = self._read(epoch, done - again, steps and steps - step + again, bookmarks)
        with contextlib.closing(shares):
            with self.timer.loading():
                share = next(shares, None)
            if share is None:
                raise preflight.no_batches(self._step, epoch, done)
            while share is not None and (again or not self.finished):
                if not again:
                    self._run_step(share)
                again, share = False, None
                try:
                    with self.timer.loading():
                        share = next(shares)
                    self.bookmarks = [share.bookmark]
                except StopIteration as end:
                    self.bookmarks = [end.value]
                    self._move_to(self.position._replace(epoch=epoch + 1, batch=0))
                except Exception as error:
                    error.add_note("It came from reading the next batch, ahead of its step.")
                    raise
                self.owed = Owed.HOOKS
                yield share is None

    def _run_step(self, share: Share) -> None:
        run, held, (step, epoch, done, idle) = self._run, self._held, self.position
        is_built_in, clock = self._step.is_built_in, walks.clock(held.state)
        self.sampled_rows = self.sampled_rows or share.sample
        count = step - self._first_step + 1
        self.before_step(held.state, share, count, epoch, done == 0)
        held.before_step(is_built_in)
        share, call, state, values = self._call(held.state, share, count, idle)
        if not is_built_in:
            if held.saves:  # A step may fail after its last collective, and on one rank.
                run.world.confirm("the return of a step")
            held.take()
            finish_updates(run)
        self.history.add(metrics.own(values, call.ledger, run.group.rank, call.places))
        is_dealt = bool(call.used_deal) and all(call.used_deal)
        self.timer.note_batch(share.total, share.padding[not is_dealt] if share.padding else None)
        idle = idle + 1 if walks.clock(state) == clock else 0
        self._move_to(Position(step + 1, epoch, done + 1, idle))
        self._before_reading, self.owed = (self.position, self.bookmarks), Owed.BATCH
        held.put(state)


def evaluate(run: Run, timed: bool, step: StepFn, state: Any) -> dict[str, Any]:
    """The global metrics of a step with its own data, in the middle of `run`."""
    step = as_step(step, "evaluate")
    source = preflight.check_evaluation(step, "evaluate")
    if not step.trains and source.epochs is None:
        # `steps` is only a cap here, since repeating the data would count rows twice.
        source = source.lasting(1, source.steps)
    step = attrs.evolve(step, settings=attrs.evolve(step.settings, data=source.for_evaluation()))
    if step.trains is False:  # Once, and not for each batch.
        state = walks.map_states(lambda one: in_mode(one, "eval"), state)
    state = state if step.is_built_in and not step.trains else walks.exposed(state)
    steps = _through(step, run, timed, state)
    steps.usage.check()
    return run.world.gather_objects("sending the evaluation", steps.history.computed())[0]


def live_metrics(step: Step, run: Run, state: Any) -> metrics.Metrics:
    """Those of the first batch, on rank 0, from a call of `step` that makes no update."""

    def skipping(_: Update) -> Update:
        return lambda state, grads: (state, {})

    source, wraps = preflight.data_of(step, "run"), (skipping, *step.settings.update_wraps)
    changes: Any = {"data": source.lasting(None, 1).for_evaluation(), "outputs": None}
    settings = attrs.evolve(step.settings, update_wraps=wraps, **changes)
    # A step may change its extras or plain tensors in place, and reading moves a stream on.
    state = walks.map_states(lambda s: s.replace(extras=walks.snapshot(s.extras)), state)
    with memo.restored(*(part for _, part in tree.children(source) or ())):
        run.world.confirm("reading a batch again")  # Simulated ranks share the data's objects.
        once = attrs.evolve(step, settings=settings)
        return _through(
            once, run, False, walks.exposed(walks.snapshot(state))
        ).history.values.partial


def _through(step: Step, run: Run, timed: bool, state: Any) -> Steps:
    steps = Steps(step, run, Record(), Held(state, run), timed, shown=False)
    while not steps.finished:
        for ended in steps.epoch():
            if steps.history.full or ended or steps.finished:
                steps.history.flush()
    return steps
