"""Keep a loss's plan from step to step, and run each batch until its plan stands."""

from collections.abc import Callable

from ddpfn.checks import learning, telling
from ddpfn.checks.audit import Finding
from ddpfn.core.settings import LossFn
from ddpfn.gradients.job import Job, Outcome
from ddpfn.loss.plan import Plan
from ddpfn.loss.rules import LOSS
from ddpfn.loss.shortcut import Shortcut
from ddpfn.util import schedule

#: From a plan, what an audit finds on this step's rows.
Audit = Callable[[Plan], list[Finding]]


class Planner:
    """There is one for each loss function on each rank."""

    def __init__(self, fn: LossFn, plan: Plan) -> None:
        self.fn, self.plan, self.shortcut = fn, plan, Shortcut()
        self._split_batches = 0

    def outcome(self, job: Job, run: Callable[[Plan], Outcome], audit: Audit) -> Outcome:
        """Nearly always this is one pass. It is repeated only if it has changed the plan."""
        here = job.here
        may_split = job.cut.most > 1 or (here.run.group.size > 1 and not here.call.replicated)
        may_audit, on_mesh = may_split and here.settings.audit, here.run.mesh is not None

        def audited(plan: Plan) -> Plan:
            findings = audit(plan) if may_audit else []
            return learning.after_audit(plan, findings, on_mesh) if findings else plan

        plan, tried = self.plan, list[Plan]()
        is_due = schedule.is_due(self._split_batches + 1) and LOSS not in plan.evidence.inexact
        plan = audited(plan) if is_due else plan
        while plan not in tried:
            tried.append(ran := plan)
            outcome = run(ran)
            if (plan := learning.with_more_care(ran, outcome)) is not ran:
                plan = plan if plan.compiled == ran.compiled else audited(plan)
                continue
            is_unchecked = may_audit and outcome.was_split and not is_due
            if is_unchecked and (asking := learning.counting_an_extra_audit(plan, outcome.total)):
                plan, is_due = audited(asking), True
            plan = learning.after_pass(plan, outcome, on_mesh)
            stands = (
                plan.has_fixed_term_count == ran.has_fixed_term_count
                and learning.weights_stand(plan, outcome.total)
            )
            if stands and outcome.grads is not None:
                self.plan = plan
                self._split_batches += outcome.was_split
                if plan.evidence.inexact and outcome.was_split and here.settings.audit:
                    telling.warn_of(self.fn, plan.evidence.inexact, here.run)
                return outcome
        raise RuntimeError(
            "The terms of the loss change from one call to the next on the same rows, so they "
            "cannot be counted. Return ddpfn.Mean(total, count) or ddpfn.Sum(total)."
        )
