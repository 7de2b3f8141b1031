"""What surrounds a pass: binding the state to the working copy, and taking its new buffers."""

import contextlib
import functools
from typing import Any

from ddpfn import metrics
from ddpfn.core.context import Context
from ddpfn.core.settings import LossFn
from ddpfn.gradients import mistakes
from ddpfn.gradients.buffers import names_of
from ddpfn.gradients.cut import Cut, cut_of
from ddpfn.gradients.engine import Grads
from ddpfn.gradients.forecast import Sequence
from ddpfn.gradients.job import Job, Outcome
from ddpfn.gradients.run import run
from ddpfn.gradients.shortage import Shortage
from ddpfn.loss.plan import Plan
from ddpfn.state import optim
from ddpfn.state.state import TrainState, adopted
from ddpfn.state.walks import evolved, is_private, params_of
from ddpfn.train import limits
from ddpfn.train.planning import Bench, CutAgain, Planner
from ddpfn.train.worker import Worker, Wrt

_NOTHING, _NOT_YET_CUT = contextlib.nullcontext(), Cut([], 0, 1)


def run_pass(
    fn: LossFn,
    state: TrainState,
    share: Any,
    here: Context,
    worker: Worker,
    scale: float | None,
    wrt: Wrt = None,
) -> tuple[TrainState, Grads, metrics.Metrics]:
    """The state with its new buffers, the global gradient, and this rank's metrics.

    The loss is multiplied by `scale` during backward. With None, it is only evaluated.
    """
    train, settings, replica = scale is not None, here.settings, worker.replica
    engine, planner = worker.engine(state, here, train), worker.planner(fn, here, train, wrt)
    if replica.wrapper_owns_params:
        state = adopted(state, replica)
        if train and here.call.is_built_in and is_private(state):
            replica.alias_wrapper_params(params_of(state))
    # An optimizer or a step hook of the user's may keep a gradient, or give it other memory.
    unseen = here.call.is_built_in and settings.spy is None
    engine.may_reuse_grad_memory = unseen and replica.stepper.is_plain
    # A model that is only evaluated never changes its step, so its seed follows the run's clock.
    step = state.step if train else max(state.step, here.call.clock)
    seed, buffers = state.seed, state.buffers if train and replica.buffers else {}
    job = Job(
        fn=planner.wrapped(fn, settings.loss_wraps) if settings.loss_wraps else fn,
        share=share,
        cut=_NOT_YET_CUT,
        here=here,
        replica=replica,
        engine=engine,
        scale=scale,
        name=f"{worker.names[train]}, wrt {', '.join(wrt)}" if wrt else worker.names[train],
        step=state.step,
        wrt=worker.selected(wrt),
        seed=lambda rank, index: ("loss", seed, step, here.call.idle, rank, index),
        shortcut=planner.shortcut,
        changed_buffers=lambda: worker.statistics.changed(buffers) if buffers else 0,
    )
    sequence, forecast = here.run.kept.get(Sequence, None, Sequence), planner.forecast
    if forecast is not None and sequence.expects(job.name, forecast):
        job = job._replace(forecast=forecast)
    job, outcome = _cut_and_run(job, state, worker, planner)
    if train and here.run.group.size > 1:
        planner.forecast = outcome.forecast
        sequence.note(job.name, outcome.total.used)
    here.call.used_deal.append(job.deals)
    assert outcome.grads is not None
    if train:
        mistakes.check_loss(job, outcome)
    if buffers:
        new = worker.statistics.reconciled(buffers, outcome.total.changed, job.cut.rows, here)
        state = state if new is buffers else evolved(state, buffers=new)
    grads = outcome.grads
    if job.wrt is not None:
        grads = {name: grad for name, grad in grads.items() if name in job.wrt}
    return state, grads, outcome.metrics


def _cut_and_run(
    job: Job, state: TrainState, worker: Worker, planner: Planner
) -> tuple[Job, Outcome]:
    """Nearly always the first cut stands. A deal may be refused, or a slice may not fit."""
    here, known = job.here, worker.slice_limits(job.here)
    key, shortage = f"{planner.name} in {job.name}", None

    def why_fixed() -> str | None:
        why = limits.why_ranks_cannot_meet(here, planner.plan, job.engine.lockstep)
        return why or limits.why_slices_are_fixed(here, worker.statistics, job.train)

    limit = known[key] if key in known and not why_fixed() else None
    is_watched = planner.begin_batch()
    while True:
        deals = planner.plan.deals and here.call.deal is not None
        cut = cut_of(job.share, here, job.train, deals, limit, planner.plan.group_size)
        job = job._replace(cut=cut, deals=deals)
        bench = Bench(
            job, state, functools.partial(_run_on, state, job, worker), lambda: worker.scratch
        )
        before = limits.marks(job.share, by_value=is_watched)
        planner.has_repeated |= limit is not None
        try:
            outcome = planner.outcome(bench, is_watched, is_recut=shortage is not None)
            break
        except CutAgain:
            continue
        except Shortage as raised:
            lost = Shortage(raised.reports, raised.own)  # Without the frames that it has left.
        if failed := [one.text for one in lost.reports if not one.is_out_of_memory]:
            # If the deal is not the cause, the error comes again.
            with contextlib.suppress(CutAgain):
                planner.refuse_the_deal(f"The loss failed on sorted rows, with {failed[0]}.", job)
            continue
        changed = planner.changes_its_batch or before != limits.marks(job.share, is_watched)
        shortage, limit = lost, limits.finer(lost, job, limit, why_fixed(), changed)
    if is_watched:
        planner.changes_its_batch = before != limits.marks(job.share, by_value=True)
    if shortage is not None and limit is not None:
        known[key] = limit
        limits.announce(shortage, job)
    return job, outcome


def _run_on(state: TrainState, job: Job, worker: Worker, plan: Plan) -> Outcome:
    """Point the working copy at `state`, and run one pass."""
    replica, params, here = worker.replica, params_of(state), job.here
    replica.bind_params(params, trusted=here.call.is_built_in)
    if replica.buffers:
        replica.bind_buffers(state.buffers, trusted=here.call.is_built_in)
    if replica.stepper.schedules_the_model and state.opt_state is not None:
        optim.write_schedulers(state.opt_state, replica.stepper.chain)
    worker.statistics.before_pass(here, job.train)
    replica.restore_modes()
    why_apart = limits.why_ranks_cannot_meet(here, plan, job.engine.lockstep)
    with (
        _NOTHING if job.train else replica.evaluating(params),
        # A wrapper waits for every gradient, so there the others are made, and then dropped.
        _NOTHING if job.wrt is None or job.engine.lockstep else replica.differentiating(job.wrt),
        limits.explaining(why_apart),
    ):
        replica.watch(params)
        may_guess = plan.backward_is_linear and not (why_apart or plan.rehearses)
        forecast = job.forecast if may_guess else None
        outcome = run(plan, job._replace(shares_shortages=why_apart is None, forecast=forecast))
        replica.check_unchanged()
    changed = outcome.total.changed
    return outcome._replace(written=names_of(changed, replica)) if changed else outcome
