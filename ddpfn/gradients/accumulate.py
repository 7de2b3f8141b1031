"""One pass of a loss function over a global batch, on one rank.

The rank cuts its share into slices and runs a forward and a backward on each. Ranks compare
`Note`s after the first forward and after the last, which gives every rank the global count.
A rank without rows normally runs nothing. Where the others need it, for a collective in the loss
or for a wrapper, it replays a borrowed slice that adds nothing.
"""

import contextlib
from typing import Any

from torch import Tensor

from ddpfn.core import context, metrics
from ddpfn.core.context import Context
from ddpfn.core.rows import UnclearRows, own_dicts, to_device
from ddpfn.core.settings import LossFn
from ddpfn.core.state import TrainState, adopted
from ddpfn.core.walks import evolved, template_of
from ddpfn.gradients import loss, mistakes
from ddpfn.gradients.buffers import warn_local
from ddpfn.gradients.loss import Kind, Term
from ddpfn.gradients.native import Engine, Forward, Grads
from ddpfn.gradients.notes import Note, mixed_kinds
from ddpfn.gradients.worker import Worker
from ddpfn.util import dtensor, rng


def run_pass(
    fn: LossFn, state: TrainState, batch: Any, here: Context, worker: Worker, scale: float | None
) -> tuple[TrainState, Grads, metrics.Metrics]:
    """The state with its new buffers, the global gradient, and this rank's metrics.

    The loss is multiplied by `scale` during backward. With None, it is only evaluated.
    """
    engine = worker.engine(state, here, train=scale is not None)
    state = adopted(state, worker.replica)
    once = Pass(worker.wrapped(fn, here), state, batch, here, worker, engine, scale is not None)
    buffers, grads = once.run(scale or 1.0)
    return (
        state if buffers is state.buffers else evolved(state, buffers=buffers),
        grads,
        once.metrics,
    )


class Pass:
    def __init__(
        self,
        fn: LossFn,
        state: TrainState,
        data: Any,
        here: Context,
        worker: Worker,
        engine: Engine,
        train: bool,
    ) -> None:
        self._fn, self._state, self._here, self._train = fn, state, here, train
        self._replica, self._engine, self._group = worker.replica, engine, here.run.group
        self._statistics, self._leftovers = worker.statistics, worker.leftovers
        self._micro = here.settings.micro_batches if train and not here.settings.plain else 1
        self._call = f"{'grad' if train else 'eval_step'} on {worker.name}"
        self._unclear: UnclearRows | None = None
        try:
            self._rows = here.count(data)
        except UnclearRows as error:
            if self._micro > 1:
                raise
            self._rows, self._unclear = 1, error  # It matters only if a scalar needs a weight.
        self._slices = here.settings.rows.slices(data, self._rows, self._micro, here.collated)
        self._spare = self._slices[0] if self._slices else None
        self._opened = False
        self._kind, self._certain = Kind.NONE, True
        self._seen, self._count, self._used = 0, 0.0, 0
        self._talks = False
        self.metrics: metrics.Metrics = {}
        # The `context.Slice` protocol.
        self.lender: int | None = None
        self.taps: list[Tensor] = []
        self._borrowed_from = self._group.rank

    def before_collective(self, name: str) -> None:
        if self._micro > 1:
            raise RuntimeError(
                f"{name} inside a loss needs all rows of the batch at once, but "
                f"with_no_sync({self._micro}) runs them in slices. Remove with_no_sync. A count "
                "can be taken with all_sum in the step, before grad."
            )
        self._talks = True
        if not self._opened:
            self._open(self._meet(asks=True))

    def _meet(
        self, forward: Forward | None = None, *, asks: bool = False, buffers: bool = False
    ) -> list[Note]:
        changed = 0
        if buffers and self._train and self._slices and self._state.buffers:
            changed = self._statistics.changed(self._state.buffers)
        mine = Note(
            *(asks, self._kind, self._certain, len(self._slices), self._rows, self._seen),
            *(self._count, self._engine.footprint(forward), self._used, changed),
        )
        if self._group.size == 1:
            return [mine]
        packed = mine.pack()
        self._group.record("control", len(packed))
        messages = self._group.exchange(self._call, packed)
        return [mine if data == packed else Note.unpack(data) for data in messages]

    def _open(self, notes: list[Note]) -> None:
        """Lend a slice to the ranks that have none."""
        self._opened = True
        lenders = [rank for rank, note in enumerate(notes) if note.slices]
        if 0 < len(lenders) < len(notes):
            mine = self._spare if self._group.rank == lenders[0] else None
            lent = self._group.gather_objects("lending a slice", mine)[lenders[0]]
            if not self._slices:
                self._spare = to_device(lent, self._here.run.device)
                self._borrowed_from = lenders[0]

    def _forward(self, index: int) -> Forward | None:
        stands_in = index >= len(self._slices)
        if stands_in and (self._spare is None or not self._opened):
            return None
        assert self._spare is not None
        data, rows = self._spare if stands_in else self._slices[index]
        here, state = self._here, self._state

        def call(given: Any) -> Term:
            size = rows if given is data or self._unclear else self._recount(given, rows)

            def weight() -> int:
                if self._unclear is not None:
                    raise self._unclear
                return size

            try:
                result = self._fn(self._replica.model, own_dicts(given))
            except Exception as error:
                if not self._unclear:
                    mistakes.note_rows(
                        error, given, size, self._rows, len(self._slices), self._group.size
                    )
                raise
            self._seen += 0 if stands_in else size
            term = loss.read(result, weight, self._train)
            if index == 0 and len(self._slices) > 1 and term.kind == Kind.MEAN:
                mistakes.check_count(here, given, term.count)
            return term

        self.lender = self._borrowed_from if stands_in else None
        self.taps = []
        # A teacher's own step never moves, and its noise must.
        step = state.step if self._train else max(state.step, here.call.clock)
        rng.reseed("loss", state.seed, step, here.call.idle, self._group.rank, index)
        forward = self._engine.forward(call, data, self.taps, stands_in)
        if not stands_in:
            self._tally(forward)
        return forward

    def _recount(self, data: Any, rows: int) -> int:
        """The rows of a batch that a wrapper has rebuilt or scattered."""
        try:
            return self._here.settings.rows.count(data, rows)
        except UnclearRows:
            return self._here.settings.rows.count(data)

    def _tally(self, forward: Forward) -> None:
        for term in forward.terms:
            if self._seen > 0 and self._kind not in (Kind.NONE, term.kind):
                raise TypeError(
                    mixed_kinds(f"{self._kind} for one slice", f"{term.kind} for another")
                )
            self._kind = term.kind
            self._count += term.count
            metrics.merge_into(self.metrics, term.metrics)
        self._certain = self._certain and not forward.graph.opaque
        self._used |= self._engine.used_by(forward.graph.leaves)
        foreign = (leaf for leaf in forward.graph.leaves if id(leaf) not in self._engine.bits)
        if any(map(template_of(self._state).is_original, foreign)):
            raise ValueError(mistakes.NOT_THE_ARGUMENT)

    def run(self, scale: float = 1.0) -> tuple[dict[str, Tensor], Grads]:
        """The new buffers, and the gradient on the global batch."""
        engine, replica, state = self._engine, self._replica, self._state
        replica.bind_params(state.params, trusted=self._here.call.sealed)
        replica.bind_buffers(state.buffers)
        replica.restore_modes()
        self._statistics.synchronise(self._here.settings.sync_batchnorm)
        engine.begin()
        self._leftovers.before_pass()
        with (
            contextlib.nullcontext() if self._train else replica.evaluating(state.params),
            replica.guarding(state.params),
            context.Context(self._here.settings, self._here.run, self._here.call, self),
        ):
            total, estimate = self._rounds(scale)
            layer = self._statistics.local_layer()
        copies, kind = self._check_rows(total), total.kind
        if kind != Kind.NONE and "loss" not in self.metrics:
            self.metrics["loss"] = metrics.Sum(0.0) if kind == Kind.SUM else metrics.Mean(0.0, 0)
        if total.slices > copies and layer is not None:
            warn_local(self._here, layer)
        if not self._train:
            engine.release()
            self._check_leftovers()
            return state.buffers, {}
        used, count = total.used, total.counted
        if self._count and not used and self.metrics["loss"].total != 0:
            raise ValueError(mistakes.NOT_THE_ARGUMENT)
        if kind == Kind.SUM and self._talks:
            mistakes.check_sum(self._here, self.metrics["loss"] if self._slices else None)
        grads = engine.finish(used)
        correction = estimate / (copies if kind == Kind.SUM else count or 1) / scale
        if correction != 1:
            dtensor.scale_(grads.values(), correction)
        buffers = state.buffers
        if buffers:
            buffers = self._statistics.reconciled(buffers, total.changed, self._rows, self._here)
        self._check_leftovers()
        return buffers, grads if count else {}

    def _check_leftovers(self) -> None:
        def trial(model: Any) -> tuple[Tensor | None, Any]:
            data, rows = self._slices[0]
            result = self._fn(model, own_dicts(data))
            term = loss.read(result, lambda: rows, self._train)
            return term.value, metrics.scalars(term.metrics)

        self._leftovers.after_pass(
            trial if self._slices else None, self._state, self._train, self._here
        )

    def _rounds(self, scale: float) -> tuple[Note, float]:
        """Run every slice. Returns the ranks' total, and what the gradients were divided by."""
        engine, estimate = self._engine, 1.0
        # With slices, all ranks meet in their first round and in their last, so each needs two.
        rounds = min(self._micro, max(2, len(self._slices)))
        if engine.lockstep:
            notes = self._meet(asks=True)
            self._open(notes)
            rounds, total = max(note.slices for note in notes), Note.total(notes)
        for index in range(rounds):
            last = index == rounds - 1
            with engine.round(last), self._guarding_buffers(index):
                forward = self._forward(index)
                if index == 0 or last or engine.sharded:
                    notes = self._meet(forward, buffers=last)
                    if any(note.asks for note in notes):  # Their loss has made a collective.
                        self._open(notes)
                        forward = forward or self._forward(index)
                        notes = self._meet(forward, buffers=last)
                    total = Note.total(notes)
                if index == 0:
                    estimate = total.estimate()
                if self._train:
                    # A collective in backward could fall between different buckets on two ranks.
                    early = last and total.certain and not self._talks
                    engine.backward(forward, scale / estimate, total.used if early else None)
                del forward
        if self._train and not total.certain:
            self._used = engine.touched(self._used) if self._slices else 0
            # Some rank could not see before its backward which parameters that would reach.
            total = total._replace(used=Note.total(self._meet()).used)
        return total, estimate

    def _guarding_buffers(self, index: int) -> contextlib.AbstractContextManager[Any]:
        """A stand-in must leave no trace in the buffers."""
        if index < len(self._slices) or not self._state.buffers or (index and not self._opened):
            return contextlib.nullcontext()
        stack = contextlib.ExitStack()
        saved = {name: t.clone() for name, t in self._replica.live_buffers().items()}
        stack.callback(self._replica.bind_buffers, saved)
        return stack

    def _check_rows(self, total: Note) -> int:
        """How many times the ranks together ran each row. A wrapper may have scattered them."""
        seen, rows, replicated = total.seen, total.rows, self._here.call.replicated
        if seen == rows:
            return self._group.size if replicated else 1
        if not replicated or seen != self._rows:
            raise RuntimeError(
                f"wrap_with: the wrapper was given {rows} rows and passed {seen} to the model. If "
                "it shares the batch out among ranks itself, give with_sharded_sampler "
                "replicate=True."
            )
        parts = self._group.gather_objects(
            "the metrics of a scattering wrapper", self.metrics, "metrics"
        )
        self.metrics = metrics.merge_ranks(parts, replicated=False)
        return 1
