"""What surrounds a pass: binding the state, the audit, running it again, and the buffers."""

import contextlib
from typing import Any

from torch import Tensor

from ddpfn.core import metrics
from ddpfn.core.context import Context
from ddpfn.core.rows import own_dicts
from ddpfn.core.settings import LossFn
from ddpfn.core.state import TrainState, adopted
from ddpfn.core.walks import evolved, is_private, params_of
from ddpfn.gradients import loss, mistakes, notes
from ddpfn.gradients.accumulate import Pass
from ddpfn.gradients.audit import audit
from ddpfn.gradients.buffers import warn_local
from ddpfn.gradients.job import Cut, Job, Outcome
from ddpfn.gradients.knowledge import Knowledge
from ddpfn.gradients.loss import Kind
from ddpfn.gradients.native import Grads
from ddpfn.gradients.rules import LOSS
from ddpfn.gradients.terms import Scalars
from ddpfn.gradients.worker import Worker
from ddpfn.util import captured, dtensor, tree

# Each repeat follows something newly learnt about the loss, of which there is little to learn.
_MOST_PASSES = 8
_TRAINING = contextlib.nullcontext()


def run_pass(
    fn: LossFn,
    state: TrainState,
    share: Any,
    here: Context,
    worker: Worker,
    scale: float | None = 1.0,
) -> tuple[TrainState, Grads, metrics.Metrics]:
    """The state with its new buffers, the global gradient, and this rank's metrics.

    The loss is multiplied by `scale` during backward. With None, it is only evaluated.
    """
    train, settings, replica = scale is not None, here.settings, worker.replica
    engine, known = worker.engine(state, here, train), worker.knowledge(fn, here, train)
    if replica.pinned:
        state = adopted(state, replica)
        if train and here.call.sealed and is_private(state):
            replica.house(params_of(state))
    # An optimizer or a step hook of the user's may keep a gradient, or give it other memory.
    unseen = here.call.sealed and settings.spy is None
    engine.may_reuse_grad_memory = unseen and replica.stepper.is_plain
    cut = Cut.of(share, settings.micro_batches if train and not settings.plain else 1, here)
    # A model that is only evaluated never changes its step, so its seed follows the run's clock.
    step = state.step if train else max(state.step, here.call.clock)
    seed, buffers = state.seed, state.buffers if train and replica.buffers else {}
    job = Job(
        worker.wrapped(fn, here) if settings.loss_wraps else fn,
        replica,
        engine,
        known.rules,
        cut,
        train,
        worker.names[train],
        lambda index: ("loss", seed, step, here.call.idle, here.run.group.rank, index),
        known.shortcut,
        lambda: worker.statistics.changed(buffers) if buffers else 0,
    )
    outcome = _learning_passes(job, state, share, here, worker, known, scale or 1.0)
    assert outcome.grads is not None
    if buffers:
        new = worker.statistics.reconciled(buffers, outcome.total.changed, cut.rows, here)
        state = state if new is buffers else evolved(state, buffers=new)
    if not known.lockstep and worker.leftovers.count_pass(train):
        trial = (lambda model: _trial(job.fn, model, cut, train)) if cut.slices else None
        worker.leftovers.check(trial, state, train, here)
    known.end_step(here.run, outcome.total.slices > outcome.copies, settings.audit)
    return state, outcome.grads, outcome.metrics


def _may_audit(cut: Cut, here: Context) -> bool:
    may_split = cut.most > 1 or (here.run.group.size > 1 and not here.call.replicated)
    return may_split and here.settings.audit


def _learning_passes(
    first: Job,
    state: TrainState,
    share: Any,
    here: Context,
    worker: Worker,
    known: Knowledge,
    scale: float,
) -> Outcome:
    """Run passes until one teaches nothing that changes it."""
    may_audit, on_mesh = _may_audit(first.cut, here), here.run.mesh is not None

    def job() -> Job:
        return first._replace(rehearse=known.rehearse, lockstep=known.lockstep, grain=known.grain)

    def run_audit() -> None:
        if findings := audit(job(), share, state, here, worker.scratch):
            known.learn_from_audit(findings, on_mesh)

    if audited := may_audit and known.audit_is_due:
        run_audit()
    for _ in range(_MOST_PASSES):
        outcome = _bound_pass(job(), state, here, worker, scale)
        total, steady = outcome.total, dict(known.rules.steady)
        split = total.slices > outcome.copies
        if total.flags & notes.UNTRACED:
            continue
        if outcome.grads and _spoilt_by_an_empty_slice(outcome.grads, total):
            known.rules.patient = True
            continue
        if total.flags & notes.COMPILED and split and not known.rules.compiled:
            known.rules.compiled = True
            run_audit() if may_audit else None
            continue
        if may_audit and split and not audited and known.wants_an_audit_after(total):
            audited = True
            run_audit()
        again = known.learn_from_pass(total, split, on_mesh) or steady != known.rules.steady
        known.rehearse |= outcome.grads is None
        if outcome.grads is not None and not again:
            break
    else:
        raise RuntimeError(
            "The terms of the loss change from one call to the next on the same rows, so they "
            "cannot be counted. Return ddpfn.Mean(total, count) or ddpfn.Sum(total)."
        )
    if first.train:
        _check_loss(outcome, first.cut, here)
    return outcome


def _bound_pass(
    job: Job, state: TrainState, here: Context, worker: Worker, scale: float
) -> Outcome:
    replica, params, sealed = worker.replica, params_of(state), here.call.sealed
    replica.bind_params(params, trusted=sealed)
    if replica.buffers:
        replica.bind_buffers(state.buffers, sealed)
    worker.statistics.before_pass(here, job.train)
    replica.restore_modes()
    worker.leftovers.before_pass()
    with _TRAINING if job.train else replica.evaluating(params):
        replica.watch(params)
        outcome = Pass(job, here).run(scale)
        replica.check_unchanged()
        layer = worker.statistics.local_layer()
    if layer is not None and outcome.total.slices > outcome.copies:
        warn_local(here, layer)
    return outcome


def _spoilt_by_an_empty_slice(grads: Grads, total: notes.Note) -> bool:
    had_zero_count = any(tally.hollow for tally in total.tallies.values())
    return had_zero_count and not dtensor.all_finite(grads.values())


def _check_loss(outcome: Outcome, cut: Cut, here: Context) -> None:
    total, mine = outcome.total, outcome.metrics.get(LOSS)
    if not total.used and mine is not None and cut.slices and mine.total != 0:
        raise ValueError(mistakes.NOT_THE_ARGUMENT)
    if total.kind == Kind.SUM and total.flags & notes.GATHERS and cut.most == 1:
        mistakes.check_sum(here, mine if cut.slices else None)


def _trial(fn: LossFn, model: Any, cut: Cut, train: bool) -> tuple[Tensor | None, dict[Any, Any]]:
    """The loss and the scalars of another copy of the model, on the first slice."""
    batch, rows = cut.slices[0]
    with captured.restored(fn):
        result = fn(model, own_dicts(tree.map_tensors(Tensor.clone, batch)))
        output = loss.read(result, Scalars([]), lambda: rows, train)
    plain = {name: metrics.values.wide(value) for name, (value, _) in output.scalars.items()}
    return output.value, metrics.scalars(output.metrics) | plain
