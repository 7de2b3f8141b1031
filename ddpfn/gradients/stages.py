"""The stages of a pass: forward, backward, count, sum. `single.py` shows them in order."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Self

from torch import Tensor

from ddpfn.comm.group import Disagreement
from ddpfn.core.context import Context, Slice
from ddpfn.core.rows import UnclearRows, own_dicts
from ddpfn.gradients import buffers, mistakes, notes, shortage
from ddpfn.gradients.account import Account
from ddpfn.gradients.dividing import Dividing
from ddpfn.gradients.engine import Forward
from ddpfn.gradients.forecast import ORDINARY, Forecast
from ddpfn.gradients.job import Job, Outcome
from ddpfn.gradients.notes import Note, Saw
from ddpfn.gradients.replay import Answers
from ddpfn.gradients.stand_ins import StandIns
from ddpfn.loss.counting import Root
from ddpfn.loss.form import form_of
from ddpfn.loss.graph import Graph
from ddpfn.loss.output import Output, read_output
from ddpfn.loss.plan import Plan
from ddpfn.loss.rules import LOSS, Key
from ddpfn.loss.terms import Scalars
from ddpfn.loss.trace import Glance, Trace, traced
from ddpfn.util import devices, dtensor, profiling, rng, tree
from ddpfn.util.exceptions import SplitError, is_out_of_memory

#: What a layer raises when its input is too short for it.
_OF_SHAPES = RuntimeError, ValueError, IndexError, AssertionError


class Pass:
    """One rank's part in one pass. Entering it is a collective."""

    def __init__(self, plan: Plan, job: Job) -> None:
        self._plan, self._job, self._here = plan, job, job.here
        self._group, self._engine, self._slices = job.here.run.group, job.engine, job.cut.slices
        self.stand_ins = StandIns(job.cut, job.here.run)
        #: The context of the latest forward. Activation checkpointing needs it in backward too.
        self.inside_loss = job.here
        self.account = Account(plan, job)
        self._has_many_shapes = self.account.is_reordered or job.simulated_rank is not None
        self._in_backward = self._backward_failed = False
        #: Whether the ranks will exchange anything more in this pass.
        self._will_meet = job.shares_shortages
        self.dividing = Dividing(plan, job)
        self._used_estimates: dict[Key, float] = {}
        self._failed_on_a_deal = False

    def __enter__(self) -> Self:
        if self._engine.lockstep or self._plan.lockstep or self._plan.runs_on_every_rank:
            self._ask_for_stand_ins()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # It refers back to this pass, and a cycle would keep the old state in memory.
        self.inside_loss = self._here
        others_may_be_stuck = (
            self._group.has_missed_a_sum or Saw.TORCH_DISTRIBUTED in self.account.saw
        )
        can_meet = self._will_meet and not others_may_be_stuck
        if error is not None and can_meet and (is_out_of_memory(error) or self._failed_on_a_deal):
            raise shortage.OwnShortage(error) from None
        # The step may catch the error, and call again. A disagreement has left the ranks in step.
        is_own = isinstance(error, Exception) and not isinstance(error, Disagreement)
        is_left = self._backward_failed and is_own
        self._group.has_left_sums |= is_left and self._group.overlaps and not self._engine.lockstep

    def slice(self, index: int, last: bool) -> contextlib.AbstractContextManager[Any]:
        """The context of one slice's forward and backward."""
        return self._engine.slice(last) if index < len(self._slices) else self._standing_in(last)

    @contextlib.contextmanager
    def _standing_in(self, last: bool) -> Iterator[None]:
        with self._engine.slice(last), self._job.replica.restoring_buffers():
            yield

    # Forward.

    def forward(self, index: int, answers: Answers | None = None) -> Forward | None:
        """Run the loss on a slice. If that is one of many, `answers` serves its collectives."""
        job = self._job
        if (turn := self.stand_ins.turn(index)) is None:
            return None

        def place() -> tuple[int, int]:
            if job.answer:
                return 0, 1
            if job.simulated_rank:
                return job.simulated_rank(index, Saw.COLLECTIVE in self.account.saw)
            return turn.owner, self._group.size

        intercept = functools.partial(self._on_collective, answers)
        view = Slice(place, turn.stands_in, intercept, [], job.step, job.answer is not None)
        # One of many slices may be run again, so a loss that changes it in place must get a copy.
        batch = tree.map_tensors(Tensor.clone, turn.batch) if answers else turn.batch

        def call(given: Any) -> tuple[Output, list[Root]]:
            is_as_cut = given is batch or job.cut.unclear
            rows = turn.rows if is_as_cut else self._recount(given, turn.rows)
            output = self._call_loss(given, rows, view)
            if answers:
                answers.close()
            if not turn.stands_in:
                roots = self.account.add(output, rows, given, index)
                return output, roots + (answers.roots() if answers else [])
            # FSDP needs a stand-in's backward to reach all that a real slice's does.
            needs_roots = answers and self._engine.sharded
            return output, answers.zero_roots(output.value) if answers and needs_roots else []

        rng.reseed(*job.seed(self._group.rank, index))
        # A rehearsal goes through a wrapper only if that holds the weights.
        if answers and answers.learning and not self._engine.sharded:
            return Forward(call(batch)[1], Graph([], False))
        forward = self._engine.forward(call, batch, view)
        if not turn.stands_in:
            self.account.used |= forward.used
            if forward.graph.opaque:
                self.account.saw.add(Saw.HIDDEN_BACKWARD)
            if forward.used.bit_count() < len(forward.graph.leaves):
                mistakes.check_leaves(forward.graph.leaves, job.replica)
        return forward

    def _call_loss(self, batch: Any, rows: int, view: Slice) -> Output:
        job, here, shortcut = self._job, self._here, self._job.shortcut
        self._failed_on_a_deal = False
        skips_trace = shortcut.usable and not self._plan.always_traces
        trace = Glance() if skips_trace else Trace(self._on_distributed)
        try:
            self.inside_loss = Context(here.settings, here.run, here.call, view)
            with self.inside_loss, self._kernels(), profiling.named("forward"):
                result = traced(job.fn, job.replica.model, own_dicts(batch), trace)
        except Exception as error:
            if not (job.cut.unclear or isinstance(error, SplitError)):
                slices, ranks = len(self._slices), self._group.size
                mistakes.note_rows(error, batch, rows, job.cut.rows, slices, ranks)
                if self.account.is_reordered and not is_out_of_memory(error):
                    error.add_note(mistakes.DEALT)
                    self._failed_on_a_deal = job.cut.order is not None and isinstance(
                        error, _OF_SHAPES
                    )
            raise
        made = Scalars(trace.events, rows) if isinstance(trace, Trace) else shortcut
        output = read_output(result, made, lambda: rows, job.train)
        if made.compiled:
            self.account.saw.add(Saw.COMPILED_LOSS)
        if isinstance(trace, Glance):
            if shortcut.missed:
                self.account.saw.add(Saw.MISSED_SHORTCUT)
            elif not shortcut.is_as_before(trace.names):
                self.account.saw.add(Saw.OTHER_CALLS)
        else:
            self.account.form |= form_of(trace, output)
            if list(output.scalars) == [LOSS] and not (self.account.saw or job.simulated_rank):
                shortcut.learn(*output.scalars[LOSS])
        if output.scalars and job.cut.unclear:
            raise job.cut.unclear
        return output

    def _kernels(self) -> contextlib.AbstractContextManager[Any]:
        return devices.for_many_shapes(self._here.run.device, self._has_many_shapes)

    def _recount(self, batch: Any, rows: int) -> int:
        """The rows of a batch that a wrapper has rebuilt or scattered."""
        try:
            return self._here.settings.rows.count(batch, rows)
        except UnclearRows:
            return self._here.settings.rows.count(batch)

    def _on_collective(self, answers: Answers | None, name: str, values: list[Any]) -> Any:
        """The result of a collective in the loss, or None if the ranks are to make it now."""
        self.account.saw.add(Saw.COLLECTIVE)
        if self._job.answer is not None:
            return self._job.answer(name, values, self._in_backward)
        if answers is not None:
            if name == buffers.BATCHNORM:  # Each layer would cost two more runs of all slices.
                raise buffers.in_slices_error()
            return answers(name, values)
        if self.stand_ins.slices_on_every_rank is None:
            self._ask_for_stand_ins()
        return None

    def _on_distributed(self) -> None:
        self.account.saw.add(Saw.TORCH_DISTRIBUTED)
        is_first = self.stand_ins.slices_on_every_rank is None and not self.account.rows_run
        if is_first and self._job.simulated_rank is None:
            self._ask_for_stand_ins()

    def _ask_for_stand_ins(self) -> None:
        self.stand_ins.keep_in_step(self.exchange(asking=True))

    # Count.

    def last_backward_and_count(self, forward: Forward | None, index: int) -> Note:
        """The total of all ranks' notes. Where it can, backward comes first, without a wait."""
        if forward is not None and self._may_count_late():
            self.account.start_reading()
            self.backward(forward, None, last=True)
            return self._count(forward, index, backward_follows=False)[1]
        self.dividing.early = None
        forward, total = self._count(forward, index, backward_follows=self._job.train)
        self.backward(forward, total, last=True)
        return total

    def _may_count_late(self) -> bool:
        """A sum that starts during backward needs an estimate that all ranks share."""
        dividing, account = self.dividing, self.account
        if (early := dividing.early) is not None:
            has_its_term = list(dividing.used_estimates(account.tallies)) == [early.key]
            if has_its_term and account.saw <= ORDINARY and not account.used & ~early.used:
                return True
            dividing.early = None
        sums_later = not (self._engine.lockstep or self._group.overlaps)
        return account.is_alone or (sums_later and dividing.estimates is not None)

    def _count(
        self, forward: Forward | None, index: int, backward_follows: bool
    ) -> tuple[Forward | None, Note]:
        """If another rank asks for one, a stand-in takes the place of a missing `forward`."""
        total = self._total_unless_asked(forward, backward_follows and forward is not None)
        if total is None:
            forward = forward or self.forward(index)
            total = self.exchange(forward, final=True, backward_follows=backward_follows)
        return forward, total

    def count_if_idle(self) -> Note | None:
        """The total, on a rank that has no slice to run, unless it is then asked to stand in."""
        is_idle = not (self._slices or self.stand_ins.slices_on_every_rank or self._engine.lockstep)
        return self._total_unless_asked(None, backward_follows=False) if is_idle else None

    def _total_unless_asked(self, forward: Forward | None, backward_follows: bool) -> Note | None:
        total = self.exchange(forward, final=True, backward_follows=backward_follows)
        if Saw.NEED_FOR_STAND_INS not in total.saw:
            return total
        self.stand_ins.keep_in_step(total)  # Another rank is waiting in its loss.
        return None

    def exchange(
        self,
        forward: Forward | None = None,
        *,
        asking: bool = False,
        final: bool = False,
        backward_follows: bool = False,
    ) -> Note:
        """The total of all ranks' notes. Only the `final` one waits for a device."""
        mine = self._final_note(forward, backward_follows) if final else self.account.note(forward)
        if asking:
            mine = mine._replace(saw=mine.saw | {Saw.NEED_FOR_STAND_INS})
        return notes.exchanged(mine, self._group, self._job.name)

    def _final_note(self, forward: Forward | None, backward_follows: bool) -> Note:
        own, early = self.account.final_note(forward), self.dividing.early
        used = self._used_estimates = self.dividing.used_estimates(own.tallies)
        first = next(iter(used.values()), 1)
        return own._replace(
            estimates=frozenset([tuple((key, value / first) for key, value in used.items())]),
            early=frozenset([early] if early else ()),
            backward_follows=backward_follows,
        )

    # Backward.

    def backward(self, forward: Forward | None, total: Note | None, last: bool = False) -> None:
        """`total` is the ranks' final one, if they have counted."""
        if (scale := self.dividing.scale) is None:
            return
        dividing, summed = self.dividing, None
        denominators = dividing.estimates
        if total is not None:
            dividing.correct(total, self._used_estimates)
            denominators = denominators or dividing.common(total)
            summed = _first_summed(total) if total.saw <= ORDINARY else None
        elif last and dividing.early is not None:
            summed = dividing.early.used
        factor = functools.partial(denominators.factor, scale) if denominators else lambda _: scale
        self._in_backward = self._backward_failed = True
        with self.inside_loss, self._kernels(), profiling.named("backward"):
            self._engine.backward(forward, factor, summed)
        self._backward_failed = False

    # Sum.

    def sum(self, total: Note, discards: bool = False) -> Outcome:
        """The ranks' gradients, added up."""
        scale, engine, copies = self.dividing.scale, self._engine, self.dividing.copies(total)
        # Ranks that have all counted after their last backward know that all came through it.
        self._will_meet &= total.backward_follows or self._group.size == 1
        values = self.account.own_metrics(total, copies)
        if scale is None:
            engine.release()
            return Outcome(total, {}, values, total.slices > copies)
        true = self.dividing.true(total)
        correction = self.dividing.correct(total, self._used_estimates)
        if Saw.HIDDEN_BACKWARD in total.saw:
            self.account.used = engine.touched(self.account.used) if self._slices else 0
            total = total._replace(used=self.exchange().used)
        meets, self._will_meet = self._will_meet, False
        if meets:  # So that a rank whose backward has run out of memory can say so.
            call = f"{self._job.name}, after its backward"
            self._group.confirm(call, amid_sums=True)
        with profiling.named("sum"):
            grads = engine.finish(total.used, _first_summed(total))
        if correction is None or discards:
            return Outcome(total, None, values, total.slices > copies)
        if correction != scale:
            dtensor.scale_(grads.values(), correction / scale)
        grads = grads if true.count_anything else {}
        # A collective in backward, which all ranks have made, may have come after their count.
        forecast = None if Saw.COLLECTIVE in self.account.saw else Forecast.after(total, true)
        return Outcome(total, grads, values, total.slices > copies, forecast=forecast)


def _first_summed(total: Note) -> int:
    """The parameters whose gradients are summed first. Some rank may have begun with those."""
    return min((early.used for early in total.early), default=total.used)
