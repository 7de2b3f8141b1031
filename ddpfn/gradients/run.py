"""`run(plan, job)`: the one place where a plan becomes a pass.

A new way to split a batch is a field of `Plan`, a module beside `single.py`, and a branch here.
"""

from ddpfn.comm.group import Interrupted
from ddpfn.gradients import shortage, single, sliced, whole
from ddpfn.gradients.job import Job, Outcome
from ddpfn.loss.plan import Plan


def run(plan: Plan, job: Job) -> Outcome:
    """One pass over the global batch. A collective."""
    try:
        if plan.whole is not None:
            return whole.run(plan, job)
        return (single if job.cut.most == 1 else sliced).run(plan, job)
    except (shortage.OwnShortage, Interrupted) as cause:
        shortage.share(cause, job, plan.group_size)
