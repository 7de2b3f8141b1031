"""What one rank's backwards divide the terms by, and how that is corrected once all have counted.

Three numbers stand for each denominator. The rank divides by its own estimate. Before the sum it
corrects its gradient to the number that is common to all ranks, and after the sum to the true one.
"""

from collections.abc import Callable

from ddpfn.gradients.denominators import Denominators, keys_of_the_loss
from ddpfn.gradients.job import Job
from ddpfn.gradients.notes import Early, Note
from ddpfn.loss.plan import Plan
from ddpfn.loss.rules import Key
from ddpfn.loss.tally import Tallies


class Dividing:
    def __init__(self, plan: Plan, job: Job) -> None:
        self._job, self._group = job, job.here.run.group
        #: None unless a backward has come, or is to come, before the count.
        self.estimates: Denominators | None = None
        #: What the forecast says, while this rank's slices have kept to it.
        self.early: Early | None = None
        self._true: Denominators | None = None
        # A wrapper's sum cannot be corrected by rank, and under Whole all ranks know the counts.
        self._rounds = plan.backward_is_linear and not job.engine.lockstep and job.answer is None
        #: What backward multiplies the loss by.
        self.scale = job.scale
        # The engine makes up for a wrapper's mean, so a clip would meet too large a gradient.
        # The audit cannot see one that only large shards' gradients pass.
        may_clip = job.engine.sharded or plan.backward_is_linear is False
        if job.scale and job.engine.lockstep and may_clip:
            self.scale = job.scale / self._group.size

    def copies(self, total: Note) -> int:
        """How many times the ranks together have run each row."""
        all_ran_all = self._job.here.call.replicated and total.rows_run == total.rows
        return self._group.size if all_ran_all else 1

    def true(self, total: Note) -> Denominators:
        if self._true is None or self._true.total is not total:
            self._true = Denominators.true(total, self.copies(total))
        return self._true

    def rounded(self, denominators: Denominators) -> Denominators:
        rows = denominators.total.loaded or denominators.total.rows
        return denominators.rounded(rows) if self._rounds and rows else denominators

    def follow_the_forecast(self, own_note: Callable[[], Note]) -> None:
        """After the first forward, if that has made the one term that was forecast."""
        if (forecast := self._job.forecast) is not None and not self._group.has_left_sums:
            early = forecast.early(self._job.here.call.total)
            estimates = Denominators({early.key: early.divisor}, own_note())
            if estimates.only_key == early.key:
                self.estimates, self.early = estimates, early

    def used_estimates(self, own: Tallies) -> dict[Key, float]:
        """Those that this rank's `own` terms have been divided by."""
        if self.estimates is None:
            return {}
        keys = keys_of_the_loss(own)
        return self.estimates.for_terms(key for key in own if key in keys)

    def common(self, total: Note) -> Denominators:
        """What the ranks' sum is to have been divided by."""
        true = self.true(total)
        if total.early:
            return true.scaled(*min(total.early, key=repr)[:2])
        return self.rounded(true) if self._group.size > 1 else true

    def correct(self, total: Note, used: dict[Key, float]) -> float | None:
        """Have the engine correct the estimates that were `used`. Returns what its sum needs then.

        That is None if some rank's terms would need different corrections.
        """
        true, engine = self.true(total), self._job.engine
        if engine.lockstep:
            return true.correction(self.estimates.for_terms(true.by_key)) if self.estimates else 1.0
        if self._group.size == 1:
            return true.correction(used)
        common = self.common(total)
        engine.correction = common.correction(used) or 1.0
        if len(total.early) > 1 or any(true.correction(dict(e)) is None for e in total.estimates):
            return None
        return true.correction(common.by_key)
