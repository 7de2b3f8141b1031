"""One pass of a loss function over a global batch: cut, forward, count, backward, sum.

Each rank cuts its share into slices, and runs a forward and a backward on each. Ranks count after
their first forward, which gives an estimate of each term's denominator, and after their last,
which gives the denominator itself. The summed gradient is then corrected by the ratio of the two.
Where terms would need different corrections, the slices are first rehearsed to count them.

A rank without rows normally runs nothing. Where the other ranks need it, for a collective in the
loss or for a wrapper, it stands in: it runs a borrowed slice that adds nothing.
"""

import contextlib
import functools
from typing import Any

from torch import Tensor

from ddpfn.comm.group import Group
from ddpfn.core import metrics
from ddpfn.core.context import Context, Slice
from ddpfn.core.rows import UnclearRows, own_dicts, to_device
from ddpfn.gradients import loss, mistakes, notes, tally
from ddpfn.gradients.counting import Counts, Root, Seen
from ddpfn.gradients.denominators import Denominators
from ddpfn.gradients.graph import Graph
from ddpfn.gradients.job import Job, Outcome
from ddpfn.gradients.loss import Kind, Output
from ddpfn.gradients.native import Forward
from ddpfn.gradients.notes import Note, Notes
from ddpfn.gradients.replay import Answers, Replay
from ddpfn.gradients.rules import LOSS, Key
from ddpfn.gradients.terms import Scalars
from ddpfn.gradients.trace import Trace, traced
from ddpfn.util import captured, dtensor, rng, tree


class Pass:
    def __init__(self, job: Job, here: Context) -> None:
        self._job, self._here, self._group = job, here, here.run.group
        self._engine, self._slices = job.engine, job.cut.slices
        #: What this rank runs when it stands in, and the rank whose rows those are.
        self._spare = (self._slices[0], self._group.rank) if self._slices else None
        #: How many slices every rank runs, once they have agreed to keep in step.
        self._rounds: int | None = None
        self._replay = Replay()
        #: The context of the latest forward. Activation checkpointing needs it in backward too.
        self._inside = here
        self._flags = notes.SPLITS_GROUPS * any(rows % job.grain for _, rows in self._slices)
        self._begin()

    def _begin(self) -> None:
        job = self._job
        self._counts = Counts(job.rules, job.cut.rows, self._group.size == job.cut.most == 1)
        self._metrics: dict[Any, Any] = {}
        self._kind, self._seen, self._used = Kind.NONE, 0, 0

    def run(self, scale: float) -> Outcome:
        """The loss is multiplied by `scale` during backward, and the gradient divided by it."""
        try:
            return self._run(scale)
        finally:
            # It refers back to this pass, and a cycle would keep the old state in memory.
            self._inside = self._here

    def _run(self, scale: float) -> Outcome:
        job, engine = self._job, self._engine
        if engine.lockstep or job.lockstep:
            self._keep_in_step(self._count(flags=notes.ASKS))
        rehearsed = self._rehearse() if job.rehearse and job.cut.most > 1 else None
        engine.begin()
        index, last = 0, False
        while not last:
            last = index == self._last_round()
            with engine.round(last), self._leaving_no_trace(index >= len(self._slices)):
                forward = self._forward(index)
                if index == 0 or last or engine.sharded:
                    forward, total = self._count_after(forward, index, last)
                if index == 0:
                    estimates = self._estimates(total, last, rehearsed)
                if job.train:
                    # A collective in backward could fall between different buckets on two ranks.
                    early = last and not total.flags & ~notes.COMPILED
                    factor = functools.partial(estimates.factor, scale)
                    with self._inside:
                        engine.backward(forward, factor, total.used if early else None)
                del forward
            index += 1
        return self._sum(total, estimates, scale)

    def _last_round(self) -> int:
        if self._engine.lockstep:
            return (self._rounds or 1) - 1
        # With slices, ranks count in their first round and in their last, so each needs two.
        return min(self._job.cut.most, max(2, len(self._slices), self._rounds or 0)) - 1

    # Forward.

    def _forward(self, index: int, answers: Answers | None = None) -> Forward | None:
        """With `answers`, it is a rehearsal, which runs a wrapper only if that holds the model."""
        job, stands_in = self._job, index >= len(self._slices)
        if stands_in and (self._spare is None or index >= (self._rounds or 0)):
            return None
        assert self._spare is not None
        (batch, rows), rank = self._spare if stands_in else (self._slices[index], self._group.rank)
        rehearsing, sliced, sharded = answers is not None, job.cut.most > 1, self._engine.sharded
        answers = answers or (self._replay.answers(learning=False) if sliced else None)

        def place() -> tuple[int, int]:
            gathers = bool(self._flags & notes.GATHERS)
            return job.posing(index, gathers) if job.posing else (rank, self._group.size)

        view = Slice(place, stands_in, functools.partial(self._on_collective, answers), [])
        # A slice may be run again, so a loss that changes it in place must get a copy.
        batch = tree.map_tensors(Tensor.clone, batch) if sliced else batch

        def call(given: Any) -> tuple[Output, list[Root]]:
            size = rows if given is batch or job.cut.unclear else self._recount(given, rows)
            output = self._call_loss(given, size, view)
            if answers:
                answers.close()
            if stands_in:
                # FSDP needs its backward to reach all that a real slice's does.
                return output, answers.zero_roots(output.value) if answers and sharded else []
            roots = self._take(output, size, given, index)
            return output, roots + (self._replay.roots(answers, index) if answers else [])

        rng.reseed(*job.seed(index))
        if rehearsing and not sharded:
            return Forward(call(batch)[1], Graph([], False))
        forward = self._engine.forward(call, batch, view)
        if not stands_in:
            self._flags |= notes.UNSURE * forward.graph.opaque
            self._used |= forward.used
            if forward.used.bit_count() < len(forward.graph.leaves):
                mistakes.check_leaves(forward.graph.leaves, job.replica)
        return forward

    def _call_loss(self, batch: Any, rows: int, view: Slice) -> Output:
        job, here, shortcut = self._job, self._here, self._job.shortcut
        trace = None if shortcut.usable else Trace(self._on_distributed)
        try:
            self._inside = Context(here.settings, here.run, here.call, view)
            with self._inside:
                result = traced(job.fn, job.replica.model, own_dicts(batch), trace)
        except Exception as error:
            if not job.cut.unclear:
                slices, ranks = len(self._slices), self._group.size
                mistakes.note_rows(error, batch, rows, job.cut.rows, slices, ranks)
            raise
        made = shortcut if trace is None else Scalars(trace.events, rows)
        self._flags |= notes.COMPILED * made.compiled
        output = loss.read(result, made, lambda: rows, job.train)
        if trace is None and shortcut.failed:
            self._flags |= notes.UNTRACED
        elif trace and list(output.scalars) == [LOSS] and not (self._flags or job.posing):
            shortcut.learn(*output.scalars[LOSS])
        if output.scalars and job.cut.unclear:
            raise job.cut.unclear
        return output

    def _recount(self, batch: Any, rows: int) -> int:
        """The rows of a batch that a wrapper has rebuilt or scattered."""
        try:
            return self._here.settings.rows.count(batch, rows)
        except UnclearRows:
            return self._here.settings.rows.count(batch)

    def _take(self, output: Output, rows: int, batch: Any, index: int) -> list[Root]:
        """Add a slice's output to this rank's account, and return the roots of its loss."""
        if self._kind not in (Kind.NONE, output.kind):
            sides = f"{self._kind} for one slice", f"{output.kind} for another"
            raise TypeError(notes.mixed_kinds(*sides))
        self._job.watch(index, output)
        self._kind, self._seen = output.kind, self._seen + rows
        for name, metric in output.metrics.items():
            self._metrics.setdefault(name, None)
            if metric is not None:
                metrics.merge_into(self._metrics, {name: metric})
        roots = self._counts.add(
            output.scalars, Seen(batch, rows, bool(self._flags & notes.GATHERS))
        )
        if output.value is None or output.kind is Kind.SCALAR:
            return roots
        if output.count is not None and index == 0 and len(self._slices) > 1:
            mistakes.check_count(self._here, batch, output.count)
        return self._counts.add_declared(output.value, output.count, rows)

    def _leaving_no_trace(self, wanted: bool) -> contextlib.AbstractContextManager[Any]:
        """A stand-in or a rehearsal must not change the buffers."""
        return self._job.replica.restoring_buffers() if wanted else contextlib.nullcontext()

    # Collectives inside the loss.

    def _on_collective(self, answers: Answers | None, name: str, values: list[Any]) -> Any:
        """The result, or None if the ranks are to make the collective now."""
        self._flags |= notes.GATHERS
        if answers is not None:
            mistakes.check_can_be_replayed(name, self._job.cut.most)
            return answers(name, values)
        if self._rounds is None:
            self._keep_in_step(self._count(flags=notes.ASKS))
        return None

    def _on_distributed(self) -> None:
        self._flags |= notes.DISTRIBUTED
        if self._rounds is None and not self._seen and self._job.posing is None:
            self._keep_in_step(self._count(flags=notes.ASKS))

    def _keep_in_step(self, by_rank: Notes) -> None:
        """Agree on the number of rounds, and lend a slice to the ranks that have none."""
        self._rounds = max(note.slices for note in by_rank)
        lenders = [rank for rank, note in enumerate(by_rank) if note.slices]
        if 0 < len(lenders) < len(by_rank):
            mine = self._spare if self._group.rank == lenders[0] else None
            lent = self._group.gather_objects("lending a slice", mine)[lenders[0]]
            self._spare = self._spare or to_device(lent, self._here.run.device)

    # Count.

    def _count(
        self, forward: Forward | None = None, *, flags: int = 0, final: bool = False
    ) -> Notes:
        """Every rank's note. Only a `final` count waits for a device."""
        counts, changed = self._counts, 0
        if final:
            counts.tallies = tally.read(counts.tallies)
            changed = self._job.changed_buffers() if self._slices else 0
        mine = Note(
            *(int(self._kind), len(self._slices), self._job.cut.rows, self._seen),
            *(counts.tallies if final else tally.unread(counts.tallies), counts.layouts),
            *(self._engine.footprint(forward), self._used, changed, self._flags | flags),
        )
        return notes.exchanged(mine, self._group, self._job.name)

    def _count_after(
        self, forward: Forward | None, index: int, final: bool
    ) -> tuple[Forward | None, Note]:
        by_rank = self._count(forward, final=final)
        if any(note.flags & notes.ASKS for note in by_rank):
            # Another rank is waiting in its loss, so this one stands in if it has no slice.
            self._keep_in_step(by_rank)
            forward = forward or self._forward(index)
            by_rank = self._count(forward, final=final)
        return forward, by_rank.total

    def _copies(self, total: Note) -> int:
        return self._group.size if self._here.call.replicated and total.seen == total.rows else 1

    def _estimates(self, total: Note, final: bool, rehearsed: Note | None) -> Denominators:
        """What to divide by in backward, so that gradients have about their right size."""
        if final:
            return Denominators.true(total, self._copies(total))
        estimates = Denominators.estimated(total)
        if rehearsed is None:
            return estimates
        # Estimates are kept where they serve, so that a rehearsal does not change the last bits.
        true = Denominators.true(rehearsed, self._copies(rehearsed))
        return true if self._replay.in_use or not estimates.correction(true) else estimates

    def _rehearse(self) -> Note:
        """Run the slices without a backward, until counts and collectives are known."""
        denominators: dict[Key, float] = {}
        apart = Group() if self._here.call.replicated else self._group
        while True:
            with self._leaving_no_trace(True):
                for index in range(max(len(self._slices), self._rounds or 0)):
                    self._rehearse_slice(index, denominators)
            total = self._count(final=True).total
            self._begin()
            before = denominators
            denominators = Denominators.true(total, self._copies(total)).by_key
            if self._replay.settle(apart, before == denominators):
                return total

    def _rehearse_slice(self, index: int, denominators: dict[Key, float]) -> None:
        answers, forward = self._replay.answers(learning=True), None
        try:
            with captured.restored(self._job.fn):
                forward = self._forward(index, answers)
        except Exception:
            # It may have failed only on a stand-in for a result. If not, the real pass will too.
            if not answers.calls:
                raise
        if index < len(self._slices):
            with self._inside:
                self._replay.learn(answers, forward.roots if forward else [], denominators)
        self._engine.release()

    # Sum.

    def _sum(self, total: Note, estimates: Denominators, scale: float) -> Outcome:
        job, engine, copies = self._job, self._engine, self._copies(total)
        values = self._reported(total, copies)
        if not job.train:
            engine.release()
            return Outcome(total, {}, values, copies)
        if total.flags & notes.UNSURE:
            self._used = engine.touched(self._used) if self._slices else 0
            total = total._replace(used=self._count().total.used)
        exact = self._last_round() == 0  # Then the first count was the last.
        true = estimates if exact else Denominators.true(total, copies)
        grads, ratio = engine.finish(total.used), 1 if exact else estimates.correction(true)
        guessed = total.flags & notes.GATHERS and job.cut.most > 1 and not self._replay.in_use
        if ratio is None or guessed:
            return Outcome(total, None, values, copies)
        if ratio != scale:
            dtensor.scale_(grads.values(), ratio / scale)
        return Outcome(total, grads if true.count_anything else {}, values, copies)

    def _reported(self, total: Note, copies: int) -> metrics.Metrics:
        values: metrics.Metrics = {}
        for name, metric in self._metrics.items():
            if metric is None or (name != LOSS and (name,) in self._counts.tallies):
                scalar = self._counts.metric(name, total.tallies, copies)
                metrics.merge_into(values, {name: scalar})
            if metric is not None:
                metrics.merge_into(values, {name: metric})
        if total.kind != Kind.NONE and LOSS not in values:
            values[LOSS] = metrics.Sum(0.0) if total.kind == Kind.SUM else metrics.Mean(0.0, 0)
        if total.seen == total.rows:
            return values
        if not self._here.call.replicated or total.seen != self._job.cut.rows:
            raise RuntimeError(
                f"wrap_with: the wrapper was given {total.rows} rows and passed {total.seen} to "
                "the model. If it shares the batch out among ranks itself, give "
                "with_sharded_sampler replicate=True."
            )
        parts = self._group.gather_objects("the metrics of a scattering wrapper", values, "metrics")
        return metrics.merge_ranks(parts, replicated=False)
