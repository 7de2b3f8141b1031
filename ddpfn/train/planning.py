"""Keep a loss's plan from step to step, and run each batch until its plan stands.

The plans are tried from the cheapest. At first the rows are sorted by length into slices, each is
collated by itself, and each term is counted: Dealt. If the order of the rows matters, each rank
collates and cuts its own. If the `collate_fn` spoils that too, the global batch is collated whole:
In order. If the loss looks across rows, every rank runs it on the global batch: Whole.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import attrs
from torch import nn

from ddpfn.checks import collation, learning, splitting, telling
from ddpfn.checks.audit import audit
from ddpfn.checks.scratch import Scratch
from ddpfn.comm.group import Disagreement
from ddpfn.core.context import CollateWhole
from ddpfn.core.settings import LossFn
from ddpfn.gradients.buffers import BATCHNORM
from ddpfn.gradients.forecast import Forecast
from ddpfn.gradients.job import Job, Outcome
from ddpfn.gradients.notes import OTHER_FIELDS, REORDERED, Saw
from ddpfn.gradients.shortage import Shortage
from ddpfn.loss.plan import Plan
from ddpfn.loss.shortcut import Shortcut
from ddpfn.state.state import TrainState
from ddpfn.step import name_of
from ddpfn.util import arguments, captured, memo, schedule
from ddpfn.util.exceptions import SplitError


class CutAgain(BaseException):
    """The plan has refused the deal, so the share needs another cut. All ranks raise it."""


class Bench(NamedTuple):
    """What it takes to run a loss at one step."""

    job: Job
    state: TrainState
    #: One real pass under a plan.
    run: Callable[[Plan], Outcome]
    #: The spare model for audits, which is built only if there is one.
    scratch: Callable[[], Scratch]


class Planner:
    """There is one for each loss function on each rank."""

    def __init__(self, fn: LossFn, plan: Plan) -> None:
        self.name, self.plan, self.shortcut = name_of(fn), plan, Shortcut()
        #: The split batches so far, and how many there were at the last audit.
        self._batches = self._audited_at = 0
        self.has_repeated = False
        self.forecast: Forecast | None = None
        self._calls = 0
        #: The objects that it has captured and whose state it may change, such as metrics.
        self._stateful: list[Any] = []
        self.changes_its_batch = False
        self._wrapped: tuple[object, LossFn] | None = None

    @property
    def has_split(self) -> bool:
        return self._batches > 0 and self.plan.whole is None

    def wrapped(self, fn: LossFn, wraps: tuple[Callable[[LossFn], LossFn], ...]) -> LossFn:
        """`fn` inside the wraps of `with_loss`. The result is kept, since a wrap may compile."""
        if self._wrapped is None or self._wrapped[0] != (fn, wraps):
            self._wrapped = (fn, wraps), arguments.wrapped("with_loss", wraps, fn)
        return self._wrapped[1]

    def begin_batch(self) -> bool:
        """Whether to look at what this call changes, which is too slow for every one."""
        self._calls += 1
        return schedule.is_due(self._calls)

    def outcome(self, bench: Bench, is_watched: bool, is_recut: bool) -> Outcome:
        """A pass that is given up must leave no trace in the objects that the loss has captured.

        `is_recut`: the slices have just been made finer, which only an audit can vouch for.
        """
        if not (is_watched or self._stateful):
            return self._outcome(bench, is_recut)
        roots = [bench.job.fn] if is_watched else self._stateful
        with memo.restored(*roots, only_after=(Shortage, CutAgain, CollateWhole)) as before:
            if is_watched:
                self._stateful = list(filter(_has_state, before.seen.values()))
            group = bench.job.here.run.group
            # Ranks that are threads share those objects, so none may run before all have looked.
            if self._stateful and group.processes is not group:
                group.confirm(f"{bench.job.name}, noting what it has captured")
            return self._outcome(bench, is_recut)

    def _outcome(self, bench: Bench, is_recut: bool) -> Outcome:
        """Nearly always this is one pass. It is repeated only if it has changed the plan."""
        here, sliced, plan = bench.job.here, bench.job.cut.most > 1, self.plan
        if plan.in_order:
            raise CollateWhole("")
        may_split = sliced or (here.run.group.size > 1 and not here.call.replicated)
        may_audit, on_mesh = may_split and here.settings.audit, here.run.mesh is not None
        if may_audit and plan.group_size > 1 and _breaks_a_group(plan, bench.job):
            plan = self._made_exact(learning.with_a_broken_group(plan), bench)
        if is_audited := may_audit and (is_recut or schedule.is_due(self._batches + 1)):
            plan = self._audited(plan, bench, is_routine=not is_recut)
        tried: list[Plan] = []  # Plans that differ only in their evidence count as equal.
        while plan not in tried:
            tried.append(ran := plan)
            try:
                outcome = bench.run(ran)
            except Disagreement as error:
                if BATCHNORM not in str(error) or not may_audit or here.settings.local_statistics:
                    raise
                plan, is_audited = self._with_batchnorm_whole(ran, bench), True
                if plan == ran:
                    raise
                continue

            if (
                may_audit
                and OTHER_FIELDS in outcome.total.form
                and not here.settings.local_statistics
            ):
                self._collate_whole(telling.OTHER_FIELDS)
            if Saw.CHANGED_BATCH in outcome.total.saw:
                self.refuse_the_deal(telling.CHANGED_BATCH, bench.job)
            if Saw.METRIC_IN_ORDER in outcome.total.saw:
                if may_audit and not is_audited:  # The metric may tell only of shapes.
                    plan, is_audited = self._audited(plan, bench), True
                self.has_repeated = True
                if plan.shape_metrics == ran.shape_metrics:
                    self.refuse_the_deal(telling.METRIC_IN_ORDER, bench.job)
                continue

            # The pass may have cut a corner that this loss does not allow.
            if (plan := learning.with_more_care(ran, outcome)) is not ran:
                if may_audit and plan.compiled != ran.compiled:  # Its terms now have other keys.
                    plan, is_audited = self._audited(plan, bench), True
                continue

            # The loss may have changed its form, as when a term is switched on.
            if may_audit and outcome.was_split:
                if not is_audited and learning.is_unaudited(plan, outcome):
                    plan, is_audited = self._audited(plan, bench), True
                plan = learning.with_audited(plan, outcome) if is_audited else plan

            # The slices may have shown a fault that the audit's few rows did not.
            if plan.whole == ran.whole:
                plan = learning.after_pass(plan, outcome, on_mesh, here.call.collation is not None)
                plan = (
                    self._made_exact(plan, bench) if may_audit and plan.evidence.inexact else plan
                )

            if not learning.must_repeat(ran, plan, outcome, sliced):
                self.has_repeated |= len(tried) > 1
                self.plan, self._batches = plan, self._batches + outcome.was_split
                if plan.evidence.unchecked and may_audit and not here.settings.local_statistics:
                    telling.warn_of_unchecked(self.name, plan.evidence.unchecked, here.run)
                return outcome
        raise RuntimeError(
            "The terms of the loss change from one call to the next on the same rows, so they "
            "cannot be counted. Return ddpfn.Mean(total, count) or ddpfn.Sum(total)."
        )

    def _with_batchnorm_whole(self, plan: Plan, bench: Bench) -> Plan:
        """Some rank has skipped a BatchNorm layer that another has called."""
        if plan.whole is None:
            return self._made_exact(learning.with_a_skipped_batchnorm(plan), bench)
        return splitting.without_batchnorm(plan, bench.job.replica.model)

    def _audited(self, plan: Plan, bench: Bench, is_routine: bool = False) -> Plan:
        # A fault that only a routine audit finds may have been there since the last one.
        in_doubt = (self._batches - self._audited_at) * is_routine
        self._audited_at = self._batches
        if plan.whole is None:
            findings = audit(plan, bench.job, bench.state, bench.scratch())
            in_doubt *= not learning.shows_a_change(plan, findings)
            if findings:
                plan = learning.after_audit(plan, findings, bench.job.here.run.mesh is not None)
        return self._made_exact(plan, bench, in_doubt)

    def _made_exact(self, plan: Plan, bench: Bench, in_doubt: int = 0) -> Plan:
        """`plan`, or the cheapest after it that suits the evidence."""
        job, run = bench.job, bench.job.here.run
        has_passed = in_doubt > 0 and REORDERED in plan.evidence.form
        verdict = collation.on_a_deal(plan, job, bench.state, bench.scratch(), has_passed)
        if verdict and verdict.reason:
            if has_passed:
                telling.warn_of_earlier_steps(verdict.reason, in_doubt, run)
            self.refuse_the_deal(verdict.reason, job)
        if verdict:
            plan = attrs.evolve(plan, shape_metrics=plan.shape_metrics | verdict.shape_metrics)
        # A loss that calls torch.distributed would count its rows again on every rank.
        if job.here.settings.local_statistics or plan.lockstep:
            return plan
        if not verdict and (reason := collation.harm(plan, job, bench.state, bench.scratch())):
            if in_doubt:
                telling.warn_of_earlier_steps(reason, in_doubt, run)
            self._collate_whole(reason)
        if is_new := bool(plan.evidence.inexact):
            reason = telling.reason(self.name, plan.evidence.inexact)
            plan = learning.as_whole(plan, reason)
        if (before := plan.whole) is None:
            return plan
        calls, barred, clips = splitting.splittable(plan, job, bench.state, bench.scratch())
        if clips and run.group.size > 1:
            raise SplitError(f"{before.reason} {telling.WHOLE_AND_NOT_LINEAR}")
        plan = attrs.evolve(plan, backward_is_linear=False) if clips else plan
        whole = attrs.evolve(before, calls=calls)
        if in_doubt and is_new:
            telling.warn_of_earlier_steps(whole.reason, in_doubt, run)
        elif in_doubt and (names := sorted(barred & {name for name, _ in before.calls})):
            why = f"The module {names[0] or 'at the top'!r} no longer treats rows apart."
            telling.warn_of_earlier_steps(why, in_doubt, run)
        telling.remark_on(whole, run)
        return attrs.evolve(plan, whole=whole)

    def _collate_whole(self, reason: str) -> NoReturn:
        self.plan = attrs.evolve(self.plan, in_order=True)
        raise CollateWhole(reason)

    def refuse_the_deal(self, reason: str, job: Job) -> NoReturn:
        """What dealt slices have shown may not hold for others, so the plan starts afresh."""
        if job.here.call.places is not None:  # The ranks have the wrong rows.
            self._collate_whole(reason)
        if job.cut.order is not None:
            telling.remark_on_a_refused_deal(reason, job.here.run)
        self.plan = Plan(self.plan.parameter_shapes, deals=False)
        self._batches = self._audited_at = 0
        raise CutAgain


def _has_state(value: Any) -> bool:
    """Other than weights, which a loss may not change."""
    if isinstance(value, nn.Module):
        return (
            bool(list(value.buffers(recurse=False)))
            or hasattr(value, "metric_state")
            or memo.has_extra_state(value)
        )
    return isinstance(value, captured.Stateful)


def _breaks_a_group(plan: Plan, job: Job) -> bool:
    """It is asked before the pass, since the loss may fail on half a pair. A collective."""
    mine = any(rows % plan.group_size for _, rows in job.cut.slices)
    return job.here.run.group.any(f"{job.name}, checking its groups of rows", mine)
