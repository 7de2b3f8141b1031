"""The pass under `with_no_sync`, in which each rank runs its share as several slices.

A slice's backward comes before the next slice's forward, and so before all counts are known. Ranks
count after their first forward, which gives an estimate of each term's denominator, and after their
last, which gives the true one. The summed gradient is then corrected by the ratio of the two.

Where terms would need different corrections, or the loss makes a collective, the slices are first
rehearsed: run without a backward, to learn the counts and what the collectives return.
"""

import itertools

from ddpfn.comm.group import Group
from ddpfn.gradients.buffers import BySlice, bits_of
from ddpfn.gradients.denominators import Denominators
from ddpfn.gradients.job import Job, Outcome
from ddpfn.gradients.notes import Note, Saw
from ddpfn.gradients.replay import Replay
from ddpfn.gradients.stages import Pass
from ddpfn.loss.plan import Plan
from ddpfn.loss.rules import Key
from ddpfn.util import memo
from ddpfn.util.exceptions import is_out_of_memory


def run(plan: Plan, job: Job) -> Outcome:
    replay, slices = Replay(), job.cut.slices
    is_local = job.here.settings.local_statistics
    written = BySlice(job.replica, frozenset() if is_local else plan.written_buffers)
    with Pass(plan, job) as this:
        rehearsed = _rehearse(this, job, replay, written) if plan.rehearses else None
        job.engine.begin()
        for index in itertools.count():
            last = index == _last_index(this, job)
            with this.slice(index, last):
                forward = this.forward(index, replay.answers(index, learning=False))
                if index == 0 or last or job.engine.sharded:
                    forward, total = this.count(forward, index, last, replay)
                if index == 0:
                    estimates = _estimates(this, total, last, rehearsed, replay)
                this.backward(forward, estimates, total, last)
                del forward
            written.end_slice(slices[index][1] if index < len(slices) else 0, last)
            if last:
                break
        # The last count saw only what the last slice had written.
        total = total._replace(changed=total.changed | bits_of(plan.written_buffers, job.replica))
        true = this.true_denominators(total)
        unanswered = Saw.COLLECTIVE in total.saw and not replay.in_use
        return this.sum(true, None if unanswered else estimates.correction(true))


def _last_index(this: Pass, job: Job) -> int:
    agreed = this.stand_ins.slices_on_every_rank or 0
    if job.engine.lockstep:
        return max(agreed, 1) - 1
    # Ranks count in their first slice and in their last, so each takes at least two turns.
    return min(job.cut.most, max(2, len(job.cut.slices), agreed)) - 1


def _estimates(
    this: Pass, first: Note, is_last: bool, rehearsed: Note | None, replay: Replay
) -> Denominators:
    """What to divide by in backward, so that gradients have about their right size."""
    if is_last:
        return this.true_denominators(first)
    estimates = Denominators.estimated(first)
    if rehearsed is None:
        return estimates
    # Estimates are kept where they serve, so that a rehearsal does not change the last bits.
    true = this.true_denominators(rehearsed)
    return true if replay.in_use or not estimates.correction(true) else estimates


def _rehearse(this: Pass, job: Job, replay: Replay, written: BySlice) -> Note:
    """Run the slices without a backward, until counts and collectives are known."""
    denominators: dict[Key, float] = {}
    ranks = Group() if job.here.call.replicated else job.here.run.group
    while True:
        with job.replica.restoring_buffers():
            for index in range(max(len(job.cut.slices), this.stand_ins.slices_on_every_rank or 0)):
                _rehearse_slice(this, job, replay, index, denominators)
                written.end_slice(0, last=False)
        total = this.exchange(final=True).total
        this.forget_slices()
        before, denominators = denominators, this.true_denominators(total).by_key
        if replay.end_round(ranks, before == denominators):
            return total


def _rehearse_slice(
    this: Pass, job: Job, replay: Replay, index: int, denominators: dict[Key, float]
) -> None:
    answers, forward = replay.answers(index, learning=True), None
    try:
        with memo.restored(job.fn):
            forward = this.forward(index, answers)
    except Exception as error:
        # It may have failed only on a guess at a result. If not, the real pass will fail too.
        if not answers.calls or is_out_of_memory(error):
            raise
    if index < len(job.cut.slices):
        with this.inside_loss:
            replay.learn(answers, forward.roots if forward else [], denominators)
    job.engine.release()
