"""What one rank's slices have given so far in a pass: their counts, their metrics, and its note."""

import copy
from collections.abc import Callable
from typing import Any

from ddpfn import metrics
from ddpfn.gradients import dealt, notes
from ddpfn.gradients.engine import Forward
from ddpfn.gradients.job import Job
from ddpfn.gradients.notes import Note, Saw
from ddpfn.loss import tally
from ddpfn.loss.counting import Counts, Given, Root
from ddpfn.loss.output import Kind, Output
from ddpfn.loss.plan import Plan
from ddpfn.loss.rules import LOSS
from ddpfn.util import torch_private


class Account:
    def __init__(self, plan: Plan, job: Job) -> None:
        self._plan, self._job, self._here = plan, job, job.here
        self._group, self._slices = job.here.run.group, job.cut.slices
        self.is_reordered = dealt.is_reordered(job)
        self._is_unsplit = self._group.size == job.cut.most == 1 or job.answer is not None
        #: Each term's count is then the whole batch's, so backward needs no denominators.
        self.is_alone = self._is_unsplit and self._group.size == 1 and not job.engine.lockstep
        #: These two are as in `Note`, and outlast a rehearsal.
        self.saw: set[str] = {Saw.SPLIT_CALLS} if job.answer else set()
        self.form: set[int] = set()
        self.forget_slices()

    def forget_slices(self) -> None:
        self._counts = Counts(self._plan, self._job.cut.rows, self._is_unsplit, self.is_alone)
        self._read_tallies: Callable[[], tally.Tallies] | None = None
        self._metrics: dict[Any, Any] = {}
        self._kind, self.rows_run, self.used = Kind.NONE, 0, 0

    @property
    def tallies(self) -> tally.Tallies:
        """Their numbers may still be on a device."""
        return self._counts.tallies

    def add(self, output: Output, rows: int, batch: Any, index: int) -> list[Root]:
        """Count a slice's terms and merge its metrics. Returns where its backward starts."""
        if self._kind not in (Kind.NONE, output.kind):
            sides = f"{self._kind} for one slice", f"{output.kind} for another"
            raise TypeError(notes.mixed_kinds(*sides))
        self._job.watch(index, output)
        self._kind, self.rows_run = output.kind, self.rows_run + rows
        for name, metric in output.metrics.items():
            self._metrics.setdefault(name, None)
            if metric is None:
                continue
            if torch_private.has_cuda_graphs(self._here.run.device):
                metric = copy.deepcopy(metric)
            self._check_order({name: metric}, rows)
            metrics.merge_into(self._metrics, {name: metric})
        roots = self._counts.add(output.scalars, Given(batch, rows, Saw.COLLECTIVE in self.saw))
        if output.value is None or output.kind is Kind.SCALAR:
            return roots
        return self._counts.add_declared(output.value, output.count, rows)

    def note(self, forward: Forward | None = None, read: tally.Tallies | None = None) -> Note:
        """Unless its tallies have been `read`, it lacks the numbers that may be on a device."""
        rank, slices, counts = self._group.rank, len(self._slices), self._counts
        return Note(
            kinds={int(self._kind): rank},
            footprints={self._job.engine.footprint(forward): rank},
            slices=slices,
            rows=self._job.cut.rows,
            rows_run=self.rows_run,
            loaded=self._here.call.total or 0,
            most_slices=slices,
            fewest_slices=slices,
            lender=rank if slices else None,
            tallies=tally.without_device_numbers(counts.tallies) if read is None else read,
            layouts=counts.layouts,
            estimates=frozenset(),
            early=frozenset(),
            backward_follows=False,
            form=frozenset(self.form),
            widths=None,
            used=self.used,
            changed=0,
            saw=frozenset(self.saw),
        )

    def note_for_all(self) -> Note:
        """This rank's note so far, as if it had the whole batch's rows."""
        call, rows = self._here.call, self._job.cut.rows
        is_loaded = rows == call.loaded and not call.replicated
        every = call.total if is_loaded and call.total else rows * self._group.size
        return self.note()._replace(rows=every)

    def start_reading(self) -> None:
        """The counts are then read without waiting for what the device is given later."""
        self._read_tallies = tally.start_reading(self._counts.tallies)

    def final_note(self, forward: Forward | None) -> Note:
        """With the numbers that were on a device."""
        counts = self._counts
        counts.tallies = (self._read_tallies or tally.start_reading(counts.tallies))()
        self._read_tallies = None
        self._note_the_deal()
        changed = self._job.changed_buffers() if self._slices else 0
        own = self.note(forward, counts.tallies)
        return own._replace(widths=dealt.kind_of_row(self._job), changed=changed)

    def _note_the_deal(self) -> None:
        if not self.is_reordered:
            return
        self.form |= dealt.form_of(self._job)
        self._here.call.ledger.without_order |= self._plan.shape_metrics
        if dealt.has_changed_its_batch(self._job):
            self.saw.add(Saw.CHANGED_BATCH)
        # Some slice may lack a metric, or the collate_fn may have dropped a row.
        self._check_order(self._metrics, len(self._here.call.places or self._job.cut.order or ()))

    def _check_order(self, values: dict[Any, Any], rows: int) -> None:
        if self.is_reordered and not dealt.can_be_put_in_order(values, rows, self._plan):
            self.saw.add(Saw.METRIC_IN_ORDER)

    def own_metrics(self, total: Note, copies: int) -> metrics.Metrics:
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
        return metrics.merge_ranks(enumerate(parts), replicated=False)
