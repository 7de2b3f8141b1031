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
from ddpfn.gradients.job import Cut, Job, Outcome, Routine
from ddpfn.gradients.loss import Kind
from ddpfn.gradients.native import Grads
from ddpfn.gradients.routine import repeat
from ddpfn.gradients.rules import LOSS
from ddpfn.gradients.terms import Scalars
from ddpfn.gradients.worker import Worker
from ddpfn.util import captured, dtensor, tree

# Each repeat follows something newly learnt about the loss, of which there is little to learn.
_MOST_PASSES = 8


def run_pass(
    fn: LossFn, state: TrainState, share: Any, here: Context, worker: Worker, scale: float | None
) -> tuple[TrainState, Grads, metrics.Metrics]:
    """The state with its new buffers, the global gradient, and this rank's metrics.

    The loss is multiplied by `scale` during backward. With None, it is only evaluated.
    """
    train, settings, rank = scale is not None, here.settings, here.run.group.rank
    engine, known = worker.engine(state, here, train), worker.knowledge(fn, here, train)
    state, wrapped = adopted(state, worker.replica), worker.wrapped(fn, here)
    # An optimizer or a step hook of the user's may keep a gradient, or give it other memory.
    engine.fleeting = here.call.sealed and settings.spy is None and worker.replica.stepper.is_plain
    if train and worker.replica.pinned and here.call.sealed and is_private(state):
        worker.replica.house(state.params)
    cut = Cut.of(share, settings.micro_batches if train and not settings.plain else 1, here)
    # A model that is only evaluated never changes its step, so its seed follows the run's clock.
    step = state.step if train else max(state.step, here.call.clock)
    may_split = cut.most > 1 or (here.run.group.size > 1 and not here.call.replicated)
    may_audit, on_mesh = may_split and settings.audit, here.run.mesh is not None

    buffers = state.buffers if train else {}

    def job() -> Job:
        return Job(
            fn=wrapped,
            replica=worker.replica,
            engine=engine,
            rules=known.rules,
            cut=cut,
            train=train,
            name=f"{'grad' if train else 'eval_step'} on {worker.name}",
            seed=lambda index: ("loss", state.seed, step, here.call.idle, rank, index),
            rehearse=known.rehearse,
            lockstep=known.lockstep,
            grain=known.grain,
            shortcut=known.shortcut,
            changed_buffers=lambda: worker.statistics.changed(buffers) if buffers else 0,
        )

    def run_audit() -> None:
        if findings := audit(job(), share, state, here, worker.scratch):
            known.learn_from_audit(findings, on_mesh)
            worker.replica.written |= any(finding.writes for finding in findings)

    if audited := may_audit and known.audit_is_due:
        run_audit()
    last, known.routine = None if audited or scale != 1 else known.routine, None
    for _ in range(_MOST_PASSES):
        outcome, last = _bound_pass(job(), last, state, here, worker, scale or 1.0), None
        total, steady = outcome.total, dict(known.rules.steady)
        split = total.slices > outcome.copies
        if total.flags & notes.UNTRACED:
            continue
        if outcome.grads and _spoilt_by_an_empty_slice(outcome.grads, total, here):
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
            known.routine = None if audited else outcome.routine
            break
    else:
        raise RuntimeError(
            "The terms of the loss change from one call to the next on the same rows, so they "
            "cannot be counted. Return ddpfn.Mean(total, count) or ddpfn.Sum(total)."
        )
    if train:
        _check_loss(outcome, cut, here)
        if state.buffers:
            new = worker.statistics.reconciled(state.buffers, total.changed, cut.rows, here)
            state = state if new is state.buffers else evolved(state, buffers=new)
    if not known.lockstep:
        trial = (lambda model: _trial(wrapped, model, cut, train)) if cut.slices else None
        worker.leftovers.after_pass(trial, state, train, here)
    known.end_step(here.run, split, settings.audit)
    return state, outcome.grads, outcome.metrics


def _bound_pass(
    job: Job, last: Routine | None, state: TrainState, here: Context, worker: Worker, scale: float
) -> Outcome:
    replica, params = worker.replica, params_of(state)
    # Only an update in place is shared.
    shared = job.train and worker.shared.common and here.call.sealed and is_private(state)
    saved = state.opt_state if shared else None
    job.engine.in_parts = worker.shared.in_parts(params, saved, here) if saved else ()
    replica.bind_params(params, trusted=here.call.sealed)
    replica.bind_buffers(state.buffers, trusted=here.call.sealed)
    replica.restore_modes()
    worker.statistics.before_pass(here, job.train)
    worker.leftovers.before_pass()
    mode = contextlib.nullcontext() if job.train else replica.evaluating(params)
    with mode, replica.guarding(params):
        if last is not None and last.outline == job.outline(here):
            outcome = repeat(last, job, here)
        else:
            outcome = Pass(job, here).run(scale)
        layer = worker.statistics.local_layer()
    if layer is not None and outcome.total.slices > outcome.copies:
        warn_local(here, layer)
    return outcome


def _spoilt_by_an_empty_slice(grads: Grads, total: notes.Note, here: Context) -> bool:
    """A collective, since a rank may have only its part of a sum."""
    hollow = any(tally.hollow for tally in total.tallies.values())
    return hollow and here.run.group.any("an empty slice", not dtensor.all_finite(grads.values()))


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
