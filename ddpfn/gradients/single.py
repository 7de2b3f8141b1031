"""The pass in which each rank runs its share as one slice. `stages.py` has its parts."""

from ddpfn.gradients.job import Job, Outcome
from ddpfn.gradients.stages import Pass
from ddpfn.loss.plan import Plan


def run(plan: Plan, job: Job) -> Outcome:
    with Pass(plan, job) as this:
        job.engine.begin()
        with this.slice(0, last=True):
            # Run the loss on this rank's rows, and take it apart into terms.
            forward = this.forward(0)
            # Learn each term's count over all ranks, such as the global batch's tokens.
            forward, total = this.count(forward, 0)
            # Weight each term by this rank's part of that count.
            this.backward(forward, total)
            del forward
        # The weights are right already, so gradients are summed and never averaged.
        return this.sum(total)
