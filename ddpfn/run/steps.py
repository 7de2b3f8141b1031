"""Take a step through its data, for training and for evaluation alike."""

import contextlib
from collections.abc import Callable, Generator
from typing import Any

import attrs

from ddpfn.checkpoint.record import Position, Record
from ddpfn.core import metrics, walks
from ddpfn.core.context import Call, Context, Run, Usage
from ddpfn.core.replica import Replica
from ddpfn.core.rows import to_device
from ddpfn.core.source import Share
from ddpfn.core.state import in_mode
from ddpfn.core.step import Step, StepFn, as_step, enter
from ddpfn.gradients.worker import Worker
from ddpfn.run import plan
from ddpfn.run.history import History
from ddpfn.util.devices import CPU


class Steps:
    """It owns the position in the data, and gives each step's metrics to `history`."""

    def __init__(self, step: Step, run: Run, start: Record, timed: bool, shown: bool) -> None:
        self._step, self._run = step, run
        self.source = plan.data_of(step, "run")
        self._move_to(start.position)
        self.history = History(start.values, run, step.settings, timed, shown)
        self.usage = Usage(step.transforms)
        #: The rows done since this object was made.
        self.rows = 0
        #: As `Record.bookmarks`.
        self.bookmarks = start.bookmarks[run.group.rank :][:1]
        self._resume_from = start.bookmarks
        self._read = self.source.reader(Context(step.settings, run))

    def _move_to(self, position: Position) -> None:
        self.position, source = position, self.source
        self.finished = position.epoch == source.epochs or position.step == source.steps

    def epoch(self, take_state: Callable[[], Any]) -> Generator[tuple[Any, bool], None, None]:
        """Yields each new state, and whether that step was the last of its epoch."""
        (step, epoch, done, _), steps = self.position, self.source.steps
        bookmarks, self._resume_from = self._resume_from, []
        shares = self._read(epoch, done, steps and steps - step, bookmarks)
        with contextlib.closing(shares):
            if (share := next(shares, None)) is None:
                text = next(one.text for one in self._step.transforms if one.key == plan.DATA)
                raise ValueError(
                    f"{text} has no batches in epoch {epoch}"
                    f"{f' after the {done} that are done' * (done > 0)}. Check "
                    "that the data is not empty or used up, and is the same in each run."
                )
            while share is not None and not self.finished:
                # In a list, so that this frame does not hold the state once it is handed on.
                new = [self._take(take_state(), share)]
                del share
                try:
                    share = next(shares)
                    self.bookmarks = [share.bookmark]
                except StopIteration as end:
                    share, self.bookmarks = None, [end.value]
                    self._move_to(self.position._replace(epoch=epoch + 1, batch=0))
                except Exception as error:
                    error.add_note("It came from reading the next batch, ahead of its step.")
                    raise
                yield new.pop(), share is None

    def _take(self, state: Any, share: Share) -> Any:
        run, (step, epoch, done, idle), clock = self._run, self.position, walks.clock(state)
        batch = share.batch if run.device == CPU else to_device(share.batch, run.device)
        replicated, sealed = self.source.replicate, self._step.sealed
        call = Call(batch, share.loaded, replicated, sealed, clock, idle, self.usage)
        here = Context(self._step.settings, run, call)
        state, values = enter(self._step, here, state)
        if not sealed:
            self._finish_updates(here)
        self.history.add(metrics.own(values, call.ledger, run.group.rank))
        idle = idle + 1 if walks.clock(state) == clock else 0
        self._move_to(Position(step + 1, epoch, done + 1, idle))
        self.rows += share.total
        return state

    def _finish_updates(self, here: Context) -> None:
        if here.settings.state is not None:  # It is the run's own step, and no validation.
            for worker in here.run.kept.all(Worker):  # Every rank has these, in one order.
                worker.sharing.end_step(here)
        for replica in here.run.kept.all(Replica):
            replica.finish_update()


def evaluate(run: Run, timed: bool, step: StepFn, state: Any) -> dict[str, Any]:
    """The global metrics of a step with its own data, in the middle of `run`."""
    step = as_step(step, "evaluate")
    source = plan.check_evaluation(step, "evaluate")
    if not step.trains and source.epochs is None:
        # `steps` is only a cap here, since repeating the data would count rows twice.
        once = attrs.evolve(step.settings, data=source.lasting(1, source.steps))
        step = attrs.evolve(step, settings=once)
    if step.trains is False:  # Once, and not for each batch.
        state = walks.map_states(lambda one: in_mode(one, "eval"), state)
    held = [state if step.sealed and not step.trains else walks.exposed(state)]
    steps = Steps(step, run, Record(), timed, shown=False)
    while not steps.finished:
        for new, ended in steps.epoch(held.pop):
            held.append(new)
            if steps.history.full or ended or steps.finished:
                steps.history.flush()
    steps.usage.check()
    return run.world.gather_objects("sending the evaluation", steps.history.computed())[0]
