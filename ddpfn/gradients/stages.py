"""The stages of a pass: forward, count, backward, sum. `single.py` shows them in order."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

from torch import Tensor

from ddpfn import metrics
from ddpfn.comm.group import distinct
from ddpfn.core.context import Context, Slice
from ddpfn.core.rows import UnclearRows, own_dicts
from ddpfn.gradients import buffers, dealt, mistakes, notes, shortage
from ddpfn.gradients.dividing import Dividing
from ddpfn.gradients.engine import Forward
from ddpfn.gradients.forecast import ORDINARY, Forecast
from ddpfn.gradients.job import Job, Outcome
from ddpfn.gradients.notes import Note, Saw
from ddpfn.gradients.replay import Answers
from ddpfn.gradients.stand_ins import StandIns
from ddpfn.loss import tally
from ddpfn.loss.counting import Counts, Given, Root
from ddpfn.loss.form import form_of
from ddpfn.loss.graph import Graph
from ddpfn.loss.output import Kind, Output, read_output
from ddpfn.loss.plan import Plan
from ddpfn.loss.rules import LOSS, Key
from ddpfn.loss.terms import Scalars
from ddpfn.loss.trace import Glance, Trace, traced
from ddpfn.util import devices, dtensor, profiling, rng, torch_private, tree
from ddpfn.util.exceptions import SplitError, is_out_of_memory

#: What a layer raises when its input is too short for it.
_OF_SHAPES = RuntimeError, ValueError, IndexError, AssertionError


class Pass:
    """One rank's account of one pass. Entering it is a collective."""

    def __init__(self, plan: Plan, job: Job) -> None:
        self._plan, self._job, self._here = plan, job, job.here
        self._group, self._engine, self._slices = job.here.run.group, job.engine, job.cut.slices
        self.stand_ins = StandIns(job.cut, job.here.run)
        #: The context of the latest forward. Activation checkpointing needs it in backward too.
        self.inside_loss = job.here
        self._saw: set[str] = {Saw.SPLIT_CALLS} if job.answer else set()
        self._form: set[int] = set()
        self._is_reordered = dealt.is_reordered(job)
        self._has_many_shapes = self._is_reordered or job.simulated_rank is not None
        self._in_backward = self._backward_failed = False
        #: Whether the ranks will exchange anything more in this pass.
        self._will_meet = job.shares_shortages
        self.dividing = Dividing(job)
        self._used_estimates: dict[Key, float] = {}
        self._failed_on_a_deal = False
        self.forget_slices()

    def __enter__(self) -> Self:
        if self._engine.lockstep or self._plan.lockstep or self._plan.runs_on_every_rank:
            self._ask_for_stand_ins()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # It refers back to this pass, and a cycle would keep the old state in memory.
        self.inside_loss = self._here
        others_may_be_stuck = self._group.has_missed_a_sum or Saw.TORCH_DISTRIBUTED in self._saw
        can_meet = self._will_meet and not others_may_be_stuck
        if error is not None and can_meet and (is_out_of_memory(error) or self._failed_on_a_deal):
            raise shortage.OwnShortage(error) from None
        # The step may catch the error, and call again.
        is_left = self._backward_failed and isinstance(error, Exception)
        self._group.has_left_sums |= is_left and self._group.overlaps and not self._engine.lockstep

    def forget_slices(self) -> None:
        cut = self._job.cut
        unsplit = self._group.size == cut.most == 1 or self._job.answer is not None
        #: Each term's count is then the whole batch's, so backward needs no denominators.
        self._is_alone = unsplit and self._group.size == 1 and not self._engine.lockstep
        self._counts = Counts(self._plan, cut.rows, unsplit, self._is_alone)
        self._read_tallies: Callable[[], tally.Tallies] | None = None
        self._metrics: dict[Any, Any] = {}
        self._kind, self._rows_run, self._used = Kind.NONE, 0, 0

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
                return job.simulated_rank(index, Saw.COLLECTIVE in self._saw)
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
                roots = self._add_to_account(output, rows, given, index)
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
            self._used |= forward.used
            if forward.graph.opaque:
                self._saw.add(Saw.HIDDEN_BACKWARD)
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
                if self._is_reordered and not is_out_of_memory(error):
                    error.add_note(mistakes.DEALT)
                    self._failed_on_a_deal = job.cut.order is not None and isinstance(
                        error, _OF_SHAPES
                    )
            raise
        made = Scalars(trace.events, rows) if isinstance(trace, Trace) else shortcut
        output = read_output(result, made, lambda: rows, job.train)
        if made.compiled:
            self._saw.add(Saw.COMPILED_LOSS)
        if isinstance(trace, Glance):
            if shortcut.missed:
                self._saw.add(Saw.MISSED_SHORTCUT)
            elif not shortcut.is_as_before(trace.names):
                self._saw.add(Saw.OTHER_CALLS)
        else:
            self._form |= form_of(trace, output)
            if list(output.scalars) == [LOSS] and not (self._saw or job.simulated_rank):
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

    def _add_to_account(self, output: Output, rows: int, batch: Any, index: int) -> list[Root]:
        """Count a slice's terms and merge its metrics. Returns where its backward starts."""
        if self._kind not in (Kind.NONE, output.kind):
            sides = f"{self._kind} for one slice", f"{output.kind} for another"
            raise TypeError(notes.mixed_kinds(*sides))
        self._job.watch(index, output)
        self._kind, self._rows_run = output.kind, self._rows_run + rows
        for name, metric in output.metrics.items():
            self._metrics.setdefault(name, None)
            if metric is None:
                continue
            if torch_private.has_cuda_graphs(self._here.run.device):
                metric = copy.deepcopy(metric)
            self._check_order({name: metric}, rows)
            metrics.merge_into(self._metrics, {name: metric})
        roots = self._counts.add(output.scalars, Given(batch, rows, Saw.COLLECTIVE in self._saw))
        if output.value is None or output.kind is Kind.SCALAR:
            return roots
        return self._counts.add_declared(output.value, output.count, rows)

    def _on_collective(self, answers: Answers | None, name: str, values: list[Any]) -> Any:
        """The result of a collective in the loss, or None if the ranks are to make it now."""
        self._saw.add(Saw.COLLECTIVE)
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
        self._saw.add(Saw.TORCH_DISTRIBUTED)
        is_first = self.stand_ins.slices_on_every_rank is None and not self._rows_run
        if is_first and self._job.simulated_rank is None:
            self._ask_for_stand_ins()

    def _ask_for_stand_ins(self) -> None:
        self.stand_ins.keep_in_step(self.exchange(asking=True))

    # Count.

    def last_backward_and_count(self, forward: Forward | None, index: int) -> Note:
        """The total of all ranks' notes. Where it can, backward comes first, without a wait."""
        if forward is not None and self._may_count_late():
            self._read_tallies = tally.start_reading(self._counts.tallies)
            self.backward(forward, None, last=True)
            return self._count(forward, index, backward_follows=False)[1]
        self.dividing.early = None
        forward, total = self._count(forward, index, backward_follows=self._job.train)
        self.backward(forward, total, last=True)
        return total

    def _may_count_late(self) -> bool:
        """A sum that starts during backward needs an estimate that all ranks share."""
        dividing = self.dividing
        if dividing.early is not None:
            is_as_forecast = list(dividing.used_estimates(self.own_note())) == [dividing.early.key]
            if is_as_forecast and self._saw <= ORDINARY and not self._used & ~dividing.early.used:
                return True
            dividing.early = None
        sums_later = not (self._engine.lockstep or self._group.overlaps)
        return self._is_alone or (sums_later and dividing.estimates is not None)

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
        mine = self._final_note(forward, backward_follows) if final else self.own_note(forward)
        if asking:
            mine = mine._replace(saw=mine.saw | {Saw.NEED_FOR_STAND_INS})
        return notes.exchanged(mine, self._group, self._job.name)

    def own_note_for_all(self) -> Note:
        """This rank's note so far, as if it had the whole batch's rows."""
        call, rows = self._here.call, self._job.cut.rows
        is_loaded = rows == call.loaded and not call.replicated
        every = call.total if is_loaded and call.total else rows * self._group.size
        return self.own_note()._replace(rows=every)

    def own_note(self, forward: Forward | None = None, read: tally.Tallies | None = None) -> Note:
        """Unless its tallies have been `read`, it lacks the numbers that may be on a device."""
        rank, slices, counts = self._group.rank, len(self._slices), self._counts
        return Note(
            kinds={int(self._kind): rank},
            footprints={self._engine.footprint(forward): rank},
            slices=slices,
            rows=self._job.cut.rows,
            rows_run=self._rows_run,
            loaded=self._here.call.total or 0,
            most_slices=slices,
            fewest_slices=slices,
            lender=rank if slices else None,
            tallies=tally.without_device_numbers(counts.tallies) if read is None else read,
            layouts=counts.layouts,
            estimates=frozenset(),
            early=frozenset(),
            backward_follows=False,
            form=frozenset(self._form),
            widths=None,
            used=self._used,
            changed=0,
            saw=frozenset(self._saw),
        )

    def _final_note(self, forward: Forward | None, backward_follows: bool) -> Note:
        counts, early = self._counts, self.dividing.early
        counts.tallies = (self._read_tallies or tally.start_reading(counts.tallies))()
        self._read_tallies = None
        self._note_the_deal()
        own = self.own_note(forward, counts.tallies)
        used = self._used_estimates = self.dividing.used_estimates(own)
        first = next(iter(used.values()), 1)
        return own._replace(
            estimates=frozenset([tuple((key, value / first) for key, value in used.items())]),
            early=frozenset([early] if early else ()),
            backward_follows=backward_follows,
            widths=dealt.kind_of_row(self._job),
            changed=self._job.changed_buffers() if self._slices else 0,
        )

    def _note_the_deal(self) -> None:
        if not self._is_reordered:
            return
        self._form |= dealt.form_of(self._job)
        self._here.call.ledger.without_order |= self._plan.shape_metrics
        if dealt.has_changed_its_batch(self._job):
            self._saw.add(Saw.CHANGED_BATCH)
        # Some slice may lack a metric, or the collate_fn may have dropped a row.
        self._check_order(self._metrics, len(self._here.call.places or self._job.cut.order or ()))

    def _check_order(self, values: dict[Any, Any], rows: int) -> None:
        if self._is_reordered and not dealt.can_be_put_in_order(values, rows, self._plan):
            self._saw.add(Saw.METRIC_IN_ORDER)

    # Backward.

    def backward(self, forward: Forward | None, total: Note | None, last: bool = False) -> None:
        """`total` is the ranks' final one, if they have counted."""
        if (scale := self._job.scale) is None:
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
        scale, engine, copies = self._job.scale, self._engine, self.dividing.copies(total)
        # Ranks that have all counted after their last backward know that all came through it.
        self._will_meet &= total.backward_follows or self._group.size == 1
        values = self._own_metrics(total, copies)
        if scale is None:
            engine.release()
            return Outcome(total, {}, values, total.slices > copies)
        true, correction = (
            self.dividing.true(total),
            self.dividing.correct(total, self._used_estimates),
        )
        if Saw.HIDDEN_BACKWARD in total.saw:
            self._used = engine.touched(self._used) if self._slices else 0
            total = total._replace(used=self.exchange().used)
        meets, self._will_meet = self._will_meet, False
        if meets:  # So that a rank whose backward has run out of memory can say so.
            call = f"{self._job.name}, after its backward"
            self._group.exchange(call, shorten=distinct, amid_sums=True)
        with profiling.named("sum"):
            grads = engine.finish(total.used, _first_summed(total))
        if correction is None or discards:
            return Outcome(total, None, values, total.slices > copies)
        if correction != scale:
            dtensor.scale_(grads.values(), correction / scale)
        grads, forecast = grads if true.count_anything else {}, Forecast.after(total, true)
        return Outcome(total, grads, values, total.slices > copies, forecast=forecast)

    def _own_metrics(self, total: Note, copies: int) -> metrics.Metrics:
        values: metrics.Metrics = {}
        order = None if Saw.METRIC_IN_ORDER in total.saw else self._job.cut.order
        for name, metric in self._metrics.items():
            if metric is None or (name != LOSS and (name,) in self._counts.tallies):
                scalar = self._counts.metric(name, total.tallies, copies)
                metrics.merge_into(values, {name: scalar})
            if metric is not None:
                if order and name not in self._plan.shape_metrics:
                    metric = metrics.in_order(metric, order)
                metrics.merge_into(values, {name: metric})
        if total.kind != Kind.NONE and LOSS not in values:
            values[LOSS] = metrics.Sum(0.0) if total.kind == Kind.SUM else metrics.Mean(0.0, 0)
        if total.rows_run == total.rows:
            return values
        if not self._here.call.replicated or total.rows_run != self._job.cut.rows:
            raise RuntimeError(
                f"wrap_with: the wrapper was given {total.rows} rows and passed {total.rows_run} "
                "to the model. If it shares the batch out among ranks itself, give "
                "with_sharded_sampler replicate=True."
            )
        parts = self._group.gather_objects("the metrics of a scattering wrapper", values, "metrics")
        return metrics.merge_ranks(parts, replicated=False)


def _first_summed(total: Note) -> int:
    """The parameters whose gradients are summed first. Some rank may have begun with those."""
    return min((early.used for early in total.early), default=total.used)
