"""Take a step through its data, for training and for evaluation alike."""

import contextlib
from collections.abc import Callable, Generator
from typing import Any

import attrs

from ddpfn.checkpoint.record import Record
from ddpfn.core import context
from ddpfn.core.rows import to_device
from ddpfn.core.state import disowned, states_in
from ddpfn.core.step import Step, StepFn, as_step, check_used, enter
from ddpfn.data.source import Share, Source
from ddpfn.run import plan
from ddpfn.run.tally import Tally


def _clock(state: Any) -> int:
    return sum(one.step for one in states_in(state))


class Steps:
    def __init__(self, step: Step, run: context.Run, timed: bool, record: Record) -> None:
        self.step, self.record, self.run = step, record, run
        self.source: Source = step.get("data")
        self.tally = Tally(record, run, timed)
        self.rows = 0
        self._read = self.source.reader(context.Scope(step.settings, run))

    @property
    def finished(self) -> bool:
        record, source = self.record, self.source
        return record.epoch == source.epochs or record.step == source.steps

    def epoch(self, state: Callable[[], Any]) -> Generator[tuple[Any, bool], None, None]:
        """Yields each new state, and whether that step was the epoch's last."""
        record, steps = self.record, self.source.steps
        shares = self._read(record.epoch, record.batch, steps and steps - record.step)
        with contextlib.closing(shares):
            share = next(shares, None)
            if share is None:
                raise ValueError(
                    f"{self.step.settings['data'].text} has no batches in epoch {record.epoch}"
                    f"{f' after the {record.batch} that are done' * (record.batch > 0)}. Check "
                    "that the data is not empty or used up, and is the same in each run."
                )
            while share is not None and not self.finished:
                new = self._take(state(), share)
                del share
                try:
                    share = next(shares, None)
                except Exception as error:
                    error.add_note("It came from reading the next batch, ahead of its step.")
                    raise
                yield new, share is None

    def _take(self, state: Any, share: Share) -> Any:
        record, run = self.record, self.run
        batch = share.batch if run.device.type == "cpu" else to_device(share.batch, run.device)
        total = share.total * (run.group.size if run.replicated else 1)
        call, before = context.Call(batch, share.loaded, total), _clock(state)
        run.idle = record.idle
        with context.Scope(self.step.settings, run, call) as here:
            state, values = enter(self.step, here, state, batch)
        self.tally.add(values, call)
        record.idle = record.idle + 1 if _clock(state) == before else 0
        record.step += 1
        record.batch += 1
        self.rows += share.total
        return state


def evaluate(outer: context.Run, timed: bool, step: StepFn, state: Any) -> dict[str, Any]:
    """The global metrics of a step with its own data, run in the middle of `outer`."""
    step = as_step(step, "evaluate")
    plan.check_evaluation(step, "evaluate")
    if not step.trains and (data := step.settings["data"]).value.epochs is None:
        # `steps` is only a cap here, since repeating the data would count rows twice.
        once = attrs.evolve(data, value=attrs.evolve(data.value, epochs=1))
        step = attrs.evolve(step, settings={**step.settings, "data": once})
    # The copy shares the working modules, and never updates a state in place.
    replicated = step.get("data").replicate
    run = attrs.evolve(outer, exclusive=False, replicated=replicated, used=set(), hidden={})
    steps, held = Steps(step, run, timed, Record()), [disowned(state)]
    while not steps.finished:
        for new, ended in steps.epoch(held.pop):
            held.append(new)
            if steps.tally.full or ended or steps.finished:
                steps.tally.flush()
            if ended:
                steps.record.epoch, steps.record.batch = steps.record.epoch + 1, 0
    check_used(context.Scope(step.settings, run), step)
    return run.world.gather_objects("sending the evaluation", steps.tally.computed())[0]
