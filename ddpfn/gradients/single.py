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
            # Guess the global count, such as the batch's tokens, from the last pass.
            this.dividing.follow_the_forecast(this.account.note)
            # Weight each term by this rank's part of that count, and learn the true one.
            total = this.last_backward_and_count(forward, 0)
            del forward
        # Gradients are summed, never averaged, and then corrected if the guess was off.
        return this.sum(total)
