"""The pass under `with_no_sync`, in which each rank runs its share as several slices.

A slice's backward comes before the next slice's forward, and so before all counts are known. So
each rank estimates the denominators, from the last pass or from its first slice: see `dividing.py`.
Ranks count once, and as late as they can, since a count makes the quicker ones wait.

Where no one factor could correct that, or the loss makes a collective, the slices are first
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
    replay, slices, engine = Replay(), job.cut.slices, job.engine
    is_local = job.here.settings.local_statistics
    written = BySlice(job.replica, frozenset() if is_local else plan.written_buffers)
    with Pass(plan, job) as this:
        needs_counts = plan.backward_is_linear is False
        rehearses = plan.rehearses or needs_counts
        rehearsed = _rehearse(this, job, replay, written) if rehearses else None
        engine.begin()
        final = this.count_if_idle()
        for index in itertools.count():
            with this.slice(index, this.stand_ins.is_last(index)):
                forward = this.forward(index, replay.answers(index, learning=False))
                last = this.stand_ins.is_last(index)  # That forward may have asked for more turns.
                # A wrapper adds up the ranks' gradients as they are, so they need one estimate.
                meets = not last and (engine.sharded or (engine.lockstep and index == 0))
                so_far = this.exchange(forward) if meets else None
                if index == 0 and not (engine.lockstep and last):
                    _estimate(this, so_far, rehearsed, needs_counts or replay.in_use)
                if last and final is None:
                    final = this.last_backward_and_count(forward, index)
                else:
                    this.backward(forward, final if last else None)
                del forward
            written.end_slice(slices[index][1] if index < len(slices) else 0, last)
            if last:
                break
        assert final is not None
        # The count saw only what the last slice had written.
        final = final._replace(changed=final.changed | bits_of(plan.written_buffers, job.replica))
        return this.sum(final, discards=Saw.COLLECTIVE in final.saw and not replay.in_use)


def _estimate(this: Pass, first: Note | None, rehearsed: Note | None, needs_counts: bool) -> None:
    """Choose what to divide by in backward, so that gradients have about their right size."""
    dividing = this.dividing
    dividing.follow_the_forecast(this.account.note_for_all)
    if dividing.early is not None:
        return
    estimates = dividing.rounded(Denominators.estimated(first or this.account.note_for_all()))
    if rehearsed is not None:
        # Estimates are kept where they serve, so that a rehearsal does not change the last bits.
        true = dividing.true(rehearsed)
        serves = true.correction(estimates.for_terms(true.by_key))
        estimates = estimates if serves and not needs_counts else true
    dividing.estimates = estimates


def _rehearse(this: Pass, job: Job, replay: Replay, written: BySlice) -> Note:
    """Run the slices without a backward, until counts and collectives are known."""
    denominators: dict[Key, float] = {}
    ranks = Group() if job.here.call.replicated else job.here.run.group
    while True:
        with job.replica.restoring_buffers():
            for index in range(max(len(job.cut.slices), this.stand_ins.slices_on_every_rank or 0)):
                _rehearse_slice(this, job, replay, index, denominators)
                written.end_slice(0, last=False)
        total = this.exchange(final=True)
        this.account.forget_slices()
        before, denominators = denominators, this.dividing.true(total).by_key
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
